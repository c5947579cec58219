"""How far an estimate can be trusted, and what it may rest on."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from ope_jax.core.errors import InputError, suggest

COMPLETE_STATE, NO_CONFOUNDING, MODEL = "complete_state", "no_confounding", "model"
ASSUMPTIONS = {
    COMPLETE_STATE: "the observation is the whole state",
    NO_CONFOUNDING: "the logger saw nothing but the observations",
}


class Verdict(IntEnum):
    """Ordered from best to worst, so the worse of two is their maximum.

    >>> str(max(ope.Verdict(0), ope.Verdict.CAUTION))
    'caution'
    """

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
    # Which estimates it limits: those that use the weights, Q, or marginal ratios; `dm` alone; the estimate
    # `model` alone, as "guess"; or all, and with "returns" the logging policy's own value too.
    about: Literal["weights", "model", "marginal", "dm", "guess", "all", "returns"] = "all"
    candidate: int | None = None  # None: every candidate
    rests_on: str | None = None  # what those estimates then rest on; once that is assumed, it limits nothing


def unassumed(assumption: str, how: str, about: Literal["weights", "marginal", "all"]) -> Finding:
    """That some estimates rest on an assumption, which no log can check."""
    reason = (
        f"{how}, which is right only if {ASSUMPTIONS[assumption]}. If you know that to be so, "
        f'pass assume=["{assumption}"] (--assume {assumption}).'
    )
    return Finding(reason, Verdict.CAUTION, about, rests_on=assumption)


def check_assumptions(assume: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(assume, Iterable):
        raise InputError(f"assume is {assume!r}: give a list of names, from {', '.join(ASSUMPTIONS)}.")
    names = [assume] if isinstance(assume, str) else [str(name) for name in assume]
    for name in names:
        if name not in ASSUMPTIONS:
            raise InputError(f"{name!r} cannot be assumed: {suggest(name, ASSUMPTIONS)}")
    return tuple(name for name in ASSUMPTIONS if name in names)
