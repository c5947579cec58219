"""What must be known of the whole log before its estimates can be finished, gathered batch by batch."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np

from ope_jax.candidates.scores import ActionProbs
from ope_jax.core import endings as censoring
from ope_jax.core.arrays import hash_ids
from ope_jax.core.checks import step_place
from ope_jax.evaluation.batches import Batch, join_batches
from ope_jax.inference.action_counts import ActionCounts, count_actions
from ope_jax.models.logged import with_logged_propensities
from ope_jax.models.networks.targets import last_steps

SAMPLE_STEPS = 2**21  # models for a streamed log are fitted on a random sample of at most this size
SAMPLE_BYTES = 2**28


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Census:
    episodes: int = 0
    steps: int = 0
    unfinished: int = 0
    early_rewards: int = 0  # before an episode's last step
    truncated: int = 0
    shortest: int = 2**62
    ends: np.ndarray = field(default_factory=lambda: np.zeros((3, 1)))  # see `censoring.count_ends`
    clusters: np.ndarray | None = None  # their sorted ids
    impossible: int = 0  # logged steps to which the logging policy gives probability 0
    first_impossible: str = ""
    rewards: tuple[float, float] = (np.inf, -np.inf)  # the least and the greatest
    actions: ActionCounts | None = None

    @property
    def censored(self) -> bool:
        """Whether any episode was stopped short of the longest."""
        return bool(self.ends[1, :-1].any())

    @property
    def longest(self) -> int:
        return self.ends.shape[1] - 1

    @property
    def units(self) -> int:
        """Independent episodes or clusters."""
        return self.episodes if self.clusters is None else len(self.clusters)

    def merge(self, other: "Census") -> "Census":
        width = max(self.longest, other.longest)
        counts = {
            f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self) if f.default == 0
        }
        known = [each.clusters for each in (self, other) if each.clusters is not None]
        return replace(
            self,
            **counts,
            shortest=min(self.shortest, other.shortest),
            ends=np.add(*(np.pad(each.ends, ((0, 0), (0, width - each.longest))) for each in (self, other))),
            clusters=np.unique(np.concatenate(known)) if known else None,
            first_impossible=self.first_impossible or other.first_impossible,
            rewards=(min(self.rewards[0], other.rewards[0]), max(self.rewards[1], other.rewards[1])),
            actions=self.actions.merge(other.actions)
            if self.actions and other.actions
            else self.actions or other.actions,
        )


def count_batch(batch: Batch) -> Census:
    steps = batch.steps
    count = len(steps.lengths)
    stopped, unfinished = (
        np.zeros(count, bool) if x is None else x for x in (steps.stopped, steps.unfinished)
    )
    weights = np.ones(count) if steps.weights is None else steps.weights
    impossible: Any = [] if steps.behavior_logp is None else np.flatnonzero(steps.behavior_logp == -np.inf)
    return Census(
        episodes=count,
        steps=len(steps.rewards),
        unfinished=int(unfinished.sum()),
        early_rewards=int(
            np.count_nonzero(steps.rewards != 0) - np.count_nonzero(steps.rewards[last_steps(steps)])
        ),
        rewards=(float(steps.rewards.min()), float(steps.rewards.max())),
        actions=count_actions(with_logged_propensities(steps)),
        truncated=0 if steps.truncated is None else int(np.count_nonzero(steps.truncated)),
        shortest=int(steps.lengths.min()),
        ends=censoring.count_ends(steps.lengths, stopped, unfinished, weights, int(steps.lengths.max())),
        clusters=None if steps.clusters is None else np.unique(steps.clusters),
        impossible=len(impossible),
        first_impossible=step_place(steps, batch.ids)(impossible[0]) if len(impossible) else "",
    )


def in_sample(places: np.ndarray, share: float, seed: int) -> np.ndarray:
    """The rows of a random `share` of the episodes. A smaller share picks a subset, in any batching."""
    return np.flatnonzero(hash_ids(places, seed + 1) < share * 2**32)


class Sampler:
    """Keeps a bounded random sample of whole episodes from batches that go by."""

    def __init__(self, seed: int) -> None:
        self._seed, self._share = seed, 1.0
        self._parts: list[Batch] = []

    def add(self, batch: Batch) -> None:
        self._parts.append(self._thin(batch))
        while self._too_large():
            self._share /= 2
            self._parts = [self._thin(part) for part in self._parts]

    def sample(self) -> Batch:
        return join_batches(self._parts)

    def _thin(self, batch: Batch) -> Batch:
        return batch.take(in_sample(batch.steps.ids, self._share, self._seed))

    def _too_large(self) -> bool:
        held = [
            (part.steps.observations, part.candidates if isinstance(part.candidates, ActionProbs) else None)
            for part in self._parts
        ]
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(held))
        return size > SAMPLE_BYTES or sum(len(part.steps.rewards) for part in self._parts) > SAMPLE_STEPS
