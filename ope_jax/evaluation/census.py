"""What must be known of the whole log before its estimates can be finished. It is counted batch by batch."""

from typing import NamedTuple

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.core.endings import Endings
from ope_jax.inference.action_counts import ActionCounts, count_actions


class Census(NamedTuple):
    endings: Endings
    unfinished: int
    early_rewards: int  # before an episode's last step
    rewards: tuple[float, float]  # the least and the greatest
    actions: ActionCounts | None
    clusters: np.ndarray | None  # their sorted ids
    impossible: int  # logged steps to which the logging policy gives probability 0
    first_impossible: str
    notes: tuple[str, ...]  # from the reader

    @classmethod
    def of(cls, batch: Batch) -> "Census":
        steps, paid = batch.steps, batch.steps.rewards != 0
        impossible = np.flatnonzero(steps.behavior_logp == -np.inf)
        return cls(
            steps.endings,
            0 if steps.unfinished is None else int(steps.unfinished.sum()),
            int(np.count_nonzero(paid) - np.count_nonzero(paid[steps.lasts])),
            (float(steps.rewards.min()), float(steps.rewards.max())),
            count_actions(steps),
            None if steps.clusters is None else np.unique(steps.clusters),
            len(impossible),
            batch.place(impossible[0]) if len(impossible) else "",
            batch.header.notes,
        )

    def merge(self, other: "Census") -> "Census":
        return Census(
            self.endings.merge(other.endings),
            self.unfinished + other.unfinished,
            self.early_rewards + other.early_rewards,
            (min(self.rewards[0], other.rewards[0]), max(self.rewards[1], other.rewards[1])),
            self.actions.merge(other.actions)
            if self.actions and other.actions
            else self.actions or other.actions,
            None
            if self.clusters is None or other.clusters is None
            else np.union1d(self.clusters, other.clusters),
            self.impossible + other.impossible,
            self.first_impossible or other.first_impossible,
            tuple(dict.fromkeys(self.notes + other.notes)),
        )

    @property
    def episodes(self) -> int:
        return int(self.endings.episodes.sum())

    @property
    def steps(self) -> int:
        return int(self.endings.episodes @ np.arange(self.longest + 1))

    @property
    def longest(self) -> int:
        return len(self.endings.episodes) - 1

    @property
    def units(self) -> int:
        """Independent episodes or clusters."""
        return self.episodes if self.clusters is None else len(self.clusters)
