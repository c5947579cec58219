"""Small inputs with answers known by hand, through both layers."""

import json

import numpy as np
import pytest

import ope_jax as ope
from tests.reference import from_ratios

WEIGHTED = ("is", "wis", "pdis", "wpdis")


@pytest.fixture(params=["estimate", "evaluate"])
def run(request):
    """The `Estimates` of either layer."""
    if request.param == "estimate":
        return lambda *log, gamma=1.0: ope.estimate(*log, gamma=gamma)
    return lambda *log, gamma=1.0: ope.evaluate(*log, gamma=gamma).evidence.estimates


CASES = {
    "worked example": (
        from_ratios([[1.6, 0.5]], [[2, 3]], [[2.5, 2]], [[2.5, 2]]),
        1.0,
        {"is": 4, "pdis": 5.6, "dm": 2.5, "dr": 5.7},
    ),
    "time order": (from_ratios([[2, 0.5]], [[2, 4]], [[3, 2]], [[2, 1]]), 1.0, {"dr": 4}),
    "discount alignment": (from_ratios([[2, 0.25]], [[1, 4]]), 0.5, {"pdis": 3}),
    "ragged": (
        from_ratios([[2], [0.5, 1]], [[1], [0, 4]]),
        1.0,
        {"is": 2, "pdis": 2, "wis": 1.6, "wpdis": 1.6},
    ),
    "shift per step": (from_ratios([[2] * 200], [[1] * 200]), 1.0, {"wpdis": 200}),
    "zero stays zero": (
        from_ratios([[0] + [2] * 30, [1]], [[1] * 31, [0]]),
        1.0,
        {"is": 0, "pdis": 0, "wis": 0},
    ),
    "outside the reward range": (from_ratios([[2]], [[0]], [[0.8]], [[0.8]]), 1.0, {"dr": -0.8}),
    "down-sampled": (
        from_ratios([[1], [1]], [[1], [0]], weights=np.array([1, 4])),
        1.0,
        {"is": 0.2, "wis": 0.2},
    ),
    "densities above 1": (
        (
            ope.Episodes(np.array([[2.0]]), np.array([1]), np.log([[3.989423]]), actions=np.zeros((1, 1, 1))),
            ope.Scores(np.log([[[1.994711]]]), np.array([[[1.0]]]), np.array([[[1.04]]])),
        ),
        1.0,
        {"is": 1, "dr": 1.54},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_known_answers(run, case):
    log, gamma, expected = CASES[case]
    result = run(*log, gamma=gamma)
    assert {name: float(result.value[name][0]) for name in expected} == pytest.approx(
        expected, rel=1e-5, abs=0
    )


def test_the_logged_action_is_the_one_scored():
    episodes = ope.Episodes(
        np.array([[2.0]]), np.array([1]), np.log([[0.5]]), np.array([[1]]), np.array([[0]])
    )
    for candidates in ope.ActionProbs(np.array([[[[0.9, 0.1]]]])), ope.Tabular(np.array([[[0.9, 0.1]]])):
        assert ope.estimate(episodes, ope.score(episodes, candidates), gamma=1).value["is"][
            0
        ] == pytest.approx(0.4)
        found = ope.evaluate(episodes, candidates, gamma=1, q=None).to_dict()["candidates"][0]
        assert found["estimates"]["is"]["value"] == pytest.approx(0.4)


@pytest.mark.parametrize("scale", [1e-12, 1e-300, 1e300])
def test_tiny_or_huge_weights(run, scale):
    result = run(*from_ratios([[scale], [3 * scale]], [[1], [2]]))
    assert result.value["wis"][0] == pytest.approx(1.75, rel=1e-4)
    assert result.ess[0] == pytest.approx(1.6, rel=1e-4)


def test_an_overflow_is_not_a_number(run):
    result = run(*from_ratios([[1e300] * 3, [1] * 3], [[1] * 3] * 2))
    for name in ("is", "pdis"):
        assert np.isnan(result.value[name][0]) and result.verdict[name][0] == ope.Verdict.UNRELIABLE
    assert result.value["wis"][0] == pytest.approx(3)


def test_large_offset(run):
    rewards = np.random.default_rng(0).normal(1e4, 1, (10**6, 1)).astype(np.float32)
    logp = np.zeros_like(rewards)
    result = run(ope.Episodes(rewards, np.ones(10**6, int), logp), ope.Scores(logp[None]))
    for name in WEIGHTED:
        assert result.stderr[name][0] == pytest.approx(0.001, rel=0.01)
        assert result.value[name][0] == pytest.approx(rewards.mean(dtype=float), abs=0.003)


def contradicted():
    """mu = 0 at episode 1, step 1. The first candidate never takes that action; the second does."""
    episodes, scores = from_ratios([[1, 1], [1, 1]], [[1, 1], [2, 5]], [[0, 0]] * 2, [[1, 0]] * 2)
    episodes.behavior_logp[1, 1] = -np.inf
    logp = np.concatenate([episodes.behavior_logp[None], scores.logp])
    return episodes, ope.Scores(logp, *(np.repeat(x, 2, 0) for x in (scores.q, scores.v)))


def test_zero_propensities(run):
    result = run(*contradicted())
    assert result.value["pdis"][0] == pytest.approx(2) and result.value["wis"][0] == pytest.approx(2)
    for name in (*WEIGHTED, "dr", "wdr"):
        assert np.isnan(result.value[name][1]) and result.verdict[name][1] == ope.Verdict.UNSUPPORTED
    assert result.value["dm"][1] == pytest.approx(1)


def test_the_report_names_a_contradicted_step():
    assert "contradicts itself at episode 1, step 1" in str(ope.evaluate(*contradicted(), gamma=1))


def test_a_zero_denominator_drops_its_term(run):
    result = run(*from_ratios([[1, 0], [1, 0]], [[-1, -1], [-3, -1]]))
    assert (result.value["wpdis"][0], result.value["wis"][0]) == (pytest.approx(-2), 0)
    for name in WEIGHTED:
        assert result.stderr[name][0] == np.inf and result.verdict[name][0] == ope.Verdict.NO_OVERLAP


def test_no_overlap_gets_no_number_and_no_rank():
    rng = np.random.default_rng(0)
    actions = rng.integers(0, 2, (100, 20))
    episodes = ope.Episodes(
        -1 + 0.1 * rng.normal(size=(100, 20)), np.full(100, 20), np.log(0.5) + 0 * actions, actions
    )
    probs = np.broadcast_to(np.array([[1, 0], [0.5, 0.5]])[:, None, None], (2, 100, 20, 2))
    report = ope.evaluate(episodes, ope.ActionProbs(probs), gamma=1, names=["fixed", "coin"])
    found = json.loads(report.to_json())
    assert (found["candidates"][0]["verdict"], found["candidates"][0]["value"]) == ("no_overlap", None)
    assert found["selection"]["contenders"] == ["coin"]
    assert any(
        line.split()[:5] == ["fixed", "-", "-", "-", "no_overlap"] for line in str(report).splitlines()
    )


def test_an_estimate_outside_the_logged_returns_is_explained():
    found = ope.evaluate(*CASES["outside the reward range"][0], gamma=1).to_dict()["candidates"][0][
        "estimates"
    ]["dr"]
    assert found["value"] == pytest.approx(-0.8)
    assert any("outside the range of the logged rewards" in reason for reason in found["reasons"])


def test_one_episode_holding_all_the_weight_is_unreliable(run):
    result = run(*from_ratios([[60.0]] + [[1e-9]] * 49, [[r] for r in range(50)]))
    assert [result.verdict[name][0] for name in WEIGHTED] == [ope.Verdict.UNRELIABLE] * 4


def test_a_model_alone_gives_the_direct_method(run):
    episodes, scores = from_ratios([[1]] * 30, [[r] for r in range(30)], *[[[v] for v in range(30)]] * 2)
    result = run(ope.Episodes(episodes.rewards, episodes.lengths), scores)
    assert list(result.value) == ["dm"] and result.value["dm"][0] == pytest.approx(14.5)
    assert result.verdict["dm"][0] == ope.Verdict.UNRELIABLE  # nothing bounds its bias
