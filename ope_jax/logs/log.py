"""A log as read from a file or a table."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ope_jax.candidates.interface import Candidates
from ope_jax.core.episodes import Episodes
from ope_jax.core.errors import InputError
from ope_jax.core.origin import Origin
from ope_jax.core.steps import Steps

MAX_PADDED_STEPS = 10**9
TABLE_MARKS = "collect_schema", "columns", "__arrow_c_stream__"  # by which a data frame is known


@dataclass(frozen=True, repr=False)
class Log:
    """Episodes, and any candidates found beside them, from `read`. Nothing is padded until `episodes` is asked for.

    Args:
        steps: the episodes' steps, end to end.
        step_candidates: the candidates, for those steps; `candidates` gives them for `episodes`.
        names: of the candidates.
        notes: what the reader assumed or noticed; a report repeats them.
        ids: [N] the episodes' ids in the source.
        origin: what the columns and labels were called there.
        metrics: [T] each by its column's name, if there are several; the first is in `steps`.
        segments: the episodes of each, by its label.
        staying: its candidates stay beside others that `evaluate` is given.

    >>> ope.read({"episode": [7, 7, 8], "reward": [1, 2, 5], "behavior_prob": [0.5] * 3}).episodes.lengths
    array([2, 1])
    """

    steps: Steps
    step_candidates: Candidates | None = None
    names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    ids: np.ndarray | None = None
    origin: Origin = Origin()
    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    segments: dict[str, np.ndarray] = field(default_factory=dict)
    staying: bool = False

    @property
    def action_labels(self) -> tuple[str, ...]:
        """What action 0, 1, ... were called in the source, if not numbers."""
        return self.origin.action_labels

    @cached_property
    def episodes(self) -> Episodes:
        self._require_room()
        return self.steps.to_episodes()

    @cached_property
    def candidates(self) -> Candidates | None:
        self._require_room()
        return self.step_candidates and self.step_candidates.for_episodes(self.steps)

    def _require_room(self) -> None:
        count, longest = len(self.steps.lengths), int(self.steps.lengths.max())
        if count * longest > MAX_PADDED_STEPS:
            raise InputError(
                f"Padding {count:,} episodes to the longest ({longest:,} steps) would take "
                f"{count * longest:,} cells a field; the limit is {MAX_PADDED_STEPS:,}. "
                "Pass the log itself to ope.evaluate, which does not pad it."
            )

    def __repr__(self) -> str:
        size = f"{len(self.steps.lengths):,} episodes, {len(self.steps.rewards):,} steps"
        return f"Log({size}, candidates={list(self.names)})"
