"""Logs with all that any estimator needs, and estimates from them in float64."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from ope_jax.estimators.registry import ESTIMATORS
from ope_jax.pure.estimate import estimate_plan, plan_for
from tests.reference import random_log

NAMES = tuple(ESTIMATORS)
seeds = st.integers(0, 2**31)


def log_with_ratios(seed, **options):
    episodes, scores = random_log(seed, **{"count": 60, "horizon": 11, "spread": 0.6, **options})
    noise = np.random.default_rng(seed).normal(0, 0.2, scores.logp.shape)
    return episodes, replace(scores, log_marginal=scores.logp - episodes.behavior_logp + noise)


def in_numpy(episodes, scores, gamma=0.9, names=NAMES):
    return estimate_plan(episodes, scores, gamma, plan_for(episodes, scores, gamma, names), 0.95, 1)


def assert_same(left, right, tolerance=1e-9, names=NAMES):
    for name in names:
        for a, b in ((left.value, right.value), (left.stderr, right.stderr)):
            np.testing.assert_allclose(a[name], b[name], tolerance, tolerance, err_msg=name)
