"""Six pendulums in a row, each with a motor and springs to its neighbours, to be held upright in noise.

An angle of 0 hangs down. A motor is too weak to lift its pendulum without a swing.
"""

import jax
import jax.numpy as jnp

from benchmarks.control.simulator import Simulator

PENDULUMS, DT = 6, 0.05
# All as angular accelerations.
GRAVITY, MOTOR, SPRING, DAMPING = 6.0, 5.0, 1.5, 0.3
VELOCITY_NOISE = 0.1  # a step's standard deviation: 40% of what a motor can do in that time
SPEED_COST, CONTROL_COST = 0.01, 0.1


def observe(angles, velocities):
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles), velocities])


def spring_torques(angles):
    tensions = jnp.sin(jnp.diff(angles))
    return jnp.diff(jnp.pad(tensions, 1))


def reset(key):
    state = tuple(jax.random.uniform(key, (2, PENDULUMS), minval=-1.0, maxval=1.0))
    return observe(*state), state


def step(key, state, action):
    angles, velocities = state
    torques = jnp.clip(action, -1.0, 1.0)
    height = (1 - jnp.cos(angles)) / 2
    reward = jnp.mean(height - SPEED_COST * velocities**2 - CONTROL_COST * torques**2)
    accelerations = (
        MOTOR * torques - GRAVITY * jnp.sin(angles) + SPRING * spring_torques(angles) - DAMPING * velocities
    )
    velocities = velocities + DT * accelerations + VELOCITY_NOISE * jax.random.normal(key, (PENDULUMS,))
    state = angles + DT * velocities, velocities
    return observe(*state), state, reward, jnp.bool(False)


CHAIN = Simulator(reset, step, time_limit=200, action_size=PENDULUMS, continuous=True)
