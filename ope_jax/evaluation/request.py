"""The options of `evaluate`, checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.core.checks import check_confidence
from ope_jax.core.errors import InputError, suggest
from ope_jax.estimators.estimator import Estimator
from ope_jax.evaluation.hosts import merge_hosts
from ope_jax.inference.question import Question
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
    question: Question
    one_step: bool  # no discount was given, so no episode may be longer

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
    names = batch.names if names is None else names
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(names) == batch.count - len(batch.header.staying):
        names = [*names, *batch.header.staying]
    if len(names) != batch.count:
        raise InputError(f"names has {len(names)} entries, but the number of candidates is {batch.count}.")
    if not all(name.strip() for name in names):
        raise InputError("A candidate's name is empty.")
    if len(set(names)) < len(names):
        raise InputError(
            f"The name {next(n for n in names if names.count(n) > 1)!r} is given to two candidates."
        )
    return names


def ask(
    names: list[str],
    metrics: Sequence[str],
    minimize: bool | str | Sequence[str],
    against: str | None,
    anytime: bool,
    require: str | None,
    margin: float | Mapping[str, float],
) -> list[Question]:
    """The question for each metric."""

    def candidate(option: str, name: str | None) -> int | None:
        if name is not None and name not in names:
            raise InputError(
                f"{option} is {name!r}, but no candidate is named so: {suggest(str(name), names[:200])}"
            )
        return None if name is None else names.index(name)

    if require is not None and require == against:
        raise InputError(f"require and against both name {require!r}, which cannot be better than itself.")
    lower = metrics[: len(metrics) * bool(minimize)] if isinstance(minimize, bool | np.bool_) else minimize
    lower = [lower] if isinstance(lower, str) else lower
    margins = margin if isinstance(margin, Mapping) else dict.fromkeys(metrics, margin)
    for option, given in {"minimize": lower, "margin": margins}.items():
        if not isinstance(given, Sequence | Mapping):
            raise InputError(f"{option} is {given!r}: expected True, False, or names of metrics.")
        for name in set(given) - set(metrics):
            raise InputError(
                f"{option} names {name!r}, which is no metric here: {suggest(str(name), metrics)}"
            )
    if not all(isinstance(x, int | float | np.number) and np.isfinite(x) for x in margins.values()):
        raise InputError(f"margin is {margin!r}: expected a number, or one for each metric by its name.")
    if require is None and any(margins.values()):
        raise InputError("margin is for a gate: name its candidate in require.")
    rival, required = candidate("against", against), candidate("require", require)
    return [
        Question(name in lower, rival, bool(anytime), required, float(margins.get(name, 0)))
        for name in metrics
    ]
