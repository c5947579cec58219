"""Rollouts and distributions as other libraries make them."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import ope_jax as ope


@pytest.fixture(scope="module")
def cartpole():
    """A rollout, and its episodes' lengths by Gymnasium's own count."""
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 8, "sync"))
    seen, rows, lengths = envs.reset(seed=0)[0], [], []
    for actions in np.random.default_rng(0).integers(2, size=(300, 8)):
        later, rewards, terminated, truncated, info = envs.step(actions)
        rows.append(
            {
                "observations": seen,
                "rewards": rewards,
                "done": terminated | truncated,
                "next_observations": later,
            }
        )
        lengths += info["episode"]["l"][info["_episode"]].tolist() if "episode" in info else []
        seen = later
    return jax.tree.map(lambda *x: np.stack(x), *rows), sorted(lengths)


@pytest.mark.parametrize(
    "fields", [("rewards", "done"), ("rewards", "done", "observations", "next_observations")]
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_step_that_gymnasium_spends_on_a_reset_is_left_out(cartpole, fields, wrap):
    rollout, lengths = cartpole
    cut = wrap(lambda given: ope.from_rollout(**given, starts_at_reset=True, max_episodes=200).episodes)
    episodes = cut({name: rollout[name] for name in fields})
    assert (
        sorted(episodes.lengths[episodes.terminated].tolist()) == lengths
        and (episodes.rewards[:, 0][episodes.lengths > 0] == 1).all()
    )


def test_a_reset_is_told_by_the_observations_or_else_asked_about(cartpole):
    rollout, lengths = cartpole
    sparse = {
        "rewards": 1.0 * rollout["done"],
        "done": rollout["done"],
        "observations": rollout["observations"],
    }
    episodes, _ = ope.from_rollout(**sparse, starts_at_reset=True)
    assert sorted(episodes.lengths[episodes.terminated].tolist()) == lengths
    with pytest.raises(ope.InputError, match="autoreset='next_step'"):
        ope.from_rollout(rewards=rollout["rewards"], done=rollout["done"])
    told, _ = ope.from_rollout(rewards=rollout["rewards"], done=rollout["done"], autoreset="next_step")
    assert (told.rewards[:, 0] == 1).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_environments_that_repeat_their_first_state_are_clusters(wrap):
    rng = np.random.default_rng(0)

    @wrap
    def stderr(starts):
        done = np.broadcast_to(np.arange(100)[:, None] % 2 == 1, starts.shape) | (starts != starts)
        fields = {"rewards": starts, "behavior_logp": 0 * starts, "observations": starts[..., None]}
        episodes, _ = ope.from_rollout(**fields, done=done, starts_at_reset=True, max_episodes=1600)
        return ope.estimate(episodes, ope.Scores(episodes.behavior_logp[None]), gamma=1).stderr["wis"][0]

    fixed, fresh = rng.normal(size=32), rng.normal(size=(50, 32))
    assert stderr(np.tile(fixed, (100, 1))) == pytest.approx(2 * fixed.std(ddof=1) / 32**0.5, rel=1e-3)
    assert stderr(fresh.repeat(2, 0)) == pytest.approx(2 * fresh.std(ddof=1) / 40, rel=1e-3)


class Diagonal:
    """As distrax's MultivariateNormalDiag: it broadcasts, then sums over the last axis."""

    def __init__(self, mean):
        self.mean, self.batch_shape, self.event_shape = mean, mean.shape[:-1], mean.shape[-1:]

    def log_prob(self, actions):
        return jax.scipy.stats.norm.logpdf(actions, self.mean).sum(-1)


def test_a_foreign_distribution_is_not_broadcast_across_the_batch():
    actions = np.random.default_rng(0).normal(size=(6, 2))
    episodes = ope.Episodes(actions, np.full(6, 2), actions=actions, observations=np.ones((6, 2, 1)))
    found = ope.score(episodes, ope.Policies.from_functions([Diagonal])).logp[0]
    np.testing.assert_allclose(found, jax.scipy.stats.norm.logpdf(actions, 1), atol=1e-5)
    with pytest.raises(ope.InputError, match="over shape"):
        ope.score(episodes, ope.Policies.from_functions([lambda x: Diagonal(jnp.tile(x, 3))]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_arrays_on_the_default_mesh(wrap):
    rng, mesh = np.random.default_rng(0), jax.make_mesh((1,), ("data",))
    actions = rng.integers(2, size=(16, 3))
    episodes = ope.Episodes(
        rng.normal(size=(16, 3)), np.full(16, 3), np.full((16, 3), -0.7), actions, actions[::-1]
    )
    sharded = jax.device_put(episodes, jax.NamedSharding(mesh, PartitionSpec("data")))
    tables = rng.dirichlet([1, 1], (2, 2))
    for form in (
        ope.Tabular(tables),
        ope.Policies(lambda w, x: x[:, None] * w[0] - 2, tables),
        ope.ActionProbs(tables[:, actions]),
    ):
        value = wrap(lambda log, form=form: ope.estimate(log, ope.score(log, form), gamma=0.9).value["wpdis"])
        np.testing.assert_allclose(value(sharded), value(episodes), 1e-4)
        with jax.set_mesh(mesh):
            np.testing.assert_allclose(value(sharded), value(episodes), 1e-4)
