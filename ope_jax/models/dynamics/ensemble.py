"""Models of a task: an ensemble for the next state; and one each for the reward, the end and the logging policy."""

from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.candidates.distributions import Categorical, Gaussian
from ope_jax.core.arrays import A, Array, PyTree, divide, hash_ids, namespace
from ope_jax.core.compiling import quick_jit
from ope_jax.core.steps import Steps
from ope_jax.models.dynamics.regression import BATCH, Perceptron, regress
from ope_jax.models.dynamics.transitions import StateSpace, terminal_steps
from ope_jax.models.networks.trunk import Arrays

MEMBERS, PARTS = 3, 10  # each member leaves out one part of the episodes
UPDATES_AN_INPUT, UPDATES, EPOCHS = 250, (512, 5000), 40
OUTCOME_UPDATES = 1024
RESIDUALS = 2048
LEAST_STD = 1e-3
LONG_EPISODE, MOST_STYLES = 32, 2048


class Dynamics(nn.Module):
    """The standardised change in state: its mean and its standard deviation."""

    size: int
    width: int

    def setup(self) -> None:
        self.change = Perceptron(2 * self.size, self.width, 3)

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        mean, spread = jnp.split(self.change(inputs), 2, -1)
        return mean, nn.softplus(spread) + LEAST_STD

    def loss(self, batch: Arrays) -> tuple[Array, Array]:
        """And the error to judge it by."""
        mean, std = self(batch["inputs"])
        error = mean - batch["change"]
        # Plain likelihood would give up on whatever is hard to fit (Seitzer et al. 2022).
        weight = jax.lax.stop_gradient(std / std.mean(0))
        return (weight * (jnp.log(std) + (error / std) ** 2 / 2)).mean(), jnp.abs(error).mean()


class SideModels(nn.Module):
    """The reward and the chance of ending; and a clone of the logging policy, by which to test the whole."""

    action: tuple[int, int]  # parts, and the outputs for each: logits, or a mean and a spread
    discrete: bool
    styles: int  # a log may mix policies, so each long episode has a few numbers of its own

    def setup(self) -> None:
        self.reward, self.ending = Perceptron(1, 48, 2), Perceptron(1, 32, 1)
        self.actor, self.style = Perceptron(self.action[0] * self.action[1], 48, 2), nn.Embed(self.styles, 4)

    def __call__(self, inputs: Array, last: Array) -> tuple[Array, Array]:
        """The standardised reward, and the log-odds of ending."""
        flagged = jnp.concatenate([inputs, jnp.broadcast_to(last, inputs.shape[:-1])[..., None]], -1)
        return self.reward(flagged)[..., 0], 4 * self.ending(inputs)[..., 0] - 4

    def policy(self, states: Array, episodes: Array) -> Categorical | Gaussian:
        style = self.style(episodes % self.styles)
        outputs = self.actor(jnp.concatenate([states, style], -1)).reshape(len(states), *self.action)
        return (
            Categorical(outputs)
            if self.discrete
            else Gaussian(outputs[..., 0], nn.softplus(outputs[..., 1]) + 0.01)
        )

    def loss(self, batch: Arrays) -> tuple[Array, None]:
        reward, odds = self(batch["inputs"], batch["last"])
        losses = (reward - batch["reward"]) ** 2 + optax.sigmoid_binary_cross_entropy(odds, batch["terminal"])
        cloning = -self.policy(batch["state"], batch["episode"]).log_prob(batch["action"])
        return (batch["weight"] * (losses + cloning)).mean(), None


