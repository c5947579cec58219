import numpy as np
import pytest

from examples import improve_policy


def test_ppo_estimates_match_the_candidates_true_returns(capsys):
    pytest.importorskip("gymnax")
    from examples import ppo_cartpole

    config = ppo_cartpole.Config(updates=20, steps=64, time_limit=50, hidden=16, epochs=2, minibatches=32)
    found, truth = ppo_cartpole.main(config, plays=300)
    value, lower, upper = (x["wpdis"] for x in (found.value, found.lower, found.upper))
    assert truth.shape == (2, 8) and truth[1].min() > truth[0].max()  # it learns
    np.testing.assert_allclose(value, truth, rtol=0.08)
    assert ((lower <= truth) & (truth <= upper)).mean() >= 0.75
    assert (value[:, -1] > value[:, 0]).all() and (truth[:, -1] > truth[:, 0]).all()
    assert "update 20" in capsys.readouterr().out


def test_climbing_the_bound_improves_the_exact_value():
    report, exact = improve_policy.main(count=3000, steps=15)
    assert (np.diff(exact) > 0).all() and exact[-1] > 1.15 * exact[0]
    start, improved = report.to_dict()["candidates"]
    assert start["upper"] < improved["lower"]
    for candidate, truth in ((start, exact[0]), (improved, exact[-1])):
        assert candidate["lower"] < truth < candidate["upper"]
