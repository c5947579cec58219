"""The one shape that every format is brought to: named columns, fetched on demand."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ope_jax.core.errors import InputError

MAX_DEPTH = 32

# [rows, ...] numbers with NaN for an empty cell, or [rows] objects: text, and None for an empty cell.
Columns: TypeAlias = dict[str, np.ndarray]


@dataclass(frozen=True)
class Fetch:
    names: Sequence[str]
    ids: Collection[str] = ()  # those among them that must not be rounded or respelt
    span: range | None = None  # which rows, of a table that has `rows`


@dataclass(frozen=True)
class Table:
    name: str  # for messages
    columns: Sequence[str]  # nested fields are joined by dots
    fetch: Callable[[Fetch], Columns]
    rows: int | None = None  # given if the table can be fetched in pieces
    defaults: Mapping[str, Any] = field(default_factory=dict)  # options that the format itself settles
    notes: tuple[str, ...] = ()


def key(name: str) -> str:
    """A column name without its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def natural(text: str) -> list[Any]:
    """A sort key that puts part-2 before part-10."""
    return [(len(part), part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", text))]


def listing(names: Iterable[Any], most: int = 8) -> str:
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(text if text.isprintable() else repr(text) for text in texts[:most]) + more


def flatten(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, under dotted names."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"Column {path[0]!r} is nested more than {MAX_DEPTH} deep.")
    if isinstance(tree, Mapping):
        for name, branch in tree.items():
            yield from flatten(branch, (*path, str(name)))
    else:
        yield ".".join(path), tree


def array_table(name: str, arrays: Mapping[str, Any], load: Callable[[Any], Any] = lambda x: x) -> Table:
    """A table of things that `load` turns into arrays when they are asked for."""

    def fetch(request: Fetch) -> Columns:
        columns = {column: _as_column(column, load(arrays[column])) for column in request.names}
        if len({len(values) for values in columns.values()}) > 1:
            sizes = listing(f"{column} has {len(values):,}" for column, values in columns.items())
            raise InputError(f"The columns differ in their number of rows: {sizes}.")
        return columns

    return Table(name, list(arrays), fetch)


def _as_column(name: str, values: Any) -> np.ndarray:
    try:
        # NumPy would spell a NaN among text as "nan".
        mixed = isinstance(values, list) and str in set(map(type, values))
        array = np.asarray(values, object if mixed else None)
        if array.dtype == object and array.ndim == 1 and len(array) and np.ndim(array[0]):
            array = np.stack(list(array))
    except ValueError:
        raise InputError(f"Column {name!r} holds lists of different lengths.") from None
    if array.ndim == 0:
        raise InputError(f"Column {name!r} is one value; expected one for each row.")
    if array.dtype.kind in "SUTMm":
        array = array.astype(str).astype(object)
    if np.ma.is_masked(values):
        return np.where(values.mask, np.nan, array)
    return array if array.dtype.kind in "biufO" else array.astype(np.float64, casting="same_kind")
