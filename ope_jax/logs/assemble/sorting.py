"""Rows in any order, sorted by episode into a temporary file. DuckDB does it, in bounded memory."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.database import Connection, literal, location, parquet_rows, select
from ope_jax.logs.formats.values import Text, Values, as_text, comparable, rank, spelt_out
from ope_jax.logs.schema.rows import Rows, size

LEAST_MEMORY = 2**28
HELD_ROWS = 2**16  # DuckDB holds some dozens of its vectors of 2,048 rows, however wide those are


class Arrival(NamedTuple):
    """How the pieces of a log have come so far."""

    types: dict[str, np.dtype]  # by role, one that holds every piece's values; object for text
    in_order: bool = True
    last_id: Any = None

    def add(self, rows: Rows) -> "Arrival":
        own = {role: np.dtype(object) if isinstance(x, Text) else x.dtype for role, x in rows.items()}
        types = {role: np.result_type(each, self.types.get(role, each)) for role, each in own.items()}
        if "episode" not in rows:
            return Arrival(types)
        ids, codes = rows["episode"], comparable(rows["episode"])
        first, last = (rank(x) if isinstance(ids, Text) else x for x in spelt_out(ids[[0, -1]]).tolist())
        follows = self.last_id is None or (type(first) is type(self.last_id) and self.last_id <= first)
        return Arrival(types, self.in_order and follows and bool((codes[1:] >= codes[:-1]).all()), last)


class SortedRows:
    """Pieces of `piece_rows` rows, in the order of their episode ids. The file lasts as long as this does."""

    def __init__(
        self,
        pieces: Iterable[Rows],
        types: dict[str, np.dtype],
        shapes: dict[str, tuple[int, ...]],
        piece_rows: int,
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="ope-jax-"))
        self._types, self._shapes, self._piece_rows, self._rows = types, shapes, piece_rows, 0
        remove = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        try:
            self._sort(pieces)
        except BaseException as error:
            remove()
            if not isinstance(error, OSError | duckdb.OperationalError):
                raise
            raise InputError(
                f"Sorting the rows by episode in {self._folder.parent} failed: {str(error).splitlines()[0]}. "
                "Set TMPDIR to a folder with room for three times the log's columns, uncompressed."
            ) from None

    def _sort(self, pieces: Iterable[Rows]) -> None:
        row_bytes = sum(each.itemsize * math.prod(self._shapes[role]) for role, each in self._types.items())
        options = (
            f"FORMAT parquet, COMPRESSION uncompressed, ROW_GROUP_SIZE {min(self._piece_rows, HELD_ROWS)}"
        )
        episode, files = f"c{list(self._types).index('episode')}", list[Path]()
        with closing(Connection()) as connection:
            connection.execute(f"SET temp_directory = {literal(str(self._folder / 'work'))}; SET threads = 2")
            connection.execute(f"SET memory_limit = '{LEAST_MEMORY + HELD_ROWS * row_bytes}B'")
            for rows in pieces:
                columns = {
                    f"c{i}": _stored(rows[role], each) for i, (role, each) in enumerate(self._types.items())
                }
                connection.register("piece", columns | {"place": self._rows + np.arange(size(rows))})
                files.append(self._folder / f"{len(files)}.parquet")
                connection.execute(f"COPY piece TO {literal(str(files[-1]))} ({options})")
                self._rows += size(rows)
            order = (
                f"length({episode}), " * self._types["episode"].hasobject + f"{episode}, place"
            )  # as `rank` does
            unsorted = f"read_parquet({location(*files)})"
            query = f"SELECT * EXCLUDE place FROM {unsorted} ORDER BY {order}"
            connection.execute(f"COPY ({query}) TO {literal(str(self._folder / 'sorted'))} ({options})")
        for file in files:
            file.unlink()

    def __iter__(self) -> Iterator[Rows]:
        with closing(Connection()) as connection:
            for start in range(0, self._rows, self._piece_rows):
                source = parquet_rows(self._folder / "sorted", range(start, start + self._piece_rows))
                columns = select(connection, source, {role: f"c{i}" for i, role in enumerate(self._types)})
                yield {
                    role: _restored(x, self._types[role], self._shapes[role]) for role, x in columns.items()
                }


def _stored(column: Values, dtype: np.dtype) -> np.ndarray:
    """One value a row: a number, text, or the bytes of an array."""
    if dtype.hasobject:
        return spelt_out(as_text(column))
    column = np.ascontiguousarray(column, dtype)
    return (
        column
        if column.ndim == 1
        else column.reshape(len(column), -1).view(f"V{column[0].nbytes}")[:, 0].astype(object)
    )


def _restored(column: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> Values:
    if dtype.hasobject:
        return as_text(column)
    return (
        np.frombuffer(bytearray().join(column), dtype).reshape(-1, *shape)
        if shape
        else column.astype(dtype, copy=False)
    )
