"""From whatever the user gives to its tables, one at a time."""

import glob
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias
from urllib.parse import unquote

from ope_jax.core.errors import InputError, optional
from ope_jax.logs.formats import database, minari, reagent, rllib, rllib_episodes, vowpal, vowpal_text
from ope_jax.logs.formats.archives import hdf5_table, npz_table
from ope_jax.logs.formats.database import Connection
from ope_jax.logs.formats.delimited import csv_table
from ope_jax.logs.formats.files import KINDS, blame, files_in, kind_of, members_of, tidied, unpacked
from ope_jax.logs.formats.frames import frame_table
from ope_jax.logs.formats.records import records_table
from ope_jax.logs.formats.table import Table, array_table, flatten, listing, natural
from ope_jax.logs.log import TABLE_MARKS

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
    member: str = ""  # of a zip
    among_files: bool = False


def name_of(source: Any) -> str:
    return path_of(source) or "The table"


def path_of(source: Any) -> str | None:
    """The file, folder or pattern; or the first few of a list of them."""
    paths = source if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return None
    return listing(map(os.path.normpath, paths), 3)


def parts_of(source: Any) -> Iterator[SourcePart]:
    if isinstance(source, (str, os.PathLike)):
        path = os.path.expanduser(source)  # unlike Path's, this leaves ~a.csv alone
        matches = [] if os.path.exists(path) else sorted(glob.glob(path, recursive=True), key=natural)
        yield from parts_of(matches) if matches else _files(Path(path))
    elif _is_table(source):
        yield SourcePart(name_of(source), source)
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        seen = set()
        for number, batch in enumerate(source, 1):
            if isinstance(batch, (str, os.PathLike)):
                for part in parts_of(batch):
                    if (file := (part.content.resolve(), part.member)) not in seen:  # patterns may overlap
                        seen.add(file)
                        yield replace(part, among_files=True)
            elif _is_table(batch):
                yield SourcePart(f"Batch {number}", batch)
            else:
                raise InputError(
                    f"Batch {number} is a {type(batch).__name__}; expected a frame or a dict of arrays."
                )
    else:
        raise InputError(f"Expected a path, a data frame or a dict of arrays, got {type(source).__name__}.")


def _is_table(source: Any) -> bool:
    if (
        isinstance(source, list) and source and isinstance(source[0], Mapping)
    ):  # rows, unless they are batches
        return any(not hasattr(cell, "__len__") or isinstance(cell, str) for _, cell in flatten(source[0]))
    return isinstance(source, Mapping) or any(hasattr(source, mark) for mark in TABLE_MARKS)


def _files(path: Path) -> Iterator[SourcePart]:
    with blame(str(path)):
        if not path.exists():
            raise InputError("There is no such file or folder.")
        data_set = minari.data_folder(path)
        files = [] if data_set or not path.is_dir() else files_in(path)
    for file in files or [data_set or path]:
        with blame(str(file)):
            members = members_of(file) if file.suffix.lower() == ".zip" and file.is_file() else []
        for member in members or [""]:
            inner = Path(file.relative_to(path) if files else "", member)
            levels = [level.partition("=") for level in inner.parts[:-1]]
            partitions = {name: unquote(value) for name, sign, value in levels if sign}
            name = str(file / member if member and len(members) > 1 else file)
            yield SourcePart(name, file, partitions, member, len(files) > 1 or len(members) > 1)


def is_large(source: Source) -> bool:
    """Whether it is files that are better streamed than read whole."""
    if path_of(source) is None:
        return False
    files = [part.content for part in parts_of(source) if part.content.is_file()]
    parquet = [file for file in files if KINDS.get(file.suffix.lower()) == "parquet"]
    if not parquet:
        return len(files) > 1 and sum(file.stat().st_size for file in files) > LARGE_BYTES
    values = 0
    with closing(database.Connection()) as connection:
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
        with _open_file(connection, part, anchors) as table:
            yield database.with_constants(_by_maker(table), part.partitions)
    elif isinstance(content, Mapping | list):
        yield _by_maker(array_table(part.name, dict(flatten(content))))
    else:
        yield _by_maker(frame_table(connection, content, part.name))


def _by_maker(table: Table) -> Table:
    """With the conventions of the library that wrote it, where its columns show which."""
    return reagent.decoded(rllib.decoded(table))


@contextmanager
def _open_file(connection: Connection, part: SourcePart, anchors: Collection[str]) -> Iterator[Table]:
    kind, name = kind_of(Path(part.member)) or kind_of(part.content), part.name
    if kind is None:
        raise InputError(
            f"Its name does not end in a known format: {', '.join(KINDS)}. Save a spreadsheet as CSV."
        )
    with ExitStack() as stack:
        path = stack.enter_context(unpacked(part.content, part.member))
        if kind == "vw" or (kind == "csv" and vowpal_text.is_log(path)):
            yield vowpal_text.table(path, name)
        elif kind == "csv":
            yield stack.enter_context(csv_table(connection, path, name, anchors))
        elif kind in ("hdf5", "npz"):
            yield stack.enter_context((hdf5_table if kind == "hdf5" else npz_table)(path, name))
        elif kind == "parquet":
            table = database.parquet_table(connection, path, name)
            yield rllib_episodes.table(connection, path, name) if table.columns == ["item"] else table
        elif kind == "arrow":
            yield frame_table(connection, optional("pyarrow.feather", "frames").read_table(path), name)
        elif vowpal.is_log(path):
            yield vowpal.table(path, name)
        elif rllib.is_output(path):
            yield rllib.json_table(path, name)
        else:
            yield records_table(connection, stack.enter_context(tidied(path)), name)
