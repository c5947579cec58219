"""What a log's parts were called in its source, so that a report can use the same words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Origin:
    """Where a log came from, and what its parts were called there."""

    log: str | None = None
    reward: str | None = None
    features: tuple[str, ...] = ()  # the observation's columns
    encoded: tuple[str, ...] = ()  # each number of an observation; "country = Peru" for a one-hot code
    state_labels: tuple[str, ...] = ()  # what state 0, 1, ... were called, if not numbers
    action_labels: tuple[str, ...] = ()  # and the actions
    by: str | None = None  # the columns that give segments
    segment: str | None = None  # the one that is meant, if not the whole log
    moving: bool = False  # it is the last stretch of a log, and so loses rows as that grows

    def describe(self, feature: int, sign: str, value: float) -> str:
        """A comparison of one number of the observation, in the log's own words."""
        name = self.encoded[feature] if self.encoded else f"feature {feature} of the observation"
        if name not in self.features and " = " in name:
            return name if value else name.replace(" = ", " is not ", 1)
        return f"{name} {sign} {self.state_labels[int(value)] if self.state_labels else format(value, '.6g')}"

    def name_actions(self, actions: Sequence[int] | np.ndarray) -> str:
        shown = ", ".join(self.action_labels[a] if self.action_labels else str(a) for a in actions[:6])
        return f"action{'s' * (len(actions) > 1)} {shown}{', ...' * (len(actions) > 6)}"
