"""The estimators beyond the basic seven, against float64 loops."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from benchmarks.accuracy_settings import LONG, WRONG, Setting, corridor, delayed
from ope_jax.estimators import magic, pareto, weight_control
from ope_jax.estimators.block import Block, View
from ope_jax.estimators.plan import component_values
from ope_jax.estimators.reduction import Reducer
from ope_jax.estimators.registry import ESTIMATORS
from ope_jax.pure.estimate import padded_log, plan_for
from ope_jax.pure.passes import reduce_candidate
from ope_jax.worlds import catalog
from tests.estimators.samples import NAMES, assert_same, in_numpy, log_with_ratios, seeds
from tests.reference import random_log


def rungs_and_shares(name, episodes, scores, gamma=0.9):
    block, first = Block(padded_log(episodes, scores, gamma)), jax.tree.map(lambda x: x[0], scores)
    totals, shares, _ = reduce_candidate(
        plan_for(episodes, scores, gamma, [name]), Reducer(View(block, first))
    )
    return component_values(ESTIMATORS[name], totals, block.rows.gamma), shares[name]


def loops(episodes, scores, gamma=0.9):
    """Candidate 0's discounted rewards and residuals, and its weights by how far back they look."""
    r, delta, w, m, recent = np.zeros((5, *episodes.rewards.shape))
    for n, length in enumerate(episodes.lengths):
        rho = np.exp(scores.logp[0, n, :length] - episodes.behavior_logp[n, :length])
        for t in range(length):
            after = scores.v[0, n, t + 1] if t + 1 < length else 0
            r[n, t] = gamma**t * episodes.rewards[n, t]
            delta[n, t] = r[n, t] + gamma**t * (gamma * after - scores.q[0, n, t])
            w[n, t:], m[n, t:] = rho[: t + 1].prod(), np.exp(scores.log_marginal[0, n, t])
            recent[n, t:] = w[n, t] if t < 8 else m[n, t - 8] * rho[t - 7 : t + 1].prod()
    return r, delta, w, m, recent


@given(seeds)
def test_every_rung_matches_loops(seed):
    episodes, scores = log_with_ratios(seed, weighted=True)
    r, delta, w, m, recent = loops(episodes, scores)
    u = episodes.weights / episodes.weights.sum()
    dm, ladder = u @ scores.v[0, :, 0], weight_control.THRESHOLDS

    def means(weight, term):
        return u @ (weight * term) / (u @ weight)

    wdr, mdr = (dm + means(weight, delta).sum() for weight in (w, m))
    expected = {
        "clip": [means(np.minimum(w, c), r).sum() for c in (*ladder, np.inf)],
        "switch": [*(dm + u @ (np.where(w > c, 0, w) * delta).sum(1) for c in ladder), wdr],
        "shrink": [*(dm + u @ (w / (1 + (w / c) ** 2) * delta).sum(1) for c in ladder), wdr],
        "magic": [dm + means(w, delta)[:j].sum() for j in (*magic.WEIGHTED_STEPS, None)],
        "auto": [mdr, dm + means(recent, delta).sum(), wdr, mdr],
    }
    found = in_numpy(episodes, scores).value
    assert found["mdr"][0] == pytest.approx(mdr)
    assert found["mis"][0] == pytest.approx(means(m, r).sum())
    for name, values in expected.items():
        components, shares = rungs_and_shares(name, episodes, scores)
        np.testing.assert_allclose(components[: len(values)], values, err_msg=name)
        assert shares.min() >= 0 and shares[: len(values)].sum() == pytest.approx(1)
        assert found[name][0] == pytest.approx(shares[: len(values)] @ values)


