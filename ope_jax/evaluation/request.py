"""The options of `evaluate`, checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.core.checks import check_confidence
from ope_jax.core.errors import InputError
from ope_jax.estimators.estimator import Estimator
from ope_jax.evaluation.hosts import merge_hosts
from ope_jax.models.interface import Task

T = TypeVar("T")

MAX_CANDIDATES = 10_000  # selection holds a candidates x candidates matrix
MAX_DRAWS = 100_000


class Bounds(NamedTuple):
    """The user's bounds, if any, on one reward and on a return."""

    rewards: tuple[float, float] | None
    returns: tuple[float, float] | None


@dataclass(frozen=True)
class Request:
    task: Task
    estimators: tuple[Estimator, ...] | None
    assumed: tuple[str, ...]
    confidence: float
    bounds: Bounds
    bootstrap: int
    compile: bool | None
    all_hosts: bool

    def __post_init__(self) -> None:
        check_confidence(self.confidence)
        draws = self.bootstrap
        if not isinstance(draws, (int, np.integer)) or not (draws == 0 or 20 <= draws <= MAX_DRAWS):
            raise InputError(
                f"bootstrap is {draws!r}: it is 0, or a number of resamples from 20 to {MAX_DRAWS:,}."
            )

    def merge_hosts(self, summary: T, merge: Callable[[T, T], T]) -> T:
        return merge_hosts(summary, merge) if self.all_hosts else summary


def candidate_names(names: Sequence[str] | None, batch: Batch) -> list[str]:
    if batch.count > MAX_CANDIDATES:
        raise InputError(
            f"There are {batch.count:,} candidates; a report holds {MAX_CANDIDATES:,}. "
            "Shortlist with ope.estimate, which has no limit, or evaluate them in parts."
        )
    if names is None:
        return batch.names
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(names) != batch.count:
        raise InputError(f"names has {len(names)} entries, but the number of candidates is {batch.count}.")
    if not all(name.strip() for name in names):
        raise InputError("A candidate's name is empty.")
    if len(set(names)) < len(names):
        raise InputError(
            f"The name {next(n for n in names if names.count(n) > 1)!r} is given to two candidates."
        )
    return names
