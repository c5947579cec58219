"""Stage 1: whatever `evaluate` is given, as batches of whole episodes with their candidates."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import jax
import numpy as np

from ope_jax.candidates.batch import Batch, Header, Scoring
from ope_jax.candidates.interface import Candidates, Reach
from ope_jax.candidates.mixed import Mixed, flat
from ope_jax.candidates.step_distributions import CandidatesLike, as_candidates
from ope_jax.core.checks import require_indices
from ope_jax.core.episode_keys import Keyer, cluster_ids
from ope_jax.core.episodes import UNPACK_HINT, Episodes, check_shapes
from ope_jax.core.errors import InputError
from ope_jax.core.resets import TracedEpisodes
from ope_jax.core.rollouts import Cut
from ope_jax.core.steps import Steps, pack
from ope_jax.logs.log import TABLE_MARKS, Log

if TYPE_CHECKING:
    from ope_jax.logs.formats.sources import Source

EPISODES_A_HOST = 10**12  # keeps the numbers of episodes on different hosts apart

LogLike: TypeAlias = Episodes | Log | Iterable[Episodes | Log | tuple[Episodes | Log, CandidatesLike]]


@dataclass(frozen=True)
class Batches:
    """The log, to be gone through as often as needed."""

    first: Batch  # all of it, if it is in memory
    stream: Iterable[Any] | None
    candidates: CandidatesLike | None
    first_place: int
    keyed: bool = False

    def with_keys(self) -> "Batches":
        """With the keys that make folds and fits independent of the episodes' order."""
        first = (
            self.first if self.stream is not None else replace(self.first, steps=Keyer()(self.first.steps))
        )
        return replace(self, first=first, keyed=True)

    def __iter__(self) -> Iterator[Batch]:
        if self.stream is None:
            yield self.first
            return
        place, keyer = self.first_place, Keyer()
        for item in self.stream:
            batch = _streamed_batch(item, self.candidates, place)
            place = int(batch.steps.places[-1]) + 1
            yield replace(batch, steps=keyer(batch.steps)) if self.keyed else batch


def read_if_needed(log: "LogLike | Source", options: Mapping[str, Any]) -> LogLike:
    """What is not episodes yet goes to the reader, with its `options`."""
    first = log[0] if isinstance(log, list | tuple) and log else log
    if isinstance(first, str | os.PathLike | Mapping) or any(hasattr(first, mark) for mark in TABLE_MARKS):
        from ope_jax.logs.stream import read_or_stream  # which loads DuckDB

        return read_or_stream(cast("Source", log), **options)
    for name in options:
        raise InputError(
            f"evaluate has no option {name!r} for a log that is already read. Give ope.read its own options."
        )
    return cast(LogLike, log)


def as_batches(log: LogLike, candidates: CandidatesLike | None, all_hosts: bool = False) -> Batches:
    if isinstance(log, Cut):
        raise InputError(UNPACK_HINT)
    place = jax.process_index() * EPISODES_A_HOST if all_hosts else 0
    if isinstance(log, (Episodes, Log)):
        return Batches(as_batch(log, candidates, place), None, candidates, place)
    if not isinstance(log, Iterable):
        raise InputError(
            f"Cannot evaluate a {type(log).__name__}: pass ope.Episodes, a data frame or a file."
        )
    if isinstance(log, Iterator):
        raise InputError(
            "The log is read more than once, so an iterator or generator will not do: pass a list, "
            "or an object whose __iter__ starts afresh."
        )
    for item in log:
        return Batches(_streamed_batch(item, candidates, place), log, candidates, place)
    raise InputError("The log is empty: it gave no batches.")


def _streamed_batch(item: Any, candidates: CandidatesLike | None, first_place: int) -> Batch:
    log, candidates = item if isinstance(item, tuple) else (item, candidates)
    if not isinstance(log, (Episodes, Log)):
        raise InputError(
            f"A batch is a {type(log).__name__}: give ope.Episodes, a Log, or an (episodes, candidates) pair; "
            "ope.stream turns data frames into these."
        )
    if isinstance(log, Log) and (log.metrics or log.segments):
        raise InputError(
            "Several metrics, and segments, need one log: give all its parts to ope.read at once."
        )
    return as_batch(log, candidates, first_place)


def as_batch(log: Episodes | Log, candidates: CandidatesLike | None, first_place: int = 0) -> Batch:
    """Checks shapes, but not yet values."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((log, candidates))):
        raise InputError("evaluate runs on the host. Under jit, vmap, grad or scan, use ope.estimate.")
    if isinstance(log, Log):
        candidates = None if candidates is vars(log).get("candidates") else candidates  # its own, padded
        names = log.names if candidates is None else ()
        steps, ids, own, header = (
            log.steps,
            log.ids,
            log.step_candidates,
            Header(names, log.notes, log.origin),
        )
    else:
        steps, ids, own, header = _checked_pack(log), None, None, Header(width=np.shape(log.rewards)[1])
    if candidates is not None:
        # Arrays that follow the log's steps come padded, as its episodes would.
        candidates = as_candidates(candidates)
        follows = candidates.reach < Reach.ANY_STATE
        kinds = candidates.describe((log.episodes if isinstance(log, Log) else log) if follows else steps)
        header = header._replace(notes=header.notes + _numbering(header, candidates))
        # Scores that come with a Q of their own stand for the whole job.
        if own and isinstance(log, Log) and log.staying and getattr(candidates, "q", None) is None:
            mixed = Mixed((flat(candidates, steps), own))
            own, kinds, header = mixed, mixed.describe(steps), header._replace(staying=log.names)
        else:
            own = candidates.for_steps(steps)
    elif own is None:
        raise InputError(
            "There are no candidates: pass some, or give the log a column for each, choice_NAME with the action that "
            "it takes or prob_NAME with its probability of the logged one."
        )
    else:
        kinds = own.describe(steps)
    if first_place:
        steps = replace(steps, numbers=first_place + np.arange(len(steps.lengths)))
    batch = Batch(steps, own, Scoring(kinds), None, ids, header)
    if not steps.lengths.all():  # rows that are not there, as `from_rollout` leaves
        batch = batch.take(np.flatnonzero(steps.lengths))
    if batch.steps.clusters is None:
        return batch
    return replace(batch, steps=replace(batch.steps, clusters=cluster_ids(batch.steps.clusters)))


def _numbering(header: Header, candidates: Candidates) -> tuple[str, ...]:
    """Candidates from outside the log know its actions only by number, and a wrong order fails silently."""
    labels = header.origin.action_labels
    if candidates.reach == Reach.LOGGED_ACTIONS or not labels:
        return ()
    shown = ", ".join(f"{number} = {label}" for number, label in enumerate(labels[:12])) + ", ..." * (
        len(labels) > 12
    )
    return (f"The candidates' actions are taken as {shown}. For another order, list them in `actions`.",)


def _checked_pack(episodes: Episodes) -> Steps:
    lists = {
        name: x for name, x in vars(episodes).items() if isinstance(x, list) and "observations" not in name
    }
    episodes = replace(episodes, **{name: np.asarray(x) for name, x in lists.items()})
    check_shapes(episodes)
    if isinstance(episodes, TracedEpisodes) and len(np.unique(np.asarray(episodes.clusters))) == len(
        episodes.lengths
    ):
        episodes = replace(episodes, clusters=None)
    lengths, horizon = np.asarray(episodes.lengths), np.shape(episodes.rewards)[1]
    require_indices(lengths, horizon + 1, "lengths", "episode {}".format)
    if not lengths.any():
        raise InputError("The log is empty: every episode has length 0.")
    return pack(episodes)
