"""What an H100 would be asked to do, counted with no GPU.

python -m benchmarks.h100 [bytes] [sharding] [launches] [features]

These are counts from the optimised program, and no times.
"""

import sys
from collections import Counter
from functools import partial
from unittest.mock import patch

import jax
import numpy as np

import ope_jax as ope
from benchmarks.features import FEATURES
from benchmarks.h100.compiling import as_accelerator, compiled_for, like
from benchmarks.h100.hlo import exchanged
from benchmarks.kernel import GAMMA, plain
from benchmarks.timing import header, row
from ope_jax.core import compiling

SHAPES = [
    (256, 20_000, 100),
    (33, 20_000, 100),
    (34, 20_000, 100),
    (37, 50_000, 61),
    (101, 100_000, 16),
    (64, 400_000, 3),
    (64, 1_000_000, 1),
    (50, 4_000, 1_000),
    (8, 100_000, 100),
]
estimate = partial(ope.estimate, gamma=GAMMA)


def scored_log(count, episodes, horizon):
    steps = like(episodes, horizon)
    return ope.Episodes(steps, like(episodes, dtype=np.int32), steps), ope.Scores(
        *[like(count, episodes, horizon)] * 3
    )


def network(params, x):
    return jax.nn.tanh(jax.nn.tanh(x @ params[0]) @ params[1]) @ params[2]


def networks(count, episodes, horizon):
    steps, whole = like(episodes, horizon), partial(like, dtype=np.int32)
    log = ope.Episodes(steps, whole(episodes), steps, whole(episodes, horizon), like(episodes, horizon, 17))
    return log, ope.Policies(network, (like(count, 17, 64), like(count, 64, 64), like(count, 64, 4)))


def moved(function, log):
    kernels, size = compiled_for(function, log)
    return f"{sum(k.count * (k.read + k.written) for k in kernels) / size:.1f}x"


def count_bytes():
    header("K x N x H", "`estimate` moves, of its input", "plain `jit(vmap)`")
    for shape in SHAPES:
        row(
            " x ".join(f"{n:,}" for n in shape),
            *(moved(each, scored_log(*shape)) for each in (estimate, plain)),
        )


def count_sharding():
    header("on 4 devices", "split over", "exchanged, of the input")
    for name, function, make in ("`estimate`", estimate, scored_log), ("`score`", ope.score, networks):
        for over, axes in ("episodes", (0, 1 if make is scored_log else None)), ("candidates", (None, 0)):
            for count in 256, 148:
                kernels, size = compiled_for(function, make(count, 20_000, 100), 4, axes)
                row(f"{name}, {count} x 20,000 x 100", over, f"{exchanged(kernels) / size:.2%}")


def launches_of(job):
    """By function, over the compiled calls that `job` makes. They are run on the CPU, in an accelerator's sizes."""
    calls, launches, run = Counter(), Counter(), compiling.Compiled.__call__

    def counted(self, *arguments):
        call, leaves = self.bound(*arguments)
        calls[call.__wrapped__, tuple(like(*np.shape(x), dtype=jax.typeof(x).dtype) for x in leaves)] += 1
        return run(self, *arguments)

    with as_accelerator(), patch.object(compiling.Compiled, "__call__", counted):
        job()
    for (function, leaves), times in calls.items():
        launches[function.__name__] += times * sum(k.count for k in compiled_for(function, leaves)[0])
    return launches


def count_launches():
    header("256 networks on a million steps", "launches")
    shapes, rng = networks(256, 10_000, 100), np.random.default_rng(0)
    row("`score`", f"{sum(k.count for k in compiled_for(ope.score, shapes)[0]):,}")
    log, policies = jax.tree.map(lambda x: (0.1 * rng.random(x.shape)).astype(x.dtype), shapes)
    log = ope.Episodes(log.rewards, log.lengths + 100, log.behavior_logp - 1.4, log.actions, log.observations)
    for name, launches in launches_of(lambda: ope.evaluate(log, policies, gamma=GAMMA, q=None)).items():
        row(f"`evaluate`, all passes: {name}", f"{launches:,}")


def count_features():
    """Chiefly that each compiles."""
    header("feature", "launches")
    for name, make in FEATURES.items():
        if name.startswith(("pure", "evaluate")):
            job = make((5, 301, 23))
            if name.startswith("evaluate"):
                row(name, sum(launches_of(partial(job, compile=True)).values()))
            else:
                call = partial(job.func, **job.keywords)
                row(name, sum(k.count for k in compiled_for(call, job.args)[0]))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    counts = {
        "bytes": count_bytes,
        "sharding": count_sharding,
        "launches": count_launches,
        "features": count_features,
    }
    for word in sys.argv[1:] or counts:
        counts[word]()
