"""The one shape that every format is brought to: named columns, fetched on demand."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ope_jax.core.errors import InputError

MAX_DEPTH = 32
FILE_COLUMN = "filename"  # every file has this column, for those who name it
NOTHING = np.array(None)
EXACT = 2**53  # whole numbers up to this survive as floats

# [rows, ...] numbers with NaN for an empty cell, [rows] datetime64, or [rows] objects with None for one.
Columns: TypeAlias = dict[str, np.ndarray]


@dataclass(frozen=True)
class Fetch:
    names: Sequence[str]
    ids: Collection[str] = ()  # those among them that must not be rounded or respelt
    labels: Collection[str] = ()  # those that may hold ids or measurements
    span: range | None = None  # which rows, of a table that has `rows`


@dataclass(frozen=True)
class Table:
    name: str  # for messages
    columns: Sequence[str]  # nested fields are joined by dots
    fetch: Callable[[Fetch], Columns]
    rows: int | None = None  # given if the table can be fetched in pieces
    defaults: Mapping[str, Any] = field(default_factory=dict)  # options that the format itself settles
    notes: tuple[str, ...] = ()
    dates: Collection[str] = ()  # the columns that seem to hold dates or timestamps


@lru_cache(2**16)
def key(name: str) -> str:
    """A column name without its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def is_rllib(columns: Collection[str]) -> bool:
    return "eps_id" in columns and "rewards" in columns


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
    if isinstance(tree, list) and any(isinstance(row, Mapping) for row in tree[:64]):  # a dict for each row
        names = dict.fromkeys(name for row in tree if isinstance(row, Mapping) for name in row)
        tree = {name: [row.get(name) if isinstance(row, Mapping) else None for row in tree] for name in names}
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
    if hasattr(values, "isna"):
        values = _from_pandas(values)
    try:
        # NumPy would spell a NaN among text as "nan".
        mixed = isinstance(values, list) and str in set(map(type, values))
        array = np.asarray(values, object if mixed else None)
        if isinstance(values, list) and array.dtype.kind == "f" and (np.abs(array) > EXACT).any():
            array = np.asarray(values, object if int in set(map(type, values)) else None)
        if (
            array.dtype == object
            and array.ndim == 1
            and (shape := np.shape(next((x for x in array if x is not None), 0)))
        ):
            array = np.stack([np.full(shape, np.nan) if x is None else x for x in array])
    except ValueError:
        raise InputError(f"Column {name!r} holds lists of different lengths.") from None
    if array.ndim == 0:
        raise InputError(f"Column {name!r} is one value; expected one for each row.")
    if array.dtype.kind == "m":
        array = array / np.timedelta64(1, "s")
    if array.dtype.kind in "SUT":
        array = array.astype(str).astype(object)
    if np.ma.is_masked(values):
        return filled(values)
    return array if array.dtype.kind in "biufOM" else array.astype(np.float64, casting="same_kind")


def _from_pandas(series: Any) -> np.ndarray:
    """Whatever its type, with one way to say that a cell is empty."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return series.to_numpy()
    if str(series.dtype).startswith("period"):
        series = series.dt.to_timestamp()
    if series.dtype.kind == "m":
        return series.to_numpy("timedelta64[ns]")
    if series.dtype.kind == "M":
        return series.to_numpy("datetime64[ns]")
    empty = np.asarray(series.isna())
    if not empty.any():
        return np.asarray(series.infer_objects() if series.dtype == object else series)
    return (
        series.to_numpy(float, na_value=np.nan)
        if series.dtype.kind == "f"
        else np.where(empty, NOTHING, series.astype(object))
    )


def filled(values: Any) -> np.ndarray:
    """From a masked array."""
    if not np.ma.is_masked(values):
        return np.asarray(values)
    data = values.data
    if data.dtype == object or (data.dtype.kind in "iu" and (np.abs(values) > EXACT).any()):
        return np.where(values.mask, NOTHING, data.astype(object))
    return np.where(values.mask, np.datetime64("NaT") if data.dtype.kind == "M" else np.nan, data)
