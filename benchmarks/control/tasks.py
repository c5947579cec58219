"""The four tasks: how each is trained and played."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnax
import jax.numpy as jnp

from benchmarks.control import cheetah, ppo, simulator
from benchmarks.control.chain import CHAIN


class Task(NamedTuple):
    train: Callable  # key -> checkpoints stacked by update
    play: Callable  # checkpoint, kind, count, key -> Steps
    episodes_at_once: int


def trained_by_ppo(world, settings):
    return Task(partial(ppo.train, world, settings), partial(simulator.play, world), episodes_at_once=250)


def breakout():
    world = simulator.from_gymnax(
        *gymnax.make("Breakout-MinAtar"), time_limit=300, observation_dtype=jnp.uint8
    )
    return trained_by_ppo(world, ppo.Settings(updates=200, learning_rate=2e-3))


def acrobot():
    env, params = gymnax.make("Acrobot-v1")
    # Uniform noise that can be as strong as the motor.
    world = simulator.from_gymnax(env, params.replace(torque_noise_max=1.0), time_limit=200)
    return trained_by_ppo(world, ppo.Settings(updates=100, reward_scale=0.05))


def chain():
    return trained_by_ppo(CHAIN, ppo.Settings(updates=400, reward_scale=0.1, entropy_bonus=0.0))


def half_cheetah():
    return Task(cheetah.train, cheetah.play, episodes_at_once=25)


TASKS = {"breakout": breakout, "acrobot": acrobot, "chain": chain, "cheetah": half_cheetah}
