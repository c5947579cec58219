"""Worlds with exact values, grouped by what makes them hard, and the scores of a log drawn from each."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ope_jax.candidates.scores import StepScores
from ope_jax.core.arrays import log
from ope_jax.core.steps import pack
from ope_jax.evaluation.batches import as_batches
from ope_jax.models.automatic import choose_learners, fit_models
from ope_jax.models.counts.solution import fit_tabular
from ope_jax.models.interface import Task
from ope_jax.worlds import catalog
from ope_jax.worlds.linear import LinearWorld, linear_policies, linear_world
from ope_jax.worlds.tabular import TabularWorld

LONG, MIDDLE, CLOSE, WRONG = "50+ steps, distant", "shorter, distant", "good overlap", "wrong model"


def padded(steps, scores):
    """Flat steps and scores as `estimate` takes them."""
    return steps.to_episodes(), scores.for_episodes(steps)


@dataclass(frozen=True)
class Setting:
    group: str
    name: str
    world: TabularWorld
    behavior: np.ndarray
    candidate: np.ndarray
    count: int
    gamma: float = 1.0
    misfit: bool = False  # Q and the state ratios are those of the logging policy, not the candidate

    def truth(self):
        return self.world.values(self.candidate[None], self.gamma)

    def draw(self, seed):
        """A log, its scores, and what the model found."""
        steps = pack(self.world.sample(self.behavior, self.count, seed))
        logp = log(self.candidate[None, steps.observations, steps.actions])
        model = fit_tabular(steps, (self.behavior if self.misfit else self.candidate)[None], Task(self.gamma))
        fields = model.predict(steps) | {
            "log_marginal": model.log_marginal(steps, logp - steps.behavior_logp)
        }
        if self.misfit:  # V stays the candidate's mean of that Q, so that wdr is still consistent
            each = [
                replace(steps, actions=np.full_like(steps.actions, a)) for a in range(self.behavior.shape[1])
            ]
            q = np.stack([model.predict(other)["q"] for other in each], -1)
            fields["v"] = (q * self.candidate[steps.observations]).sum(-1)
            fields["log_marginal"] = logp - steps.behavior_logp
        return *padded(steps, StepScores(logp, **fields)), model.findings


def _coins(group, name, world, behavior, candidate, count, gamma=1.0):
    policies = (catalog.coin_policy(world, p) for p in (behavior, candidate))
    return Setting(group, name, world, *policies, count, gamma)


def _random(group, rng, horizon, distance, hidden=False, misfit=False):
    states, actions = int(rng.choice([6, 12, 30])), int(rng.choice([2, 3, 4]))
    count, gamma = int(rng.choice([100, 300, 1000])), float(rng.choice([1, 0.99]))
    seed, stop = int(rng.integers(10**6)), rng.choice([0, 0, 0.5 / horizon])
    world = catalog.random_mdp(seed, states, actions, horizon, stop)
    behavior, target = (catalog.random_policy(world, seed + i, sharp) for i, sharp in ((1, 0.5), (2, 1.5)))
    if hidden:  # two or three states look alike
        world = replace(world, observed=np.arange(states + 1) // int(rng.choice([2, 3])))
    kind = "aliased" if hidden else "misfitted" if misfit else "random"
    name = f"{kind} MDP, {states}x{actions}, {horizon} steps"
    return Setting(
        group, name, world, behavior, behavior + distance * (target - behavior), count, gamma, misfit
    )


def corridor(places, horizon):
    """A walk that pays by position. It mixes slowly, so two policies visit different states."""
    here = np.eye(places)
    right, left = (here[np.clip(np.arange(places) + move, 0, places - 1)] for move in (1, -1))
    transition = np.stack([0.8 * right + 0.2 * left, 0.2 * right + 0.8 * left], 1)
    reward = np.broadcast_to(np.linspace(0, 1, places), transition.shape)
    return TabularWorld(here[places // 2], transition, reward, np.zeros(places, bool), horizon, noise=0.3)


def delayed(lag, horizon):
    """Nothing is observed, and action 1 pays `lag` steps after it is taken."""
    size = 2**lag
    transition = np.eye(size)[(2 * np.arange(size)[:, None] + np.arange(2)) % size]
    reward = np.broadcast_to(1.0 * (np.arange(size) >= size // 2)[:, None, None], transition.shape)
    return TabularWorld(
        np.eye(size)[0], transition, reward, np.zeros(size, bool), horizon, 0.5, np.zeros(size, int)
    )


def _structured(rng, horizon):
    count, places, lag = int(rng.choice([100, 300, 1000])), int(rng.choice([5, 8])), int(rng.integers(1, 8))
    far, near = rng.uniform(0.7, 0.85), rng.uniform(0.55, 0.7)
    walk, name = corridor(places, horizon), f"corridor of {places}, {horizon} steps"
    yield _coins(LONG if horizon >= 50 else MIDDLE, name, walk, 0.45, far, count)
    yield replace(_coins(WRONG, f"misfitted {name}", walk, 0.5, near, count), misfit=True)
    yield _coins(WRONG, f"reward {lag} steps late, {horizon} steps", delayed(lag, horizon), 0.5, near, count)


def drawn_settings(seed):
    """Random worlds and policies. The rule of `auto` was tuned on seeds below 200."""
    rng = np.random.default_rng(seed)
    yield from (_random(LONG, rng, horizon, 1) for horizon in (50, 50, 100, 100, 200, 200))
    yield from (_random(MIDDLE, rng, horizon, 1) for horizon in (5, 10, 20))
    yield from (_random(CLOSE, rng, horizon, 0.7 / horizon**0.5) for horizon in (5, 10, 20, 50, 100))
    for horizon, distance in ((5, 1), (10, 0.5), (20, 0.2), (50, 0.5)):
        yield _random(WRONG, rng, horizon, distance, hidden=True)
        yield _random(WRONG, rng, horizon, distance, misfit=True)
    for horizon in (10, 20, 50):
        yield from _structured(rng, horizon)


def named_settings():
    yield _coins(LONG, "ModelWin, 50 steps", catalog.model_win(50), 0.73, 0.27, 256)
    yield _coins(LONG, "ModelWin, 100 steps", catalog.model_win(100), 0.73, 0.27, 256)
    yield _coins(LONG, "Graph, 50 steps, slip 0.25", catalog.graph(50, 0.25), 0.8, 0.2, 512, 0.98)
    yield _coins(MIDDLE, "ModelWin, 20 steps", catalog.model_win(), 0.73, 0.27, 256)
    yield _coins(MIDDLE, "Graph, 10 steps, slip 0.25", catalog.graph(10, 0.25), 0.8, 0.2, 512, 0.98)
    yield _coins(CLOSE, "ModelWin, 20 steps, near", catalog.model_win(), 0.73, 0.68, 256)
    yield _coins(CLOSE, "Graph, 4 steps, slip 0.25, near", catalog.graph(4, 0.25), 0.8, 0.7, 512, 0.98)
    for count in (64, 256, 1024):
        yield _coins(WRONG, "ModelFail", catalog.model_fail(), 0.88, 0.12, count)
    if "OPE_JAX_DATA" in os.environ:
        world, expert, _ = catalog.icu_sepsis(
            Path(os.environ["OPE_JAX_DATA"]) / "icu_sepsis" / "dynamics.npz"
        )
        behavior = 0.8 * expert + 0.2 / expert.shape[1]
        greedy = np.eye(expert.shape[1])[world.q_values(expert[None], 1)[0, 0].argmax(-1)]
        yield Setting(CLOSE, "ICU-Sepsis, the expert", world, behavior, expert, 5000)
        yield Setting(MIDDLE, "ICU-Sepsis, half greedy", world, behavior, (expert + greedy) / 2, 5000)


@dataclass(frozen=True)
class ContinuousSetting:
    """Continuous states and actions: Q and the ratios are networks, fitted as `evaluate` fits them."""

    group: str
    name: str
    world: LinearWorld
    strengths: tuple[float, float]  # of the logging policy's steering, and the candidate's
    count: int
    gamma: float = 0.99
    std: float = 0.5

    def truth(self):
        return self.world.values(self.world.gains(self.strengths[1:]), self.std, self.gamma)

    def draw(self, seed):
        logging, gain = self.world.gains(self.strengths)
        episodes, task = self.world.sample(logging, self.std, self.count, seed), Task(self.gamma, seed=seed)
        batch = as_batches(episodes, linear_policies(gain[None], self.std)).with_keys().first
        models = fit_models(batch, choose_learners(batch, task, "auto", None), task)
        return *padded(batch.steps, models.annotate(batch).scores), models.remarks.findings


def continuous_settings(seed):
    world = linear_world(seed, horizon=50)
    yield ContinuousSetting("networks, 50 steps, distant", "linear control", world, (0.2, 0.7), 500)
    yield ContinuousSetting("networks, good overlap", "linear control", world, (0.4, 0.45), 500)
