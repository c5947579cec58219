"""How episodes end, and the units in which a network learns their returns."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ope_jax.candidates.scores import ActionProbs
from ope_jax.core.arrays import divide
from ope_jax.core.episodes import PER_STEP
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps
from ope_jax.models.features import steps_left


def last_steps(steps: Steps) -> np.ndarray:
    return steps.starts + steps.lengths - 1


def episodic_discounts(steps: Steps, gamma: float) -> np.ndarray:
    """[T] the weight of the next step's value: 0 at an episode's end.

    Where the logger left some episodes unfinished, those that it followed past that step stand in for them.
    """
    followed = np.ones(len(steps.rewards))
    followed[last_steps(steps)] = 0
    if steps.stopped is not None:
        kept = np.bincount(steps.step, followed * steps.step_weights)
        lost = np.bincount(steps.lengths - 1, steps.stopped * steps.step_weights[steps.starts])
        followed *= divide(kept + lost, kept)[steps.step]
    return gamma * followed


def relative_weights(steps: Steps) -> np.ndarray:
    """[T] what each step counts for in a loss, with mean 1."""
    return steps.step_weights / steps.step_weights.mean()


def require_continuable(steps: Steps, candidates: Any, gamma: float) -> None:
    if gamma == 1:
        raise InputError("gamma is 1: the continuing value needs a discount below 1.")
    if steps.terminated is None or steps.final_observations is None:
        raise InputError("The continuing value needs `terminated` and `final_observations` in the log.")
    if isinstance(candidates, ActionProbs) or steps.action_mask is not None:
        raise InputError(
            "The continuing value needs each candidate's choice after the last logged step, which "
            "ActionProbs and an action_mask do not reach. Use Policies that mask their own logits."
        )
    seen, final = (
        jax.tree.map(lambda x: x.shape[1:], x) for x in (steps.observations, steps.final_observations)
    )
    if seen != final:
        raise InputError(f"final_observations has shapes {final}, but observations has {seen}.")


def with_final_steps(steps: Steps) -> tuple[Steps, np.ndarray]:
    """With the final observation as one more step where there is more to come; and which steps are real."""
    going = np.asarray(steps.terminated) == 0
    ends = last_steps(steps)[going]
    source = np.insert(np.arange(len(steps.rewards)), ends + 1, ends)
    real = np.append(True, source[1:] != source[:-1])
    fields = {name: jax.tree.map(lambda x: x[source], getattr(steps, name)) for name in PER_STEP}
    for leaf, final in zip(
        *map(jax.tree.leaves, (fields["observations"], steps.final_observations)), strict=True
    ):
        if not np.isfinite(final[going]).all():
            raise InputError("final_observations must be finite where the episode did not terminate.")
        leaf[~real] = final[going]
    return replace(steps, lengths=steps.lengths + going, **fields), real


def to_go(values: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """[T, ...] x_t = values_t + discounts_t x_t+1, in as many passes as the longest episode has doublings."""
    total, discounts, reach = values.astype(np.float64), discounts.astype(np.float64), 1
    while reach < len(total) and discounts.any():
        total[:-reach] += discounts[:-reach] * total[reach:]
        discounts[:-reach] *= discounts[reach:]
        reach *= 2
    return total


@dataclass(frozen=True)
class Timeline:
    """Steps, each tied to the next by a discount, so that all kinds of ending look alike to a learner."""

    steps: Steps
    discounts: np.ndarray  # [T]
    real: np.ndarray  # [T] false on a final observation, which has a value but no reward
    gamma: float
    continuing: bool
    horizon: int  # 1 if continuing, where the step means nothing

    @classmethod
    def of(cls, steps: Steps, gamma: float, continuing: bool, horizon: int) -> "Timeline":
        if not continuing:
            return cls(steps, episodic_discounts(steps, gamma), steps.step >= 0, gamma, False, horizon)
        steps, real = with_final_steps(steps)
        discounts = np.full(len(real), float(gamma))
        discounts[last_steps(steps)] = 0
        return cls(steps, discounts, real, gamma, True, horizon)

    @property
    def weights(self) -> np.ndarray:
        return relative_weights(self.steps) * self.real

    @property
    def span(self) -> float:
        """The discounted number of steps in an episode of the logging policy."""
        if self.continuing:
            return 1 / (1 - self.discounts[self.real].mean())
        return to_go(np.ones(len(self.real)), self.discounts)[self.steps.starts].mean()

    def value_range(self) -> np.ndarray:
        """[T, 2] the least and greatest return that the logged rewards could add up to from each step."""
        left = np.array([1 / (1 - self.gamma)]) if self.continuing else steps_left(self.horizon, self.gamma)
        extremes = np.array([min(self.steps.rewards.min(), 0), max(self.steps.rewards.max(), 0)], np.float64)
        return left.take(self.steps.step, mode="clip")[:, None] * extremes


@dataclass(frozen=True)
class ValueNormaliser:
    """Q = baseline[step] + scale * the network's output, which then has about mean 0 and variance 1."""

    baseline: np.ndarray  # [H]; later steps count as the last
    scale: float

    @classmethod
    def fit(cls, line: Timeline) -> "ValueNormaliser":
        """The baseline is the logging policy's value as a smooth function of the step alone, by LSTD."""
        shapes = [np.ones(line.horizon), steps_left(line.horizon, line.gamma), np.arange(line.horizon)]
        basis = np.linalg.qr(np.stack(shapes[: 2 if line.gamma == 1 else 3], 1))[0]
        now = basis.take(line.steps.step, 0, mode="clip")
        change, weighted = now - line.discounts[:, None] * np.roll(now, -1, 0), now.T * line.weights
        normaliser = cls(basis @ np.linalg.lstsq(weighted @ change, weighted @ line.steps.rewards)[0], 1.0)
        spread = to_go(normaliser.rewards(line), line.discounts).std()
        return replace(
            normaliser, scale=float(max(spread, 1e-9 * np.abs(normaliser.baseline).max()) or 1e-30)
        )

    def at(self, step: np.ndarray) -> np.ndarray:
        return self.baseline.take(step, mode="clip")

    def rewards(self, line: Timeline) -> np.ndarray:
        """[T] the rewards whose Q is the network's output."""
        step = line.steps.step
        return (
            line.real * (line.steps.rewards + line.discounts * self.at(step + 1) - self.at(step)) / self.scale
        )
