"""Whatever `evaluate` is given, as batches of whole episodes with their candidates."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from ope_jax.candidates.score import check_candidate_shapes
from ope_jax.candidates.scores import ActionProbs, Scores, map_logged
from ope_jax.core.arrays import hash_ids
from ope_jax.core.checks import require, require_indices
from ope_jax.core.episode_keys import Keyer
from ope_jax.core.episodes import UNPACK_HINT, Episodes, check_shapes
from ope_jax.core.errors import InputError
from ope_jax.core.origin import Origin
from ope_jax.core.rollouts import Cut
from ope_jax.core.steps import Steps, join, pack
from ope_jax.logs.log import Log

EPISODES_A_HOST = 10**12  # keeps the numbers of episodes on different hosts apart


@dataclass(frozen=True)
class Batch:
    steps: Steps
    candidates: Any  # arrays follow the flat steps, except that `Scores` may still be padded
    ids: np.ndarray | None = None  # [N] what the source calls the episodes
    names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    origin: Origin = field(default_factory=Origin)
    width: int | None = None  # the horizon to which it came padded

    def take(self, rows: np.ndarray) -> "Batch":
        steps, index = self.steps.take(rows), self.steps.where(rows)

        def per_step(x: np.ndarray) -> np.ndarray:
            return x[:, rows[steps.episode], steps.step] if self._is_padded(x) else x[:, index]

        candidates = map_logged(self.candidates, per_step, lambda x: x[:, rows])
        return replace(
            self, steps=steps, candidates=candidates, ids=None if self.ids is None else self.ids[rows]
        )

    def random_part(self, most_steps: int) -> "Batch":
        """Whole episodes, of about `most_steps` steps in all."""
        ranks, share = hash_ids(self.steps.ids, 0), 2 * most_steps / len(self.steps.rewards)
        rows = np.flatnonzero(ranks <= max(min(share, 1) * 2**32, ranks.min()))
        rows = rows[np.argsort(ranks[rows])]
        return self.take(rows[: np.searchsorted(np.cumsum(self.steps.lengths[rows]), most_steps) + 1])

    def flat(self, per_step: np.ndarray) -> np.ndarray:
        """One of the candidates' arrays as [K, T, ...]."""
        return self.steps.unpad(per_step, 1) if self._is_padded(per_step) else per_step

    def _is_padded(self, per_step: np.ndarray) -> bool:
        return isinstance(self.candidates, Scores) and per_step.ndim == 3

    def split(self, most_steps: int) -> Iterator["Batch"]:
        """Consecutive parts of about `most_steps` steps."""
        cuts = np.flatnonzero(np.diff(self.steps.starts // most_steps)) + 1
        if not len(cuts):
            yield self
        else:
            yield from map(self.take, np.split(np.arange(len(self.steps.lengths)), cuts))


def join_batches(parts: list[Batch]) -> Batch:
    """For parts made by `Batch.take`."""
    candidates = parts[0].candidates
    if isinstance(candidates, (Scores, ActionProbs)):
        candidates = jax.tree.map(lambda *x: np.concatenate(x, 1), *(part.candidates for part in parts))
    return Batch(join([part.steps for part in parts]), candidates)


class Source:
    """The log, to be gone through as often as needed."""

    def __init__(self, log: Any, candidates: Any, all_hosts: bool = False) -> None:
        if isinstance(log, Cut):
            raise InputError(UNPACK_HINT)
        if isinstance(log, Episodes) and any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((log, candidates))
        ):
            raise InputError("evaluate runs on the host. Under jit, vmap, grad or scan, use ope.estimate.")
        self.in_memory = isinstance(log, (Episodes, Log))
        if not self.in_memory and (
            isinstance(log, (str, dict)) or hasattr(log, "columns") or not isinstance(log, Iterable)
        ):
            raise InputError(
                f"Cannot evaluate a {type(log).__name__}: pass ope.Episodes, ope.read(...) or ope.stream(...)."
            )
        if isinstance(log, Iterator):
            raise InputError(
                "The log is read more than once, so an iterator or generator will not do: pass a list, "
                "or an object whose __iter__ starts afresh."
            )
        self._log, self._candidates, self.all_hosts = log, candidates, all_hosts
        self._first_place = jax.process_index() * EPISODES_A_HOST if all_hosts else 0
        self._whole = _batch(log, candidates, self._first_place) if self.in_memory else None
        self._size: tuple[int, int] | None = None
        self._keyed = False

    def key_episodes(self) -> None:
        """From now on, give episodes the keys that make folds and fits independent of their order."""
        self._keyed = True
        if self._whole is not None:
            self._whole = replace(self._whole, steps=Keyer()(self._whole.steps))

    def __iter__(self) -> Iterator[Batch]:
        if self._whole is not None:
            yield self._whole
            return
        episodes, steps, keyer = 0, 0, Keyer()
        for item in self._log:
            part, candidates = item if isinstance(item, tuple) else (item, self._candidates)
            batch = _batch(part, candidates, self._first_place + episodes)
            episodes, steps = (
                int(batch.steps.places[-1]) + 1 - self._first_place,
                steps + len(batch.steps.rewards),
            )
            yield replace(batch, steps=keyer(batch.steps)) if self._keyed else batch
        if not episodes and self._size is None:
            raise InputError("The log is empty: it gave no batches.")
        if self._size not in (None, (episodes, steps)):
            raise InputError(
                f"The log changed between passes: first (episodes, steps) = {self._size}, then {(episodes, steps)}."
            )
        self._size = episodes, steps


def _batch(log: Any, candidates: Any, first_place: int) -> Batch:
    if isinstance(log, Episodes):
        batch = Batch(_checked_pack(log), candidates, width=np.shape(log.rewards)[1])
    elif isinstance(log, Log):
        own = candidates is None
        batch = Batch(
            log.steps,
            log.step_candidates,
            log.ids,
            log.names if own else (),
            log.notes + _numbering(log, candidates),
            log.origin,
        )
    else:
        raise InputError(
            f"A batch is a {type(log).__name__}: give ope.Episodes, a Log, or an (episodes, candidates) pair; "
            "ope.stream turns data frames into these."
        )
    steps = batch.steps
    if candidates is not None:
        candidates = _flat_candidates(log, steps, candidates)
    elif batch.candidates is None:
        raise InputError("There are no candidates: pass some, or give the log a prob_NAME column for each.")
    if first_place:
        steps = replace(steps, numbers=first_place + np.arange(len(steps.lengths)))
    batch = replace(batch, steps=steps, candidates=batch.candidates if candidates is None else candidates)
    if not steps.lengths.all():  # rows that are not there, as `from_rollout` leaves
        batch = batch.take(np.flatnonzero(steps.lengths))
    if batch.steps.clusters is None:
        return batch
    return replace(batch, steps=replace(batch.steps, clusters=_cluster_ids(batch.steps.clusters)))


def _numbering(log: Log, candidates: Any) -> tuple[str, ...]:
    """Candidates from outside the log know its actions only by number, and a wrong order fails silently."""
    if candidates is None or isinstance(candidates, Scores) or not log.action_labels:
        return ()
    shown = ", ".join(f"{number} = {label}" for number, label in enumerate(log.action_labels[:12]))
    more = ", ..." * (len(log.action_labels) > 12)
    return (
        f"The candidates' actions are taken as {shown}{more}. For another order, list them in `actions`.",
    )


def _checked_pack(episodes: Episodes) -> Steps:
    lists = {
        name: np.asarray(x)
        for name, x in vars(episodes).items()
        if isinstance(x, list) and "observations" not in name
    }
    episodes = replace(episodes, **lists)
    check_shapes(episodes)
    lengths, horizon = np.asarray(episodes.lengths), np.shape(episodes.rewards)[1]
    require_indices(lengths, horizon + 1, "lengths", "episode {}".format)
    if not lengths.any():
        raise InputError("The log is empty: every episode has length 0.")
    return pack(episodes)


def _flat_candidates(log: Episodes | Log, steps: Steps, candidates: Any) -> Any:
    if isinstance(candidates, (Scores, ActionProbs)):
        candidates = map_logged(candidates, np.asarray, np.asarray)
        check_candidate_shapes(log.episodes if isinstance(log, Log) else log, candidates)
    else:
        check_candidate_shapes(steps, candidates)
    return (
        ActionProbs(steps.unpad(candidates.probs, 1)) if isinstance(candidates, ActionProbs) else candidates
    )


def _cluster_ids(clusters: np.ndarray) -> np.ndarray:
    """64-bit ids that are the same in every batch."""
    if clusters.dtype.kind in "iub":
        return clusters.astype(np.int64)
    require(clusters == clusters, clusters, "clusters", "episode {}".format, "every episode needs a cluster")
    labels, index = np.unique(clusters.astype(str), return_inverse=True)
    digests = b"".join(hashlib.blake2b(label.encode(), digest_size=8).digest() for label in labels)
    return np.frombuffer(digests, np.int64)[index]
