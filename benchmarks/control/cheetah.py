"""MuJoCo's HalfCheetah, with linear policies trained by augmented random search (ARS V2-t)."""

import warnings
from functools import cache

import gymnasium
import jax
import mujoco
import numpy as np

from benchmarks.control.acting import act
from benchmarks.control.simulator import Steps

TIME_LIMIT, OBSERVATION_SIZE, ACTION_SIZE, STD = 300, 17, 6, 0.1
UPDATES, DIRECTIONS, BEST_DIRECTIONS, STEP_SIZE, PERTURBATION = 120, 8, 4, 0.02, 0.03

compiled_act = jax.jit(act, static_argnames="kind")


@cache
def environment(number):
    """One for each episode that is played side by side. Unwrapped, since the wrappers only cost time."""
    # Left alone, MuJoCo repeats a warning for every copy, and writes a log file into the working directory.
    mujoco.set_mju_user_warning(warnings.warn)
    return gymnasium.make("HalfCheetah-v5").unwrapped


def run(choose, seeds):
    """An episode from each seed. `choose(time, observations)` gives actions and their log-probabilities."""
    envs = [environment(number) for number in range(len(seeds))]
    observations = np.float32([env.reset(seed=int(seed))[0] for env, seed in zip(envs, seeds, strict=True)])
    steps = []
    for time in range(TIME_LIMIT):
        actions, logp = map(np.asarray, choose(time, observations))
        # Gymnasium would charge the control cost on the unclipped action.
        results = [env.step(action) for env, action in zip(envs, actions.clip(-1, 1), strict=True)]
        following, rewards, terminated, *_ = zip(*results, strict=True)
        following = np.float32(following)
        steps.append(Steps(observations, actions, logp, np.float32(rewards), np.array(terminated), following))
        observations = following
    return Steps(*map(np.stack, zip(*steps, strict=True)))


def numpy_generator(key):
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def play(params, kind, count, key):
    keys = list(jax.random.split(key, TIME_LIMIT))
    seeds = numpy_generator(key).integers(2**31, size=count)
    return run(lambda time, observations: compiled_act(params, observations, keys[time], kind), seeds)


def play_perturbed(checkpoint, directions, rng):
    """An episode along each direction, then one against each. The two of a pair start alike."""
    weights = checkpoint["W0"] + PERTURBATION * np.concatenate([directions, -directions])

    def choose(_, observations):
        normalised = (observations - checkpoint["obs_mean"]) / checkpoint["obs_std"]
        return np.einsum("eo,eoa->ea", normalised, weights), np.zeros(len(weights))

    return run(choose, np.tile(rng.integers(2**31, size=len(directions)), 2))


def ascent(directions, rewards):
    returns = rewards.sum(0).reshape(2, -1)
    best = np.argsort(returns.max(0))[-BEST_DIRECTIONS:]
    along, against = returns[:, best]
    return np.tensordot(along - against, directions[best], 1) / (BEST_DIRECTIONS * returns[:, best].std())


def train(key):
    """Checkpoints stacked by update. The first is untrained."""
    rng = numpy_generator(key)
    checkpoint = {
        "W0": np.zeros((OBSERVATION_SIZE, ACTION_SIZE)),
        "b0": np.zeros(ACTION_SIZE),
        "obs_mean": np.zeros(OBSERVATION_SIZE),
        "obs_std": np.ones(OBSERVATION_SIZE),
        "std": np.full(ACTION_SIZE, STD),
    }
    history, moments = [checkpoint], []
    for _ in range(UPDATES):
        directions = rng.normal(size=(DIRECTIONS, OBSERVATION_SIZE, ACTION_SIZE))
        steps = play_perturbed(checkpoint, directions, rng)
        seen = np.float64(steps.observations.reshape(-1, OBSERVATION_SIZE))
        moments.append([seen.mean(0), (seen**2).mean(0)])
        mean, mean_square = np.mean(moments, axis=0)
        checkpoint = checkpoint | {
            "W0": checkpoint["W0"] + STEP_SIZE * ascent(directions, steps.rewards),
            "obs_mean": mean,
            "obs_std": np.sqrt(mean_square - mean**2),
        }
        history.append(checkpoint)
    return {name: np.float32([saved[name] for saved in history]) for name in checkpoint}
