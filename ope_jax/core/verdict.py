"""How far an estimate can be trusted."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal


class Verdict(IntEnum):
    """Ordered from best to worst, so the worse of two is their maximum."""

    RELIABLE = 0
    CAUTION = 1
    UNRELIABLE = 2
    NO_OVERLAP = 3
    UNSUPPORTED = 4

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Finding:
    """Something learnt about a candidate outside the estimators, which limits its verdict."""

    reason: str  # whole sentences: the cause, then what to do
    verdict: Verdict = Verdict.RELIABLE  # the best verdict still possible
    # Which estimates it limits: those that use the weights, Q, or marginal ratios; or `dm` alone.
    about: Literal["weights", "model", "marginal", "dm", "all"] = "all"
    candidate: int | None = None  # None: every candidate
