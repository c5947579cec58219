"""A log taken in blocks gives what it gives whole."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import ope_jax as ope
from ope_jax.core import budgets
from ope_jax.pure import long_logs
from tests.estimators.samples import assert_same, in_numpy, log_with_ratios


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(budgets, "LONG_LOG_EPISODES", 64)
    monkeypatch.setattr(budgets, "CPU", budgets.CPU._replace(group_cells=1))
    monkeypatch.setattr(long_logs, "LEAST_ROWS", 16)


@pytest.mark.parametrize(
    ("horizon", "names"), [(1, ("is", "wdr")), (2, ("psis",)), (7, ("wis", "dr", "magic", "mdr"))]
)
def test_blocks_match_float64_on_the_whole_log(horizon, names):
    episodes, scores = log_with_ratios(horizon, count=101, horizon=horizon, weighted=True, padding=np.nan)
    episodes = replace(episodes, terminated=np.arange(101) % 9 > 0)
    found, expected = (
        ope.estimate(episodes, scores, gamma=0.9, estimators=names),
        in_numpy(episodes, scores, names=names),
    )
    assert_same(found, expected, 2e-4, names)
    np.testing.assert_allclose(found.lower[names[0]], expected.lower[names[0]], 2e-4, 2e-4)


def test_scratch_does_not_grow_with_the_steps():
    def scratch(count):
        shaped = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(tuple({101: count}.get(n, n) for n in x.shape), x.dtype), log
        )
        run = jax.jit(lambda *given: ope.estimate(*given, gamma=0.9, estimators=["wpdis"]))
        return run.lower(*shaped).compile().memory_analysis().temp_size_in_bytes

    log = jax.device_put(log_with_ratios(0, count=101, horizon=200, candidates=1))
    assert scratch(4000) < 4000 * 200 * 4  # less than one array of the steps


def test_the_gradient_matches_finite_differences():
    episodes, scores = log_with_ratios(0, count=103, horizon=3)

    def value(shift, estimate=ope.estimate):
        return estimate(episodes, replace(scores, logp=scores.logp + shift), gamma=0.9).value["pdis"].sum()

    slope = (value(1e-5, in_numpy) - value(-1e-5, in_numpy)) / 2e-5
    assert jax.grad(value)(0.0) == pytest.approx(slope, rel=1e-3)
