import numpy as np
import pytest

import ope_jax as ope
from ope_jax.inference.distribution import return_distribution
from tests.report.samples import evaluate, report


def test_a_worked_example():
    """Ratios 2, 1 and 1 on discounted returns of 1, 2 and 4."""
    episodes = ope.Episodes(np.array([[0.0, 2], [2, 0], [3, 2]]), np.full(3, 2), np.log(np.full((3, 2), 0.5)))
    scores = ope.Scores(np.log([[[1, 0.5], [0.5, 0.5], [0.5, 0.5]]]))
    found = ope.evaluate(episodes, scores, gamma=0.5).distribution()
    np.testing.assert_allclose(found.returns, [1, 2, 4], rtol=1e-6)
    np.testing.assert_allclose(found.cdf, [[0.5, 0.75, 1]], rtol=1e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"weights": np.arange(800) % 3 + 1.0},
        {"terminated": np.arange(800) % 4 > 0, "truncated": np.zeros(800, bool)},
    ],
    ids=["plain", "weighted", "unfinished"],
)
def test_the_mean_is_wis_in_the_order_asked_for(changes):
    made = evaluate([0.1, 0.3], changes=changes, names=["a", "b"], q=None)
    found = made.distribution(["b", "a"])
    assert (found.names, found.notes) == (["b", "a"], [])
    wis = [c["estimates"]["wis"]["value"] for c in made.to_dict()["candidates"]]
    np.testing.assert_allclose(found.mean, wis[::-1], rtol=1e-5)


def test_no_overlap_gets_no_numbers():
    found = report("no overlap").distribution()
    assert np.isnan([found.mean, found.quantile(0.5), found.cvar(0.1), found.cdf_at(0)]).all()
    assert str(found).splitlines()[2].split()[2:5] == ["-", "-", "no_overlap"]


def test_clustered_episodes_get_a_band_that_rests_on_the_clusters():
    ids = np.arange(800) // 4
    clustered = evaluate([0.1], changes={"clusters": ids}, q=None)
    sample = clustered.evidence.sample
    expected = return_distribution(sample.log_weights, sample.returns, clusters=sample.units).margin
    assert sorted(sample.units) == ids.tolist()
    assert clustered.distribution().margin == expected != evaluate([0.1], q=None).distribution().margin


def test_a_share_of_the_log_is_said_to_be_one(monkeypatch):
    monkeypatch.setattr("ope_jax.core.budgets.KEPT_EPISODE_CELLS", 200)
    found = evaluate([0.1], q=None).distribution()
    assert f"random {len(found.returns)} of the 800 episodes" in str(found)


def test_what_has_no_distribution_is_refused():
    with pytest.raises(ope.InputError, match="continuing value"):
        report("continuing").distribution()
    with pytest.raises(ope.InputError, match="no propensities"):
        report("no weights").distribution()
    with pytest.raises(ope.InputError, match="add it to estimators"):
        evaluate([0.1], 50, estimators=["pdis"], q=None).distribution()
