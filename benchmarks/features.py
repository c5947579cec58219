"""Every feature through every interface: cold, warm and peak memory, then ten times larger in each direction.

Each cell is measured in a fresh process. Words on the command line keep only the features whose names hold them.
"""

import json
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np

import ope_jax as ope
from benchmarks.kernel import GAMMA, make_log
from benchmarks.tables import write_table
from benchmarks.timing import best, header, peak_megabytes, row, run_process
from ope_jax.estimators.registry import ESTIMATORS, STANDARD
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy

USUAL = 11, 3_001, 23
evaluate = partial(ope.evaluate, gamma=GAMMA)


def network(params, observations):
    return jax.nn.tanh(observations @ params[0]) @ params[1]


def candidates_as(form, count, episodes, horizon):
    world, rng = random_mdp(0, horizon=horizon), np.random.default_rng(0)
    behavior = random_policy(world, 1, 0.3)
    log, tables = (
        world.sample(behavior, episodes, 0),
        mixtures(behavior, random_policy(world, 2), np.linspace(0, 0.3, count)),
    )
    if form == "Tabular":
        return log, ope.Tabular(tables)
    if form == "ActionProbs":
        return replace(log, observations=None), ope.ActionProbs(
            tables.astype(np.float32)[:, log.observations]
        )
    features = rng.standard_normal((len(behavior), 8), np.float32)
    params = (
        rng.standard_normal((count, 8, 32), np.float32),
        0.03 * rng.standard_normal((count, 32, 3), np.float32),
    )
    log = replace(
        log, observations=features[log.observations], final_observations=features[log.final_observations]
    )
    return log, ope.Policies(network, params)


def pure(shape, **options):
    episodes, scores = make_log(*shape)
    if options:
        scores = replace(scores, log_marginal=scores.logp - episodes.behavior_logp)
    return partial(ope.estimate, *jax.device_put((episodes, scores)), gamma=GAMMA, **options)


def gradient(shape):
    slope = jax.jit(jax.grad(lambda s, e: ope.estimate(e, s, gamma=GAMMA).lower["wdr"].sum()))
    return partial(slope, *jax.device_put(make_log(*shape)[::-1]))


def scoring(form, shape):
    return partial(jax.jit(ope.score), *jax.device_put(candidates_as(form, *shape)))


def checked(form, shape, propensities=True, **options):
    log, candidates = make_log(*shape) if form == "Scores" else candidates_as(form, *shape)
    log = log if propensities else replace(log, behavior_logp=None)
    return lambda **more: str(evaluate(log, candidates, **options, **more))


def reporting(method, shape):
    evidence = evaluate(*make_log(*shape)).evidence
    return lambda: getattr(ope.Report(evidence), method)()  # a report remembers what it has made


def from_file(ending, shape, command=False):
    folder = tempfile.TemporaryDirectory()
    path = write_table(Path(folder.name, f"log.{ending}"), shape[1] * shape[2], shape[0], shape[2])
    if command:
        return lambda folder=folder: run_process("-m", "ope_jax", "evaluate", path, "--gamma", GAMMA)
    return lambda folder=folder: ope.read(path)


OTHERS = [name for name, estimator in ESTIMATORS.items() if estimator not in STANDARD]
FEATURES = {
    "pure: seven estimators": pure,
    **{f"pure: {name}": partial(pure, estimators=[name]) for name in OTHERS},
    "pure: gradient of a lower bound": gradient,
    **{f"pure: score {form}": partial(scoring, form) for form in ("ActionProbs", "Tabular", "Policies")},
    **{
        f"evaluate: {form}": partial(checked, form, q=None)
        for form in ("Scores", "ActionProbs", "Tabular", "Policies")
    },
    "evaluate: Q in a table": partial(checked, "Tabular"),
    "evaluate: Q as a network": partial(checked, "Policies"),
    "evaluate: behaviour by counts": partial(checked, "Tabular", propensities=False, q=None),
    "evaluate: behaviour as a network": partial(checked, "Policies", propensities=False, q=None),
    "evaluate: all other estimators": partial(checked, "Tabular", estimators=OTHERS),
    "evaluate: guaranteed bounds": partial(checked, "Scores", reward_bounds=(-9, 9)),
    "evaluate: 1,000 resamples": partial(checked, "Scores", bootstrap=1000),
    **{f"report: {method}": partial(reporting, method) for method in ("to_html", "distribution")},
    **{f"read: {ending}": partial(from_file, ending) for ending in ("csv", "parquet", "jsonl")},
    "command: csv": partial(from_file, "csv", command=True),
}


def measure(name, shape):
    call = FEATURES[name](shape)
    cold, warm = best(call, 1)
    warm = min(warm, best(call, 3)[1]) if warm < 0.2 else warm
    return cold, warm, call()[1] if name.startswith("command") else peak_megabytes()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2], tuple(map(int, sys.argv[3:])))))
        sys.exit()
    shapes = [USUAL, *(tuple(n * (10 if i == axis else 1) for i, n in enumerate(USUAL)) for axis in range(3))]
    header(
        "11 x 3,001 x 23", "cold, s", "warm, ms", "peak, MB", "10x candidates", "10x episodes", "10x steps"
    )
    for name in FEATURES:
        if all(word in name for word in sys.argv[1:]):
            runs = (run_process("-m", "benchmarks.features", "--one", name, *shape)[2] for shape in shapes)
            (cold, warm, peak), *larger = map(json.loads, runs)
            row(
                name,
                cold,
                1e3 * warm,
                peak,
                *(f"{each[1] / warm:.1f}x, {each[2]:,.0f} MB" for each in larger),
            )
