"""The candidates that come with a log: those in its columns, and the baselines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from ope_jax.candidates.chosen_actions import ChosenActions
from ope_jax.candidates.distributions import Deterministic
from ope_jax.candidates.interface import Candidates
from ope_jax.candidates.mixed import Mixed
from ope_jax.candidates.probabilities import StepProbs
from ope_jax.candidates.scores import StepScores
from ope_jax.candidates.step_distributions import StepDistributions
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps, take_actions
from ope_jax.logs.schema.actions import ActionSpace

MAX_LISTED_ACTIONS = 256  # above this the uniform policy is not worth a [steps, actions] table


@dataclass(frozen=True)
class PolicyColumns:
    """One policy's probabilities, in whichever form the log has them."""

    prob: np.ndarray | None = None  # [T]
    logp: np.ndarray | None = None  # [T]
    probs: np.ndarray | None = None  # [T, A]
    choice: np.ndarray | None = None  # [T, ...] the action that it takes

    def write_logp(self, actions: np.ndarray | None, out: np.ndarray) -> np.ndarray:
        """The logged action's log-probability, in float64."""
        if self.logp is not None:
            out[:] = self.logp
            return out
        if self.choice is not None:
            out[:] = np.where((self.choice == actions).reshape(len(out), -1).all(1), 0, -np.inf)
            return out
        with np.errstate(divide="ignore"):
            return np.log(self.chosen(actions) if self.prob is None else self.prob, out=out, dtype=np.float64)

    def chosen(self, actions: np.ndarray | None) -> np.ndarray:
        assert self.probs is not None and actions is not None
        return take_actions(self.probs, actions)[:, 0]


def lists_choices(space: ActionSpace, actions: np.ndarray | None) -> bool:
    """Whether there are few enough discrete actions for a model to value each."""
    single = space.discrete and actions is not None and actions.ndim == 1
    return single and (space.count or max(space.logged, default=0) + 1) <= MAX_LISTED_ACTIONS


def combine(policies: Sequence[PolicyColumns], steps: Steps, space: ActionSpace) -> Candidates | None:
    """All that they do, if every candidate tells it; else the logged action's log-probabilities."""
    listed = lists_choices(space, steps.actions)
    whole = all(each.probs is not None or (listed and each.choice is not None) for each in policies)

    def form(policy: PolicyColumns) -> str:
        if policy.choice is not None and (whole or not space.discrete):  # a continuous one has no density
            return "choice"
        return "probs" if whole else "logp"

    def stacked(name: str, run: list[PolicyColumns]) -> Candidates:
        if name == "logp":
            logp = np.empty((len(run), len(steps.rewards)))
            for policy, row in zip(run, logp, strict=True):
                policy.write_logp(steps.actions, row)
            return StepScores(logp)
        given = np.stack([getattr(policy, name) for policy in run])
        if name == "probs":
            return StepProbs(given)
        return (
            ChosenActions(given, space.count) if space.discrete else StepDistributions(Deterministic(given))
        )

    parts = tuple(stacked(name, list(run)) for name, run in groupby(policies, form))
    return Mixed(parts) if len(parts) > 1 else next(iter(parts), None)


def logging_policy(steps: Steps) -> PolicyColumns:
    listed = steps.behavior_probs is not None and steps.behavior_probs.ndim == 2
    return PolicyColumns(logp=steps.behavior_logp, probs=steps.behavior_probs if listed else None)


def uniform_policy(
    steps: Steps, space: ActionSpace, bounds: Sequence[float] | None, listed: bool
) -> PolicyColumns:
    """`listed`: whether another candidate's whole distribution is known, and so this one's is needed."""
    rows = len(steps.rewards)
    parts = 1 if steps.actions is None else math.prod(steps.actions.shape[1:])
    if not space.discrete:
        if bounds is None or steps.actions is None:
            raise InputError(
                "The uniform policy over continuous actions needs an action column and action_range."
            )
        inside = ((steps.actions >= bounds[0]) & (steps.actions <= bounds[1])).reshape(rows, -1).all(1)
        return PolicyColumns(logp=np.where(inside, -parts * math.log(bounds[1] - bounds[0]), -np.inf))
    if space.sizes:
        return PolicyColumns(logp=np.broadcast_to(-np.log(space.sizes).sum(), rows))
    if steps.action_mask is not None:
        return PolicyColumns(probs=steps.action_mask / steps.action_mask.sum(1, keepdims=True))
    count = space.count or (steps.behavior_probs.shape[-1] if steps.behavior_probs is not None else None)
    if not count and not space.logged:
        raise InputError("The uniform policy needs the number of actions: give it as actions.")
    logp = np.broadcast_to(-parts * math.log(count or len(space.logged)), rows)
    width = count or space.logged[-1] + 1
    useful = steps.behavior_probs is not None or steps.observations is not None
    if parts > 1 or steps.actions is None or not (listed or (useful and width <= MAX_LISTED_ACTIONS)):
        return PolicyColumns(logp=logp)
    allowed = np.ones(width) if count else np.bincount(space.logged)
    return PolicyColumns(logp=logp, probs=np.broadcast_to(allowed / allowed.sum(), (rows, width)))
