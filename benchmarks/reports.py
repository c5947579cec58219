"""Seeded jobs that between them take every route through `evaluate`, to show that a change alters no report."""

import math
from dataclasses import replace
from functools import partial

import jax
import numpy as np

import ope_jax as ope
from benchmarks.features import OTHERS, candidates_as
from benchmarks.kernel import make_log
from ope_jax.worlds.linear import linear_policies, linear_world

SHAPE = 3, 400, 8
TOLERANCE = 1e-5  # float32 sums in another order


def report(log, candidates=None, **options):
    return ope.evaluate(log, candidates, gamma=0.95, **options).to_dict()


def job(form, change=lambda log: log, **options):
    log, candidates = make_log(*SHAPE) if form == "Scores" else candidates_as(form, *SHAPE)
    return report(change(log), candidates, **options)


def unlogged(log):
    return replace(log, behavior_logp=None)


def clustered(log):
    count = len(log.lengths)
    return replace(log, clusters=np.arange(count) // 4, weights=1.0 + np.arange(count) % 3)


def unfinished(log):
    cut = (np.arange(len(log.lengths)) % 4 == 0) & (log.lengths > 3)
    flags = {"terminated": log.terminated & ~cut, "truncated": log.truncated & ~cut}
    return replace(log, lengths=np.where(cut, 3, log.lengths), **flags)


def batched(log):
    return [jax.tree.map(lambda x, i=i: x[i : i + 150], log) for i in range(0, len(log.lengths), 150)]


def flagless(log):
    return batched(replace(log, terminated=None, truncated=None))


def continuous(std, change=lambda log: log, **options):
    world = linear_world(0, horizon=12)
    logging, *gains = world.gains([0.2, 0.3, 0.9])
    return report(
        change(world.sample(logging, 0.7, 200, 0)), linear_policies(np.stack(gains), std), **options
    )


def table(reader, **options):
    rng, rows = np.random.default_rng(0), np.random.default_rng(1).permutation(1200)
    columns = {
        "episode": np.char.add("run-", (rows // 4).astype(str)),
        "step": rows % 4,
        "state": rng.integers(3, size=1200),
        "action": rng.choice(["left", "right"], 1200),
        "reward": rng.normal(size=1200),
        "behavior_prob": np.full(1200, 0.5),
        "prob_new": rng.uniform(0.4, 0.6, 1200),
    }
    return report(reader(columns, baselines=["uniform"], **options))


def given_q():
    log, candidates = candidates_as("Tabular", *SHAPE)
    model = ope.fit_q(log, candidates, gamma=0.95)
    return [
        report(log, candidates, q=model),
        report(log, model.score(log, candidates)),
        model.values.tolist(),
    ]


def broken():
    log, policies = candidates_as("Policies", *SHAPE)
    policies.params[1][1] = np.nan
    return report(batched(log), policies, q=None)


JOBS = {
    "Scores, with bounds and resamples": partial(job, "Scores", reward_bounds=(-9, 9), bootstrap=50),
    "Scores, compiled": partial(job, "Scores", compile=True),
    "ActionProbs": partial(job, "ActionProbs"),
    "ActionProbs, propensities counted": partial(job, "ActionProbs", unlogged),
    "Tabular, all other estimators": partial(job, "Tabular", estimators=OTHERS),
    "Tabular, propensities counted": partial(job, "Tabular", unlogged, assume=["no_confounding"]),
    "Tabular, continuing": partial(job, "Tabular", continuing=True),
    "Tabular, clusters and row weights": partial(job, "Tabular", clustered),
    "Tabular, unfinished episodes": partial(job, "Tabular", unfinished),
    "Tabular, in batches": partial(job, "Tabular", batched, assume=["complete_state"]),
    "Tabular, in batches with no first look": partial(job, "Tabular", flagless, q=None),
    "Tabular, Q from fit_q": given_q,
    "Policies, Q by a network, unfinished episodes": partial(job, "Policies", unfinished),
    "Policies, propensities by a network": partial(job, "Policies", unlogged, q=None),
    "Policies, one broken": broken,
    "Gaussian, learned state ratios": partial(continuous, 0.5),
    "Deterministic, continuing": partial(continuous, 0, continuing=True),
    "a shuffled table": partial(table, ope.read),
    "a shuffled table, streamed": partial(table, ope.stream, batch_rows=300),
}


def differences(old, new, path=""):
    """The places at which two reports differ by more than rounding."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old.keys() - {"version"}:
            yield from differences(old[key], new[key], f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for i, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{i}]")
    elif isinstance(old, float) and isinstance(new, float):
        if not math.isclose(old, new, rel_tol=TOLERANCE, abs_tol=TOLERANCE / 10):
            yield f"{path}: {old} became {new}"
    elif old != new:
        yield f"{path}: {old!r:.300} became {new!r:.300}"
