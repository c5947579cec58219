"""Rows in any order, dealt into temporary files by ranges of ids, so that each has whole episodes."""

import shutil
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.values import Text, Values, comparable, label, rank, spelt_out
from ope_jax.logs.schema.rows import Rows, concatenate, size

SAMPLES_A_BATCH = 256


@dataclass
class IdWatch:
    """Whether episode ids arrive in order, and an even sample of them in case they do not."""

    batch_rows: int
    in_order: bool = True
    text: bool = False
    rows: int = 0
    last: Any = None
    sample: list[Any] = field(default_factory=list)

    def add(self, rows: Rows) -> None:
        if "episode" not in rows:
            return
        ids = rows["episode"]
        text, codes = isinstance(ids, Text), comparable(ids)
        first, last = (rank(x) if text else x for x in spelt_out(ids[[0, -1]]).tolist())
        follows = not self.rows or (text == self.text and self.last <= first)
        self.in_order = self.in_order and follows and bool((codes[1:] >= codes[:-1]).all())
        # An odd stride does not fall in step with a fixed number of interleaved environments.
        stride = (self.batch_rows // SAMPLES_A_BATCH) | 1
        self.sample += spelt_out(ids[-self.rows % stride :: stride]).tolist()
        self.text, self.last, self.rows = self.text or text, last, self.rows + size(rows)

    def boundaries(self, batch_rows: int) -> list[Any]:
        """Ids, or the ranks of text ids, that cut the log into parts of about `batch_rows`."""
        ordered = sorted(rank(label(x)) for x in self.sample) if self.text else sorted(self.sample)
        every = max(1, len(ordered) * batch_rows // self.rows)
        return ordered[every::every]


class Spill:
    def __init__(self, pieces: Iterable[Rows], boundaries: list[Any]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="ope-jax-"))
        remove = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._counts = [0] * (len(boundaries) + 1)  # pieces in each file
        self._roles: list[str] = []
        try:
            for rows in pieces:
                self._deal(rows, boundaries)
        except BaseException as error:
            remove()
            if not isinstance(error, OSError):
                raise
            raise InputError(
                f"Sorting the rows by episode in {self._folder.parent} failed: {error}. "
                "Set TMPDIR to a folder with room for the log's columns, uncompressed."
            ) from None

    def _deal(self, rows: Rows, boundaries: list[Any]) -> None:
        self._roles, ids = list(rows), rows["episode"]
        if isinstance(ids, Text):
            files = np.array([bisect_right(boundaries, rank(text)) for text in ids.labels])[ids.codes]
        else:
            files = np.searchsorted(np.array(boundaries, np.int64), ids, "right")
        order = np.argsort(files.astype(np.min_scalar_type(len(boundaries))), kind="stable")
        for number, (start, stop) in enumerate(pairwise([0, *np.cumsum(np.bincount(files))])):
            if start < stop:
                self._counts[number] += 1
                with (self._folder / str(number)).open("ab") as file:
                    for column in rows.values():
                        _save(file, column[order[start:stop]])

    def __iter__(self) -> Iterator[Rows]:
        for number, count in enumerate(self._counts):
            if count:
                with (self._folder / str(number)).open("rb") as file:
                    rows = concatenate([{role: _load(file) for role in self._roles} for _ in range(count)])
                yield rows


def _save(file: IO[bytes], column: Values) -> None:
    file.write(b"T" if isinstance(column, Text) else b"N")
    if isinstance(column, Text):
        column = column.compact()
        np.save(file, column.labels.astype(str))
    np.save(file, comparable(column))


def _load(file: IO[bytes]) -> Values:
    if file.read(1) == b"N":
        return np.load(file)
    labels = np.load(file).astype(object)
    return Text(np.load(file), labels)
