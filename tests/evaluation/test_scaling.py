"""Many candidates, many calls, and an accelerator's branches: the same answers in bounded memory."""

import gc
import weakref
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import chex
import jax
import numpy as np
import pytest

import ope_jax as ope
from benchmarks.features import candidates_as
from benchmarks.reports import differences
from ope_jax.core import budgets, compiling
from ope_jax.core.candidate_loop import map_candidates
from ope_jax.evaluation import groups, influence_sums
from ope_jax.models.networks import trainer
from tests.evaluation.test_evaluate import batches, exact, skewed_log
from tests.models.test_fqe import TWO, coin_log
from tests.pure.test_estimate import assert_same
from tests.reference import random_log


@pytest.fixture
def accelerator():
    """The package's branches for a GPU, in small sizes, run on the CPU."""
    small = budgets.ACCELERATOR._replace(block_steps=512, network_steps=1024, scored_cells=2**13)
    with patch("jax.default_backend", return_value="gpu"), patch.object(budgets, "ACCELERATOR", small):
        yield


def test_scores_on_an_accelerator_stay_there(accelerator):
    episodes, scores = skewed_log(0, ["unfinished"])
    with patch.object(ope.Scores, "copy_into", side_effect=AssertionError):
        report = ope.evaluate(episodes, jax.device_put(scores), gamma=0.9)
    assert_same(report.evidence.estimates, exact(episodes, scores), 1e-4)


def test_an_accelerator_scores_networks_and_estimates_as_a_cpu_does(request):
    episodes, policies = candidates_as("Policies", 5, 301, 9)
    scores = jax.device_get(ope.score(episodes, policies))
    expected = exact(episodes, scores)
    request.getfixturevalue("accelerator")
    checked = ope.evaluate(episodes, policies, gamma=0.9, q=None).evidence.estimates
    for found in checked, ope.estimate(episodes, scores, gamma=0.9, block=2):
        chex.assert_trees_all_close((found.value, found.lower), (expected.value, expected.lower), rtol=1e-3)


def test_a_round_of_training_has_nothing_for_the_host_to_decide(accelerator):
    with patch.object(trainer, "_round", wraps=trainer._round) as spy:
        assert ope.fit_q(coin_log([0, 1], [[0, 0], [1, 10]]), TWO, gamma=0.9).values[1] == pytest.approx(
            9, 0.01
        )
    program = str(jax.make_jaxpr(trainer._round.function, (0, 1, 2))(*spy.call_args.args))
    assert "scan[" in program and "cond[" not in program and "while[" not in program
    assert all(isinstance(x, jax.Array) for x in spy.call_args.args[6].values())


@pytest.mark.parametrize(("count", "group"), [(7, 3), (8, 4), (5, 1), (3, 8)])
def test_groups_that_overlap_count_each_candidate_once(count, group):
    x = np.random.default_rng(0).normal(size=(count, 4)).astype(np.float32)
    value, slope = jax.value_and_grad(lambda x: map_candidates(lambda row: row @ row, x, group) @ x[:, 0])(x)
    squares = (x * x).sum(1)
    assert value == pytest.approx(squares @ x[:, 0], rel=1e-5)
    np.testing.assert_allclose(slope, 2 * x * x[:, :1] + np.outer(squares, [1, 0, 0, 0]), rtol=1e-5)


@pytest.mark.parametrize("use", [ope.score, partial(ope.evaluate, gamma=1, q=None)])
def test_an_old_apply_is_let_go(use):
    (episodes, policies), functions = candidates_as("Policies", 2, 20, 3), weakref.WeakSet()
    for _ in range(compiling.REMEMBERED + 2):
        functions.add(apply := lambda params, x: x[:, :3] * params[1][0])
        use(episodes, ope.Policies(apply, policies.params))
    gc.collect()
    assert len(functions) <= compiling.REMEMBERED


@pytest.mark.parametrize(("episodes", "tolerance"), [(100, 1e-9), (2000, 0.25)])
def test_a_sketch_stands_in_for_the_covariances_of_many_candidates(monkeypatch, episodes, tolerance):
    log = random_log(0, episodes, 3, candidates=70, spread=0.1)
    whole = ope.evaluate(*log, gamma=0.9).evidence.factor
    monkeypatch.setattr(influence_sums, "SKETCH", 128)
    sketch = ope.evaluate(*log, gamma=0.9).evidence.factor
    assert sketch.shape == (71, min(episodes, 128))
    for rows in (lambda x: x, lambda x: x[1:] - x[0]):
        np.testing.assert_allclose(*(np.linalg.norm(rows(x), axis=1) for x in (sketch, whole)), tolerance)
    streamed = ope.evaluate(batches(*log, 60), gamma=0.9).evidence.factor
    np.testing.assert_allclose(streamed @ streamed.T, sketch @ sketch.T, 1e-6)


@pytest.mark.parametrize(
    ("form", "options"),
    [("Tabular", {"return_bounds": (-50, 50)}), ("Tabular", {"continuing": True}), ("Policies", {"q": None})],
)
def test_groups_of_candidates_give_the_same_report(monkeypatch, form, options):
    log, candidates = candidates_as(form, 29, 300, 6)
    if form == "Policies":
        candidates.params[1][[11, 28]] = np.nan
    else:
        log = replace(log, clusters=np.arange(300) // 2 if "continuing" in options else None)
    monkeypatch.setattr(influence_sums, "SKETCH", 16)
    monkeypatch.setattr(budgets, "TABLE_BLOCK_CELLS", 2**12)  # blocks that the groups cut across
    run = partial(ope.evaluate, log, candidates, gamma=0.9, **options)
    whole = run().to_dict()
    monkeypatch.setattr(budgets, "KEPT_SCORE_BYTES", 0)
    with patch.object(groups, "reduce_log", wraps=groups.reduce_log) as reduced:
        assert not list(differences(whole, run().to_dict()))
    assert {call.args[0].count for call in reduced.call_args_list} == {10}
