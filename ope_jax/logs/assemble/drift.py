"""Whether a log's mean return changes along it, as it does when the logger was upgraded."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

BINS = 32
ALARM = 4.5  # standard errors, at the best of the splits between bins
LEAST = 30  # episodes on each side


@dataclass
class Drift:
    sums: np.ndarray = field(default_factory=lambda: np.zeros((3, BINS)))  # of 1, the return and its square
    centre: float | None = None  # taken off the returns, to keep their squares' digits

    def add(self, position: np.ndarray, returns: np.ndarray) -> None:
        """`position` runs from 0 to 1 along the log."""
        self.centre = float(returns[0]) if self.centre is None else self.centre
        bins, returns = (position * BINS).astype(np.intp).clip(0, BINS - 1), returns - self.centre
        self.sums += [np.bincount(bins, weights, BINS) for weights in (None, returns, returns**2)]

    @np.errstate(all="ignore")
    def notes(self, what: str, spell: Callable[[float], str]) -> list[str]:
        before = self.sums.cumsum(1)
        count, total, squares = np.stack([before, before[:, -1:] - before], 1)
        means = total / count
        # The larger of each side's own variance and the pooled one: a few zeros do not make a side certain.
        spread = squares - total * means
        error = np.sqrt((np.maximum(spread / count, spread.sum(0) / count.sum(0)) / count).sum(0))
        sizes = np.nan_to_num(np.abs(means[1] - means[0]) / error) * (count.min(0) >= LEAST)
        if sizes[at := int(sizes.argmax())] <= ALARM:
            return []
        first, later = means[:, at] + self.centre
        return [
            f"The log drifts: its mean {what} is {first:.4g} before {spell((at + 1) / BINS)}, and {later:.4g} after. "
            "If the logger changed, beating the whole log is not beating the live policy: make that a candidate, and "
            "name it in against."
        ]
