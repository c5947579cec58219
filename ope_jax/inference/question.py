"""What is asked of a log beyond values: which way is better, than what, by how much, and how often it is asked."""

import math
from typing import NamedTuple

from ope_jax.inference.intervals import normal_quantile

TIGHTEST_AT = (
    2000  # episodes. It must not follow the log's size; the cost of being far off grows very slowly.
)
MOST_QUANTILE = 7.5  # whose confidence is still below 1 in float64


class Question(NamedTuple):
    minimize: bool = False
    against: int | None = None  # the candidate that gains are over, if not the logging policy
    anytime: bool = False
    required: int | None = None  # the candidate at the gate
    margin: float = 0.0
    share: float = 1.0  # of the risk, where there are several metrics or segments

    @property
    def sign(self) -> int:
        return -1 if self.minimize else 1

    def quantile(self, z: float, units: int) -> float:
        """In place of the normal quantile `z`: with `anytime`, one that holds at all sizes of the log at once.

        It is Robbins's normal mixture, as an asymptotic confidence sequence (Waudby-Smith et al. 2024).
        """
        if not self.anytime:
            return z
        surprise = -2 * math.log(math.erfc(z / math.sqrt(2)))
        seen = units / TIGHTEST_AT * (surprise + math.log1p(surprise))
        return min(math.sqrt((1 + 1 / seen) * (surprise + math.log1p(seen))), MOST_QUANTILE)

    def level(self, confidence: float, units: int) -> float:
        """The confidence at one look that has that quantile."""
        z = self.quantile(normal_quantile(confidence), units)
        return math.erf(z / math.sqrt(2)) if self.anytime else confidence
