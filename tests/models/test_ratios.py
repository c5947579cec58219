import numpy as np
import pytest

from ope_jax.core.steps import pack
from ope_jax.models.choices import Chooser
from ope_jax.models.networks.ratios import effective_shares, fit_state_ratios, past_ratios
from ope_jax.models.training import ModelOptions
from ope_jax.worlds.linear import linear_policies, linear_world

WORLD = linear_world(2, horizon=15)
BEHAVIOR, TARGET = WORLD.gains([0.1, 0.7])


def test_the_linear_world_knows_its_values():
    returns = WORLD.sample(TARGET, 0.6, 20_000, 0).rewards @ 0.9 ** np.arange(15)
    assert WORLD.values(TARGET[None], 0.6, 0.9)[0] == pytest.approx(
        returns.mean(), abs=4 * returns.std() / 141
    )


def test_learned_ratios_approach_the_exact_ones():
    steps = pack(WORLD.sample(BEHAVIOR, 0.8, 2000, 0))
    policies = linear_policies(TARGET[None], 0.6)
    chooser = Chooser.of(steps, policies, 0)

    def density(gain, std):
        covariance = WORLD.covariances(gain[None], std)[0, steps.step]
        distance = np.einsum(
            "ti,tij,tj->t", steps.observations, np.linalg.inv(covariance), steps.observations
        )
        return np.exp(-distance / 2) / np.sqrt(np.linalg.det(covariance))

    exact = density(TARGET, 0.6) / density(BEHAVIOR, 0.8)
    found = np.exp(fit_state_ratios(steps, policies, chooser, ModelOptions(1.0))(steps)[0])
    assert np.abs(found - exact).mean() < 0.4 * np.abs(1 - exact).mean()
    assert effective_shares(steps, policies, chooser).min() < 0.2
    assert effective_shares(steps, linear_policies(BEHAVIOR[None] * 1.1, 0.8), chooser).min() > 0.2


def test_past_ratios_stop_at_the_start_of_each_episode():
    steps = pack(WORLD.sample(BEHAVIOR, 1, 2, 0))
    ratios = np.ones((1, 30))
    ratios[0, 3] = -np.inf
    assert past_ratios(steps, ratios)[0].tolist() == [0, 1, 2, 3, *[-np.inf] * 11, *range(15)]
