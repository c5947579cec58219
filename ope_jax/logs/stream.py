"""Logs larger than memory, as batches of whole episodes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.assemble.ordering import episode_starts
from ope_jax.logs.assemble.packing import Packer
from ope_jax.logs.assemble.sorting import Arrival, SortedRows
from ope_jax.logs.formats.files import blame
from ope_jax.logs.formats.sources import Source, is_large, name_of
from ope_jax.logs.log import Log
from ope_jax.logs.options import ReadOptions, make_options
from ope_jax.logs.read import read_with_schema
from ope_jax.logs.scan import PIECE_VALUES, Scanner
from ope_jax.logs.schema.profile import Profile
from ope_jax.logs.schema.rows import Rows, concatenate, size, take

BATCH_ROWS = 2**20


def stream(source: Source, *, batch_rows: int = BATCH_ROWS, **options: Unpack[ReadOptions]) -> "Stream":
    """A log that is read batch by batch, as often as needed. `evaluate` takes it in place of a `Log`.

    This call reads the source once, to check it and to learn its labels. If the rows are not in the order
    of their episode ids, it then sorts them into temporary files, which last as long as the result does.

    Args:
        source: Parquet files, a folder, or any re-iterable of data frames or mappings of arrays.
        batch_rows: about how many rows to hold at a time; fewer if they are wide.
        **options: those of `read`.

    >>> ope.stream([{"reward": [0, 1], "behavior_prob": [0.5, 0.5]}] * 3, baselines=["logging"])
    Stream(6 steps, candidates=['logging'])
    """
    if type(batch_rows) is not int or batch_rows < 1:
        raise InputError(f"batch_rows is {batch_rows!r}: expected a positive whole number.")
    if isinstance(source, Iterator) or hasattr(source, "read_next_batch"):
        raise InputError(
            "A stream is read more than once, and an iterator can be read only once. "
            "Give a list, a path, or an object whose __iter__ starts again."
        )
    if (checked := make_options(options)).in_parts:
        raise InputError("Several metrics, and segments, need the log in memory: use ope.read.")
    return Stream(Scanner(source, checked, batch_rows), batch_rows)


def read_or_stream(source: Source, **options: Any) -> "Log | Stream":
    """Whichever suits the size of its files. Baselines that are asked for here stay beside other candidates."""
    checked = replace(make_options(options), staying=bool(options.get("baselines")))
    if is_large(source) and not checked.in_parts:
        return Stream(Scanner(source, checked, BATCH_ROWS), BATCH_ROWS)
    return read_with_schema(source, checked)[0]


class Stream:
    """A re-iterable of `Log`s. Together they hold what `read` would give, in the same order."""

    def __init__(self, scanner: Scanner, batch_rows: int) -> None:
        profile, arrival = Profile(), Arrival({})
        for rows in _with_progress(scanner.pieces(profile), "checking"):
            arrival = arrival.add(rows)
            del rows
        self._scanner, self.schema = scanner, scanner.schema(profile)
        self.rows, self.names, self.notes = profile.rows, self.schema.names, self.schema.notes
        width = sum(map(math.prod, profile.shapes.values()))
        width += sum(len(each.categories) for each in self.schema.observations.columns)
        self._batch_rows = max(1, min(batch_rows, PIECE_VALUES // width))
        self._sorted = None
        if not arrival.in_order:
            pieces = _with_progress(self._pieces(), "sorting")
            self._sorted = SortedRows(
                pieces, arrival.types, defaultdict(tuple, profile.shapes), self._batch_rows
            )

    def __iter__(self) -> Iterator[Log]:
        packer = Packer(self.schema, self._scanner.source)
        held = None  # one batch is held back, so that the last one is known and can carry the closing notes
        for rows in _whole_episodes(self._sorted or self._pieces(), self._batch_rows):
            with blame(name_of(self._scanner.source)):
                log = packer.pack(rows)
            del rows
            if log is not None:
                if held is not None:
                    yield held
                held = log
        with blame(name_of(self._scanner.source)):
            last = packer.close(held)
        yield last

    def __repr__(self) -> str:
        return f"Stream({self.rows:,} steps, candidates={list(self.names)})"

    def _pieces(self) -> Iterator[Rows]:
        count = 0
        for rows in self._scanner.pieces():
            count += size(rows)
            yield rows
            del rows  # before the next is read
        if count != self.rows:
            raise InputError(
                f"The log changed between passes: it had {self.rows:,} rows, and now has {count:,}."
            )


def _whole_episodes(pieces: Iterable[Rows], batch_rows: int) -> Iterator[Rows]:
    """Regroup rows that are in order, carrying each batch's last episode, which may go on, into the next."""
    waiting: list[Rows] = []
    count, goal = 0, batch_rows
    for piece in pieces:
        for start in range(0, size(piece), batch_rows):
            waiting.append(take(piece, slice(start, start + batch_rows)))
            count += size(waiting[-1])
            if count >= goal:
                rows = concatenate(waiting)
                cut = int(episode_starts(rows)[-1])
                # A copy, since a view would keep the whole batch alive.
                waiting, count = [take(rows, np.arange(cut, count))], count - cut
                goal = max(batch_rows, 2 * count)  # so that one long episode is not joined again and again
                if cut:
                    yield take(rows, slice(cut))
                del rows
        del piece
    yield concatenate(waiting)


def _with_progress(pieces: Iterable[Rows], doing: str) -> Iterator[Rows]:
    from tqdm import tqdm

    with tqdm(desc=doing, unit=" rows", unit_scale=True, delay=2, leave=False, disable=None) as bar:
        for rows in pieces:
            bar.update(size(rows))
            yield rows
            del rows
