"""Peak memory for many candidates, and for a loop that brings a new `apply` each time. Each in a fresh process."""

import sys

import numpy as np

import ope_jax as ope
from benchmarks.features import candidates_as
from benchmarks.timing import header, peak_megabytes, row, run_process

MANY = [
    ("Tabular", 10_000, 20, 10),
    ("Tabular", 10_000, 100, 200),
    ("Tabular", 10_000, 5_000, 10),
    ("Policies", 10_000, 100, 200),
]


def many(form, *shape):
    log, candidates = candidates_as(form, *map(int, shape))
    ope.evaluate(log, candidates, gamma=0.99, **({"q": None} if form == "Policies" else {})).to_json()


def loop(interface):
    (log, policies), peaks = candidates_as("Policies", 4, 100, 10), []
    for _ in range(200):
        fresh = ope.Policies(lambda *x: policies.apply(*x), policies.params)
        np.asarray(ope.score(log, fresh).logp) if interface == "score" else ope.evaluate(
            log, fresh, gamma=1, q=None
        )
        peaks.append(peak_megabytes())
    print(*(f"{peaks[calls - 1]:.0f}" for calls in (50, 100, 200)))


if __name__ == "__main__" and sys.argv[1:]:
    {"many": many, "loop": loop}[sys.argv[1]](*sys.argv[2:])
elif __name__ == "__main__":
    header("candidates", "episodes x steps", "s", "peak, MB")
    for form, count, episodes, steps in MANY:
        seconds, peak, _ = run_process("-m", "benchmarks.memory", "many", form, count, episodes, steps)
        row(f"{count:,} `{form}`", f"{episodes:,} x {steps}", seconds, peak)
    header("a new `apply` each call", "peak after 50 calls, MB", "100", "200")
    for interface in "score", "evaluate":
        row(f"`{interface}`", *run_process("-m", "benchmarks.memory", "loop", interface)[2].split())
