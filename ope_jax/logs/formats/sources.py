"""From whatever the user gives to its tables, one at a time."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias
from urllib.parse import unquote

from ope_jax.core.errors import InputError, optional
from ope_jax.logs.formats import database, minari, rllib, vowpal
from ope_jax.logs.formats.archives import hdf5_table, npz_table
from ope_jax.logs.formats.database import Connection
from ope_jax.logs.formats.delimited import csv_table
from ope_jax.logs.formats.files import KINDS, blame, files_in, kind_of, tidied, unpacked
from ope_jax.logs.formats.table import Table, array_table, flatten

# Above these, reading a log whole takes more memory than streaming it.
LARGE_VALUES = 2**26
LARGE_BYTES = 2**28


class Frame(Protocol):
    """A table of pandas, Polars or Arrow."""

    @property
    def columns(self) -> Any: ...


Source: TypeAlias = str | os.PathLike[str] | Frame | Mapping[str, Any] | Iterable["Source"]


@dataclass(frozen=True)
class SourcePart:
    """One file, frame or data set."""

    name: str
    content: Any
    partitions: dict[str, str] = field(default_factory=dict)  # from folders named column=value


def name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, (str, os.PathLike)) else "The table"


def parts_of(source: Any) -> Iterator[SourcePart]:
    if isinstance(source, (str, os.PathLike)):
        yield from _files(Path(source).expanduser())
    elif _is_table(source):
        yield SourcePart(name_of(source), source)
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        for number, batch in enumerate(source, 1):
            if isinstance(batch, (str, os.PathLike)):
                yield from parts_of(batch)
            elif _is_table(batch):
                yield SourcePart(f"Batch {number}", batch)
            else:
                raise InputError(
                    f"Batch {number} is a {type(batch).__name__}; expected a frame or a dict of arrays."
                )
    else:
        raise InputError(f"Expected a path, a data frame or a dict of arrays, got {type(source).__name__}.")


def _is_table(source: Any) -> bool:
    marks = ("collect_schema", "columns", "__arrow_c_stream__")
    return isinstance(source, Mapping) or any(hasattr(source, mark) for mark in marks)


def _files(path: Path) -> Iterator[SourcePart]:
    with blame(str(path)):
        if not path.exists():
            raise InputError("There is no such file or folder.")
        data_set = minari.data_folder(path)
        files = [] if data_set or not path.is_dir() else files_in(path)
    if not files:
        yield SourcePart(str(path), data_set or path)
    for file in files:
        levels = [level.partition("=") for level in file.relative_to(path).parts[:-1]]
        yield SourcePart(str(file), file, {name: unquote(value) for name, sign, value in levels if sign})


def is_large(source: str | Path) -> bool:
    """Whether a file or folder is better streamed than read whole."""
    files = [part.content for part in parts_of(source) if part.content.is_file()]
    parquet = [file for file in files if KINDS.get(file.suffix.lower()) == "parquet"]
    if not parquet:
        return len(files) > 1 and sum(file.stat().st_size for file in files) > LARGE_BYTES
    values = 0
    with closing(database.connect()) as connection:
        for file in parquet:
            with blame(str(file)):
                values += database.parquet_size(connection, file)[1]
    return values > LARGE_VALUES


@contextmanager
def open_table(connection: Connection, part: SourcePart, anchors: Collection[str]) -> Iterator[Table]:
    """`anchors` are column names, one of which marks the header of a CSV file."""
    content = part.content
    if isinstance(content, Path) and content.is_dir():
        with minari.minari_table(content, part.name) as table:
            yield table
    elif isinstance(content, Path):
        with _open_file(connection, content, part.name, anchors) as table:
            yield database.with_constants(rllib.decoded(table), part.partitions)
    elif isinstance(content, Mapping):
        yield rllib.decoded(array_table(part.name, dict(flatten(content))))
    else:
        yield rllib.decoded(database.frame_table(connection, content, part.name))


@contextmanager
def _open_file(connection: Connection, packed: Path, name: str, anchors: Collection[str]) -> Iterator[Table]:
    kind = kind_of(packed)
    if kind is None:
        raise InputError(
            f"Its name does not end in a known format: {', '.join(KINDS)}. Save a spreadsheet as CSV."
        )
    with unpacked(packed) as path:
        if kind == "csv":
            with csv_table(connection, path, name, anchors) as table:
                yield table
        elif kind == "hdf5":
            with hdf5_table(path, name) as table:
                yield table
        elif kind == "npz":
            with npz_table(path, name) as table:
                yield table
        elif kind == "parquet":
            yield database.parquet_table(connection, path, name)
        elif kind == "arrow":
            yield database.frame_table(
                connection, optional("pyarrow.feather", "frames").read_table(path), name
            )
        else:
            yield _json_table(connection, path, name)


def _json_table(connection: Connection, path: Path, name: str) -> Table:
    if rllib.is_output(path):
        return rllib.json_table(path, name)
    with tidied(path) as tidy:
        records = database.load_json(connection, tidy)
    table = database.sql_table(connection, records, name)
    return vowpal.table(connection, records, name) if vowpal.is_log(table.columns) else table