@given(seeds, st.integers(1, 9))
def test_simplex_minimum_matches_a_general_solver(seed, rank):
    optimize = pytest.importorskip("scipy.optimize")
    factor = np.random.default_rng(seed).normal(1, 1, (7, rank))
    matrix = factor @ factor.T
    matrix += np.diag(magic.RIDGE * np.diag(matrix))
    best = optimize.nnls(
        np.linalg.cholesky(matrix).T, np.linalg.solve(np.linalg.cholesky(matrix), np.ones(7))
    )[0]
    best, found = best / best.sum(), magic.simplex_minimum(factor @ factor.T)
    assert found @ matrix @ found == pytest.approx(best @ matrix @ best, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("shape", [0.2, 0.7])
def test_pareto_tail_matches_scipy(shape):
    stats = pytest.importorskip("scipy.stats")
    weights = np.sort(stats.genpareto.rvs(shape, size=100_000, random_state=0))
    size = 949  # 3 sqrt(N), rounded up
    cutoff, tail = weights[-size - 1], weights[-size:]
    fitted, _, scale = stats.genpareto.fit(tail - cutoff, floc=0)
    expected = stats.genpareto.ppf((np.arange(size) + 0.5) / size, fitted, cutoff, scale).clip(max=tail[-1])
    found = np.exp(pareto.smooth(np.log(weights), np.int64(100_000)))
    np.testing.assert_allclose(found[-size:], expected, rtol=0.03)
    np.testing.assert_allclose(found[:-size], weights[:-size])
    rewards = np.log(weights)[:, None]
    episodes = ope.Episodes(rewards, np.ones(100_000, int), np.zeros_like(rewards))
    value = in_numpy(episodes, ope.Scores(rewards[None]), names=["psis"]).value["psis"]
    assert value == pytest.approx(np.average(rewards[:, 0], weights=found))


def test_missing_input_is_named():
    with pytest.raises(ope.InputError, match="'mdr' needs marginal ratios"):
        ope.estimate(*random_log(0), gamma=0.9, estimators=["mdr"])


def coins(group, world, behavior, candidate, **options):
    policies = (catalog.coin_policy(world, p) for p in (behavior, candidate))
    return Setting(group, "", world, *policies, 300, **options)


def test_long_horizon_error_is_under_half_of_wdr():
    setting, names = (
        coins(LONG, catalog.model_win(60), 0.73, 0.27),
        ("wdr", "auto", "mdr", "mis", "magic", "shrink"),
    )
    runs = [in_numpy(*setting.draw(seed)[:2], 1.0, names).value for seed in range(20)]
    error = {name: np.linalg.norm([run[name] - setting.truth() for run in runs]) for name in names}
    assert all(error[name] < 0.5 * error["wdr"] for name in names[1:]), error


def test_auto_goes_back_to_wdr_when_the_model_is_wrong():
    episodes, scores, _ = coins(WRONG, delayed(2, 10), 0.5, 0.7).draw(0)
    hidden = (
        episodes,
        replace(scores, log_marginal=scores.logp - episodes.behavior_logp),
    )  # as if nothing were hidden
    poor_q = coins(WRONG, corridor(5, 10), 0.5, 0.7, misfit=True).draw(0)[:2]
    right = coins(LONG, corridor(5, 50), 0.5, 0.8).draw(0)[:2]
    used = [
        ESTIMATORS["auto"].components[rungs_and_shares("auto", *log, 1.0)[1].argmax()].name
        for log in (hidden, poor_q, right)
    ]
    assert used == ["wdr", "wdr", "mdr"]


def test_auto_is_not_reliable_on_poor_ratios():
    episodes, scores, _ = coins(LONG, corridor(5, 50), 0.5, 0.8).draw(0)
    poor = replace(scores, log_marginal=scores.logp - episodes.behavior_logp)  # every state ratio is 1
    verdicts = [in_numpy(episodes, each, 1.0, ["auto"]).verdict["auto"][0] for each in (scores, poor)]
    assert verdicts == [ope.Verdict.RELIABLE, ope.Verdict.UNRELIABLE]


@pytest.mark.parametrize("unfinished", [False, True])
def test_batches_give_what_the_whole_log_gives(unfinished):
    episodes, scores = log_with_ratios(5, count=120, weighted=True)
    if unfinished:
        episodes = replace(episodes, terminated=np.arange(120) % 4 > 0)
    parts = [
        (jax.tree.map(lambda x, at=at: x[at], episodes), jax.tree.map(lambda x, at=at: x[:, at], scores))
        for at in np.split(np.argsort(episodes.lengths), 3)  # so that their horizons differ
    ]
    found = ope.evaluate(parts, gamma=0.9, estimators=NAMES).evidence.estimates
    assert_same(found, in_numpy(episodes, scores), 1e-6)


def test_evaluate_leads_with_auto_and_says_what_it_used():
    setting = coins(LONG, catalog.model_win(60), 0.73, 0.27)
    episodes = setting.world.sample(setting.behavior, 400, 0)
    (found,) = ope.evaluate(
        episodes, ope.Tabular(setting.candidate[None]), gamma=1, assume=["complete_state"]
    ).to_dict()["candidates"]
    assert (found["estimator"], found["verdict"]) == ("auto", "reliable")
    assert found["estimates"]["auto"]["used"] == {"mdr": 1}
    assert found["lower"] < setting.truth()[0] < found["upper"]
