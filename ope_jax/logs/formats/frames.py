"""Data frames. Only the columns that are asked for are converted."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ope_jax.core.errors import InputError, optional
from ope_jax.logs.formats.database import Connection, fetch_fields, fields_of
from ope_jax.logs.formats.table import Columns, Fetch, Table, array_table, flatten


def frame_table(connection: Connection, frame: Any, name: str) -> Table:
    if hasattr(frame, "reset_index"):
        return _pandas_table(frame, name)
    frame = frame.collect() if hasattr(frame, "collect") else frame
    arrow = optional("pyarrow", "frames")
    if hasattr(frame, "collect_schema"):  # Polars
        kinds = {column: str(kind) for column, kind in frame.schema.items()}
    else:
        frame = arrow.table(frame)
        _require_distinct(frame.column_names)
        kinds = {each.name: str(each.type) for each in frame.schema}

    def show(tops: list[str]) -> None:
        """To DuckDB, under plain names: it refuses some types, and ignores letter case."""
        columns = [frame[top].to_arrow() if hasattr(frame, "collect_schema") else frame[top] for top in tops]
        columns = [x.cast("float32") if str(x.type) == "halffloat" else x for x in columns]
        connection.register("frame", arrow.table(columns, [f"c{list(kinds).index(top)}" for top in tops]))

    origins: dict[str, tuple[str, str]] = {}  # each column's top-level one, and its name for DuckDB
    for i, (top, kind) in enumerate(kinds.items()):
        leaves = [f"c{i}"]
        if kind.lower().startswith(("struct", "map")):
            show([top])
            leaves = list(fields_of(connection, "frame"))
        origins |= {top + leaf.removeprefix(f"c{i}"): (top, leaf) for leaf in leaves}

    def fetch(request: Fetch) -> Columns:
        show(list(dict.fromkeys(origins[column][0] for column in request.names)))
        found = fields_of(connection, "frame")
        return fetch_fields(
            connection, "frame", {column: found[origins[column][1]] for column in request.names}, request
        )

    dates = [top for top, kind in kinds.items() if kind.lower().startswith(("date", "timestamp"))]
    return Table(name, list(origins), fetch, dates=dates)


def _pandas_table(frame: Any, name: str) -> Table:
    if any(frame.index.names):
        frame = frame.reset_index(drop=all(level in frame.columns for level in frame.index.names))
    _require_distinct(list(map(str, frame.columns)))
    columns: dict[str, Any] = {}
    for column, series in frame.items():
        nested = series.dtype.kind in "OV" and any(isinstance(cell, Mapping) for cell in series.iloc[:64])
        columns |= dict(flatten({column: series.tolist()})) if nested else {str(column): series}
    dates = [str(column) for column, kind in frame.dtypes.items() if kind.kind == "M"]
    return replace(array_table(name, columns), dates=dates)


def _require_distinct(names: list[str]) -> None:
    for column, count in Counter(names).items():
        if count > 1:
            raise InputError(f"There are {count} columns named {column!r}.")
