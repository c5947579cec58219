"""Policies as researchers hold them: on the host, step by step, and with actions on a bound."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.stats import norm

import ope_jax as ope
from ope_jax.worlds.linear import linear_policies, linear_world

WORLD = linear_world(0, horizon=3)
GAINS = WORLD.gains([0.2, 0.5])
EPISODES = WORLD.sample(WORLD.gains([0.3])[0], 0.8, 300, 0)
MEANS = np.einsum("kad,nhd->knha", GAINS, EPISODES.observations)
EXPECTED = norm.logpdf(EPISODES.actions, MEANS, 0.7).sum(-1)


def on_host(gain):
    def policy(observations):
        assert type(observations) is np.ndarray
        return ope.Gaussian(observations @ gain.T, 0.7)

    return policy


def test_host_functions_and_step_distributions_give_what_traced_ones_do():
    forms = ope.Policies.from_host(list(map(on_host, GAINS))), ope.Gaussian(MEANS, 0.7)
    expected = ope.evaluate(EPISODES, linear_policies(GAINS, 0.7), gamma=0.9).to_frame(all_estimators=True)
    for form in forms:
        np.testing.assert_allclose(jax.jit(ope.score)(EPISODES, form).logp, EXPECTED, atol=1e-4)
        found = ope.evaluate(EPISODES, form, gamma=0.9).to_frame(all_estimators=True)
        np.testing.assert_allclose(found.value, expected.value, rtol=0.01)


def fails_on_data(observations):
    if observations.any():
        raise KeyError("no such state")
    return on_host(GAINS[0])(observations)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, "Candidate 1 .* ZeroDivisionError"),
        (fails_on_data, "Candidate 1 .*no such state"),
        (lambda x: ope.Gaussian(np.zeros((7, 1)), 1), r"Candidate 1 .* shape \(7, 1\)"),
        (lambda x: ope.Gaussian(np.zeros((len(x), 5)), 1), "candidate 1 .* its mean has shape"),
        (lambda x: ope.Gaussian(np.zeros((len(x), 2)), np.ones(3)), "Candidate 1 .* its std"),
        (lambda x: (x, None), "Candidate 1 .* tuple"),
    ],
)
def test_a_bad_host_function_is_named(function, message):
    policies = ope.Policies.from_host([on_host(GAINS[0]), function])
    with pytest.raises(ope.InputError, match=message):
        ope.evaluate(EPISODES, policies, gamma=1, q=None)
    with pytest.raises(ope.InputError, match=message):
        ope.score(EPISODES, policies)


def test_padding_of_step_distributions_reaches_no_gradient():
    episodes = replace(EPISODES, lengths=np.arange(300) % 3 + 1)
    real = np.arange(3) < episodes.lengths[:, None]
    means = np.where(real[..., None], MEANS, np.nan)
    gradient = jax.grad(lambda x: ope.score(episodes, ope.Gaussian(x, 0.7)).logp.sum())(means)
    np.testing.assert_allclose(gradient, np.nan_to_num((episodes.actions - means) / 0.49), atol=1e-4)
    with pytest.raises(ope.InputError, match=r"Gaussian does not fit .* \[candidates, 300, 3, ...\]"):
        ope.evaluate(episodes, ope.Gaussian(MEANS[0], 0.7), gamma=1)


@pytest.mark.parametrize(("kind", "scale"), [(ope.ClippedGaussian, 1), (ope.TanhGaussian, 7)])
def test_actions_on_a_bound_are_weighted_by_the_whole_tail(kind, scale):
    def policy(mean, *lead):
        return kind(np.full((*lead, 1), mean * scale, np.float32), float(scale))

    logger = policy(0.3, 40_000)
    actions = np.asarray(logger.sample(seed=jax.random.key(0)))
    on_top = actions >= 1 - 1e-6
    episodes = ope.Episodes(
        1.0 * on_top, np.ones(40_000, int), logger.log_prob(actions)[:, None], actions[:, None]
    )
    found = ope.evaluate(episodes, policy(1.0, 1, 40_000, 1), gamma=1).to_dict()["candidates"][0]
    truth = np.mean(np.asarray(policy(1.0, 200_000).sample(seed=jax.random.key(1))) >= 1 - 1e-6)
    assert found["verdict"] == "reliable" and found["estimates"]["is"]["value"] == pytest.approx(
        truth, abs=0.015
    )