class Member(NamedTuple):
    params: PyTree
    residuals: (
        Array  # [n, S] held-out errors in standard deviations: the noise, with its shape and correlations
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Simulator:
    """All that the members share."""

    dynamics: Dynamics = field(metadata={"static": True})
    outcomes: SideModels = field(metadata={"static": True})
    outcome_params: PyTree
    space: StateSpace
    basis: ActionBasis
    change: Array  # [2, S] the mean and standard deviation of a step's change in the standardised state
    reward: Array  # [4] its mean, standard deviation, least and greatest
    ends: Array  # whether any logged episode terminates

    def inputs(self, states: Array, actions: Array) -> Array:
        return inputs_of(self.basis, states, actions)

    def step(self, member: Member, inputs: Array, last: Array, key: Array) -> tuple[Array, Array, Array]:
        """The next states, rewards and chances of ending, from [K, B, ...]. All candidates get the same noise."""
        mean, std = cast(Any, self.dynamics.apply(member.params, inputs))
        noise = member.residuals[jax.random.randint(key, inputs.shape[1:2], 0, len(member.residuals))]
        change = self.change[0] + self.change[1] * (mean + jnp.minimum(std, 1) * noise)
        reward, odds = cast(Any, self.outcomes.apply(self.outcome_params, inputs, last))
        reward = jnp.clip(self.reward[0] + self.reward[1] * reward, self.reward[2], self.reward[3])
        return (
            self.space.confine(inputs[..., : mean.shape[-1]] + change),
            reward,
            self.ends * nn.sigmoid(odds),
        )

    def as_logged(self, states: Array, episodes: Array, key: Array) -> Array:
        """[B, parts] actions of the logging policy's clone."""
        drawn = cast(Any, self.outcomes.apply(self.outcome_params, states, episodes, method="policy")).sample(
            seed=key
        )
        return drawn if self.outcomes.discrete else self.basis.range[0] + self.basis.range[1] * drawn


def inputs_of(basis: ActionBasis, states: A, actions: Array) -> A:
    coded = basis.of_actions(actions)
    return namespace(states).concatenate([states, 2 * coded[:, 1:] - 1 if basis.choices else coded], 1)


def fit_ensemble(
    steps: Steps, basis: ActionBasis, limit: int | None, seed: int, pool: Executor
) -> tuple[Simulator, list[Member], np.ndarray]:
    """And the logged inputs [T, ...]."""
    space = StateSpace.fit(steps.observations)
    states, going = space.encode(steps.observations), np.ones(len(steps.rewards), bool)
    going[steps.lasts] = False  # the next state is learnt given that there is one
    inputs, change = inputs_of(basis, states, np.asarray(steps.actions)), np.roll(states, -1, 0) - states
    moments = np.stack([change[going].mean(0), change[going].std(0)])
    data = {"inputs": inputs, "change": divide(change - moments[0], moments[1])}
    size = states.shape[1] + np.asarray(steps.actions)[0].size
    dynamics = Dynamics(states.shape[1], 64 if size < 10 else 96)
    updates = int(np.clip(min(UPDATES_AN_INPUT * size, EPOCHS * going.sum() / BATCH), *UPDATES))
    part = np.unique(hash_ids(steps.units, seed + 4), return_inverse=True)[1][steps.episode] % PARTS

    def member(index: int) -> Member:
        rng, held = np.random.default_rng([seed % 2**32, index]), np.flatnonzero(going & (part == index))
        chances = steps.step_weights * going * (part != index)
        params = regress(dynamics, data, chances, held, updates, lambda _: (5e-3, 0.1), rng)
        at = np.resize(rng.permutation(held), RESIDUALS)
        mean, std = jax.device_get(predict_change(dynamics, params, inputs[at]))
        residuals = (data["change"][at] - mean) / std
        return Member(params, residuals - residuals.mean(0))  # the mean of a few would drive every rollout

    members = [pool.submit(member, index) for index in range(MEMBERS)]
    terminal, paid = terminal_steps(steps, limit), steps.rewards.astype(float)
    reward = np.array([paid.mean(), paid.std(), paid.min(), paid.max()], np.float32)
    outcomes, params = _fit_outcomes(
        steps, basis, states, inputs, terminal, divide(paid - reward[0], reward[1]), limit, seed
    )
    simulator = Simulator(dynamics, outcomes, params, space, basis, moments, reward, np.array(terminal.any()))
    return simulator, [each.result() for each in members], inputs


@quick_jit(0)
def predict_change(dynamics: Dynamics, params: PyTree, inputs: Array) -> PyTree:
    return dynamics.apply(params, inputs)


def _fit_outcomes(
    steps: Steps,
    basis: ActionBasis,
    states: np.ndarray,
    inputs: np.ndarray,
    terminal: np.ndarray,
    rewards: np.ndarray,
    limit: int | None,
    seed: int,
) -> tuple[SideModels, PyTree]:
    actions, count = np.asarray(steps.actions).reshape(len(states), -1), len(steps.lengths)
    styles = count if count <= MOST_STYLES and steps.lengths.mean() >= LONG_EPISODE else 1
    model = SideModels((actions.shape[1], basis.choices or 2), bool(basis.choices), styles)
    # Ends and large rewards are rare, so they and the steps just before an end are drawn more often, and count less.
    nearing = terminal[steps.lasts][steps.episode] / (steps.lengths[steps.episode] - steps.step) ** 1.5
    boost = 1 + divide(nearing, nearing.mean()) + rewards**2 / 2
    data = {
        "inputs": inputs,
        "state": states,
        "action": actions if basis.choices else (actions - basis.range[0]) / basis.range[1],
        "reward": rewards,
        "terminal": terminal,
        "last": steps.step + 1 == limit,
        "weight": 1 / boost,
    }
    data = {name: x.astype(np.float32) for name, x in data.items()} | {
        "episode": steps.episode.astype(np.int32)
    }
    updates = int(np.clip(EPOCHS * len(states) / BATCH, UPDATES[0], OUTCOME_UPDATES))
    rng = np.random.default_rng([seed % 2**32, MEMBERS])
    return model, regress(model, data, boost * steps.step_weights, None, updates, _outcome_rates, rng)


def _outcome_rates(path: str) -> tuple[float, float]:
    """Where ending is a rule, its odds must grow steep, or a little of every episode would leak away at each step."""
    return (3e-2, 0.0) if "ending" in path or "style" in path else (1e-2, 0.05)
