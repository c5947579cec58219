"""What a network learns Q from: steps tied by discounts, and values in units of about 1."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.interface import Reach
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps
from ope_jax.models.features import faint_time_features, steps_left, time_features
from ope_jax.models.interface import Task
from ope_jax.models.returns import LONGEST_RUN, episodic_discounts, relative_weights, to_go


def require_continuable(batch: Batch, task: Task) -> None:
    task.require_discount()
    steps = batch.steps
    if steps.terminated is None or steps.final_observations is None:
        raise InputError("The continuing value needs `terminated` and `final_observations` in the log.")
    if batch.reach < Reach.ANY_STATE or steps.action_mask is not None:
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
    ends = steps.lasts[going]
    source = np.insert(np.arange(len(steps.rewards)), ends + 1, ends)
    real = np.append(True, source[1:] != source[:-1])
    longer = steps.at(source, steps.lengths + going)
    for leaf, final in zip(
        *map(jax.tree.leaves, (longer.observations, steps.final_observations)), strict=True
    ):
        if not np.isfinite(final[going]).all():
            raise InputError("final_observations must be finite where the episode did not terminate.")
        leaf[~real] = final[going]
    return longer, real


@dataclass(frozen=True)
class Timeline:
    """Steps, each tied to the next by a discount, so that all kinds of ending look alike to a learner."""

    steps: Steps
    discounts: np.ndarray  # [T]
    real: np.ndarray  # [T] false on a final observation, which has a value but no reward
    gamma: float
    continuing: bool
    horizon: int | None  # the time limit, if there is one

    @classmethod
    def of(cls, steps: Steps, gamma: float, continuing: bool, horizon: int | None) -> "Timeline":
        if not continuing:
            return cls(steps, episodic_discounts(steps, gamma), steps.step >= 0, gamma, False, horizon)
        steps, real = with_final_steps(steps)
        discounts = np.full(len(real), float(gamma))
        discounts[steps.lasts] = 0
        return cls(steps, discounts, real, gamma, True, horizon)

    @property
    def timed(self) -> bool:
        """Whether most episodes run to the time limit."""
        return bool((self.steps.lengths == self.horizon).mean() > 0.5)

    def time_features(self) -> np.ndarray:
        if self.timed or self.continuing:
            return time_features(self.horizon or 1, self.gamma)
        return faint_time_features(self.horizon, self.gamma)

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
        endless = np.array(
            [1 / max(1 - self.gamma, 1 / LONGEST_RUN / self.steps.lengths.max() * (not self.continuing))]
        )
        left = steps_left(self.horizon, self.gamma) if self.horizon else endless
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
        horizon = line.horizon if line.horizon and line.timed else 1
        shapes = [np.ones(horizon), steps_left(horizon, line.gamma), np.arange(horizon)]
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
