"""The checked layer: the same numbers by every route, its diagnostics, and its refusals."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.candidates.scores import StepScores
from ope_jax.core import budgets
from ope_jax.core.steps import pack
from ope_jax.evaluation import reduction
from ope_jax.pure.estimate import estimate_plan, plan_for
from ope_jax.worlds.catalog import icu_sepsis, mixtures, random_mdp, random_policy
from tests.pure.test_estimate import assert_same
from tests.reference import random_log, reference_influence


def exact(episodes, scores, gamma=0.9):
    """The pure layer on the whole log, in float64."""
    with np.errstate(all="ignore"):
        return estimate_plan(episodes, scores, gamma, plan_for(episodes, scores, gamma, None), 0.95, 1)


def batches(episodes, scores, size):
    starts = range(0, len(episodes.lengths), size)
    return [
        (
            jax.tree.map(lambda x, i=i: x[i : i + size], episodes),
            jax.tree.map(lambda x, i=i: x[:, i : i + size], scores),
        )
        for i in starts
    ]


def skewed_log(seed, extras=(), count=300):
    """Mostly short episodes, so that they fall into several tiles."""
    rng = np.random.default_rng(seed)
    episodes, scores = random_log(seed, count, 40, spread=0.1, padding=-1.0, weighted="weights" in extras)
    episodes = replace(episodes, lengths=np.minimum(episodes.lengths, rng.geometric(0.15, count)))
    if "unfinished" in extras:
        episodes = replace(episodes, terminated=rng.random(count) < 0.8)
    if "clusters" in extras:
        episodes = replace(episodes, clusters=rng.integers(0, 40, count) * 2**40)
    if "continuing" in extras:
        scores = replace(scores, v_end=rng.normal(size=(3, count)))
    return episodes, scores


@given(
    st.integers(0, 2**31),
    st.sets(st.sampled_from(["weights", "unfinished", "clusters", "continuing"])),
    st.integers(7, 300),
)
def test_tiled_and_streamed_runs_equal_the_whole(seed, extras, size):
    log = skewed_log(seed, extras)
    assert_same(ope.evaluate(*log, gamma=0.9).evidence.estimates, exact(*log), 1e-9)
    assert_same(ope.evaluate(batches(*log, size), gamma=0.9).evidence.estimates, exact(*log), 1e-9)


def test_compiled_tiles_equal_the_whole():
    log = skewed_log(0, ["weights", "unfinished"])
    assert_same(ope.evaluate(*log, gamma=0.9, compile=True).evidence.estimates, exact(*log), 1e-5)


def test_a_slightly_different_log_is_not_compiled_again(caplog):
    assert_same(
        ope.evaluate(*random_log(0, 1000, 30), gamma=0.9, compile=True).evidence.estimates,
        exact(*random_log(0, 1000, 30)),
    )
    with caplog.at_level("DEBUG", "jax._src.interpreters.pxla"):
        for count, horizon in (1040, 30), (930, 28):
            ope.evaluate(*random_log(1, count, horizon), gamma=0.95, compile=True)
        assert "Compiling" not in caplog.text
        ope.evaluate(*random_log(1, 77, 3), gamma=0.95, estimators=["pdis"], compile=True)
        assert "Compiling" in caplog.text


def test_one_long_episode_pads_only_itself(monkeypatch):
    lengths = np.append(np.full(2000, 3), 5000)
    rng = np.random.default_rng(0)
    steps = replace(pack(ope.Episodes(np.zeros((1, 1)), np.ones(1))), lengths=lengths)
    steps = replace(steps, rewards=rng.normal(size=lengths.sum()), behavior_logp=np.zeros(lengths.sum()))
    cells, cut = [], reduction.tiles_of
    monkeypatch.setattr(
        reduction, "tiles_of", lambda *a: (cells.append(np.prod(t.shape)) or t for t in cut(*a))
    )
    report = ope.evaluate(ope.Log(steps, StepScores(np.zeros((1, lengths.sum())))), gamma=1)
    assert report.to_dict()["candidates"][0]["value"] == pytest.approx(steps.rewards.sum() / 2001)
    assert sum(cells) == 2 * lengths.sum()  # two passes


@pytest.fixture(scope="module")
def world():
    world = random_mdp(3, horizon=6, stop=0.1)
    behavior = random_policy(world, 1, 0.5)
    return world, behavior, mixtures(behavior, random_policy(world, 2), [0, 0.5, 1])


def test_fitted_models_agree_in_memory_in_chunks_and_streamed(world, monkeypatch):
    world, behavior, policies = world
    episodes, candidates = world.sample(behavior, 600, 0), ope.Tabular(policies)
    whole = ope.evaluate(episodes, candidates, gamma=0.9).evidence.estimates
    parts = [jax.tree.map(lambda x, i=i: x[i : i + 250], episodes) for i in (0, 250, 500)]
    assert_same(ope.evaluate(parts, candidates, gamma=0.9).evidence.estimates, whole, 1e-6)
    monkeypatch.setattr(budgets, "CPU", budgets.CPU._replace(scored_cells=2000))
    monkeypatch.setattr(budgets, "KEPT_SCORE_BYTES", 0)
    assert_same(ope.evaluate(episodes, candidates, gamma=0.9).evidence.estimates, whole, 1e-6)
    monkeypatch.setattr(budgets, "SAMPLE_STEPS", 1000)
    sampled = ope.evaluate(parts, candidates, gamma=0.9).evidence.estimates
    assert (abs(sampled.value["wdr"] - world.values(policies, 0.9)) < 4 * sampled.stderr["wdr"]).all()


def test_diagnostics_match_direct_computation():
    episodes, scores = skewed_log(1)
    found = ope.evaluate(episodes, scores, gamma=0.9).to_dict()["candidates"][1]
    real = np.arange(40) < episodes.lengths[:, None]
    ratios = np.where(real, np.exp(scores.logp[1] - episodes.behavior_logp), 1)[:, : episodes.lengths.max()]
    w = ratios.cumprod(1)
    last, values, diagnostics = w[:, -1], found["estimates"], found["diagnostics"]
    assert diagnostics["ess_by_step"] == pytest.approx(w.sum(0) ** 2 / (w * w).sum(0))
    assert found["ess"] == pytest.approx(diagnostics["ess_by_step"][-1])
    assert diagnostics["max_weight"] == pytest.approx(last.max())
    assert diagnostics["max_weight_share"] == pytest.approx(last.max() / last.sum())
    assert diagnostics["mean_weight"] == pytest.approx(last.mean())
    assert diagnostics["weight_quantiles"]["0.95"] == pytest.approx(
        np.quantile(last, 0.95, method="inverted_cdf")
    )
    assert diagnostics["excess_ratio"]["value"] == pytest.approx((ratios - 1).sum(1).mean())
    assert diagnostics["model_gap"]["value"] == pytest.approx(values["wdr"]["value"] - values["dm"]["value"])


def test_a_very_large_log_keeps_only_a_sample_of_weights(monkeypatch):
    log = skewed_log(1)
    monkeypatch.setattr(budgets, "KEPT_EPISODE_CELLS", 300)
    evidence = ope.evaluate(*log, gamma=0.9).evidence
    assert 60 < len(evidence.sample.returns) < 140
    assert_same(evidence.estimates, exact(*log), 1e-9)


def test_covariance_is_that_of_the_influence_terms():
    episodes, scores = random_log(2)
    phi = np.stack([reference_influence(episodes, scores, k, 0.9)["wdr"] for k in range(3)])
    factor = ope.evaluate(episodes, scores, gamma=0.9, estimators=["wdr"]).evidence.factor
    np.testing.assert_allclose(factor[:3] @ factor[:3].T, phi @ phi.T * 20 / 19, rtol=1e-5)


@pytest.mark.parametrize("whole_distribution", [False, True])
def test_icu_sepsis_refuses_the_random_policy_and_recovers_near_ones(data, whole_distribution):
    world, expert, _ = icu_sepsis(data / "icu_sepsis" / "dynamics.npz")
    sharper = expert**2 / (expert**2).sum(1, keepdims=True)
    policies = np.stack([np.full_like(expert, 1 / 25), *mixtures(expert, sharper, [0, 0.1, 0.2])])
    episodes = pack(world.sample(expert, 4000, 0))
    if whole_distribution:
        episodes = replace(episodes, behavior_probs=expert[episodes.observations])
    found = ope.evaluate(ope.Log(episodes), ope.Tabular(policies), gamma=1).to_dict()
    random, *near = found["candidates"]
    assert random["verdict"] == "unsupported"
    assert all(each["verdict"] in ("unsupported", "unreliable") for each in random["estimates"].values())
    assert "logging policy never" in " ".join(random["reasons"])
    assert random["name"] in found["selection"]["unjudged"]
    for candidate, truth in zip(near, world.values(policies[1:], 1), strict=True):
        assert candidate["verdict"] == "reliable"
        assert abs(candidate["value"] - truth) < 3 * candidate["stderr"] < 0.04


def spoil(field, value):
    def spoilt(episodes, scores):
        target = getattr(episodes if hasattr(episodes, field) else scores, field)
        target[(1, 4, 0)[-target.ndim :] if target.ndim > 1 else 4] = value
        return episodes, scores

    return spoilt


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoil("rewards", np.nan), "rewards is nan at episode 4, step 0"),
        (spoil("rewards", np.inf), "rewards is inf at episode 4, step 0"),
        (spoil("behavior_logp", np.nan), "behavior_logp is nan at episode 4, step 0"),
        (spoil("behavior_logp", 0.3), "behavior_logp is 0.3 at episode 4, step 0"),
        (spoil("logp", 0.3), "'s logp is 0.3 at episode 4, step 0"),
        (spoil("logp", np.nan), "b's logp is nan at episode 4, step 0"),
        (spoil("q", np.inf), "b's q is inf at episode 4, step 0"),
        (spoil("lengths", 7), "lengths is 7 at episode 4"),
        (spoil("lengths", -1), "lengths is -1 at episode 4"),
        (spoil("weights", -1), "weights is -1.0 at episode 4"),
        (lambda e, s: (jax.tree.map(lambda x: x[:0], e), s), "The log is empty"),
        (lambda e, s: (replace(e, lengths=0 * e.lengths), s), "The log is empty"),
        (lambda e, s: (e, s.logp), "need a named form"),
        (lambda e, s: (e, None), "There are no candidates"),
        (lambda e, s: (e, ope.Scores(s.logp[:2])), "names has 3 entries, but the number of candidates is 2"),
        (lambda e, s: (e, ope.ActionProbs(np.full((3, 20, 6, 2), 0.7))), "sum to 1"),
        (lambda e, s: (e, ope.ActionProbs(np.full((3, 20, 6, 1), 1.0))), "actions is 1 at episode 0, step 0"),
        (lambda e, s: (iter([(e, s)]), None), "read more than once"),
        (lambda e, s: ([], s), "The log is empty"),
        (lambda e, s: ([(e, s), (e, ope.Scores(s.logp))], None), "differs from the first"),
    ],
)
def test_bad_input_is_named(change, message):
    episodes, scores = random_log(0, spread=0.01, weighted=True)
    log = change(replace(episodes, actions=np.ones((20, 6), int)), scores)
    with pytest.raises(ope.InputError, match=message):
        ope.evaluate(*log, gamma=0.9, names=["a", "b", "c"])


def test_empty_rows_are_skipped_as_in_the_pure_layer():
    episodes, scores = random_log(0)
    episodes.lengths[[0, 7]] = 0
    assert_same(ope.evaluate(episodes, scores, gamma=0.9).evidence.estimates, exact(episodes, scores), 1e-9)


def test_a_log_that_changes_between_passes_is_refused():
    class Shrinking:
        parts = batches(*skewed_log(0), 50)

        def __iter__(self):
            self.parts = self.parts[1:]
            return iter(self.parts)

    with pytest.raises(ope.InputError, match="changed between passes"):
        ope.evaluate(Shrinking(), gamma=0.9)


def test_episodes_that_outrun_the_log_are_remarked():
    episodes, scores = random_log(0, 400, spread=0.01, padding=-1.0)
    episodes = replace(episodes, lengths=np.full(400, 6), terminated=np.zeros(400, bool))
    found = ope.evaluate(episodes, ope.Scores(scores.logp), gamma=1).to_dict()["candidates"][0]
    assert found["verdict"] == "caution" and "100% of episodes run past step 6" in found["reasons"][0]
    assert (ope.estimate(episodes, scores, gamma=1).verdict["wpdis"] == ope.Verdict.CAUTION).all()


def test_evaluate_under_jit_points_to_estimate():
    with pytest.raises(ope.InputError, match=r"use ope\.estimate"):
        jax.jit(lambda log: ope.evaluate(*log, gamma=1))(random_log(0))


def test_the_numbering_of_labelled_actions_is_noted():
    log = ope.read(
        {"action": ["wait", "act"], "state": [0, 0], "reward": [0, 1], "behavior_prob": [0.5, 0.5]}
    )
    assert "taken as 0 = act, 1 = wait" in str(
        ope.evaluate(log, ope.Tabular(np.full((1, 1, 2), 0.5)), gamma=1)
    )
