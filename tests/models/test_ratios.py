import numpy as np
import pytest

import ope_jax as ope
from ope_jax.core.steps import pack
from ope_jax.evaluation.batches import as_batch
from ope_jax.models.networks.ratios import fit_state_ratios
from ope_jax.models.products import effective_shares, running_sums
from ope_jax.worlds.linear import linear_policies, linear_world

WORLD = linear_world(2, horizon=15)
BEHAVIOR, TARGET = WORLD.gains([0.1, 0.7])


def test_the_linear_world_knows_its_values():
    returns = WORLD.sample(TARGET, 0.6, 20_000, 0).rewards @ 0.9 ** np.arange(15)
    assert WORLD.values(TARGET[None], 0.6, 0.9)[0] == pytest.approx(
        returns.mean(), abs=4 * returns.std() / 141
    )


def test_learned_ratios_approach_the_exact_ones():
    episodes = WORLD.sample(BEHAVIOR, 0.8, 2000, 0)
    batch = as_batch(episodes, linear_policies(TARGET[None], 0.6))
    steps = batch.steps

    def density(gain, std):
        covariance = WORLD.covariances(gain[None], std)[0, steps.step]
        distance = np.einsum(
            "ti,tij,tj->t", steps.observations, np.linalg.inv(covariance), steps.observations
        )
        return np.exp(-distance / 2) / np.sqrt(np.linalg.det(covariance))

    exact = density(TARGET, 0.6) / density(BEHAVIOR, 0.8)
    scores = fit_state_ratios(batch, ope.Task(1.0), ope.Training()).annotate(batch).scores
    found = np.exp(scores.log_marginal[0] - scores.logp[0] + steps.behavior_logp)
    assert np.abs(found - exact).mean() < 0.4 * np.abs(1 - exact).mean()
    assert effective_shares(batch, 0).min() < 0.2
    assert effective_shares(as_batch(episodes, linear_policies(BEHAVIOR[None] * 1.1, 0.8)), 0).min() > 0.2


def test_running_sums_stop_at_the_start_of_each_episode():
    steps = pack(WORLD.sample(BEHAVIOR, 1, 2, 0))
    ratios = np.ones((1, 30))
    ratios[0, 3] = -np.inf
    assert running_sums(steps, ratios)[0].tolist() == [1, 2, 3, *[-np.inf] * 12, *range(1, 16)]
