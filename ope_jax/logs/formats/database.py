"""Tables that DuckDB reads: what they share, and Parquet."""

import glob
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import duckdb
import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.table import MAX_DEPTH, Columns, Fetch, Table, filled

Field: TypeAlias = tuple[str, Any]  # an SQL expression and its DuckDB type

_DATES = ("date", "timestamp")
_NATIVE = {"boolean", "float", "double"} | {
    sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint")
}


class Connection:
    """A private database that downloads nothing, writes nothing and keeps no copy of what it has read.

    It opens on first use: that takes longer than reading a small frame, which needs none.
    """

    @cached_property
    def _opened(self) -> duckdb.DuckDBPyConnection:
        off = ("autoinstall_known_extensions", "autoload_known_extensions", "enable_external_file_cache")
        opened = duckdb.connect(config={**dict.fromkeys(off, False), "temp_directory": ""})
        return opened.execute("SET enable_progress_bar = false; SET python_enable_replacements = false")

    def execute(self, query: str) -> duckdb.DuckDBPyConnection:
        return self._opened.execute(query)

    def register(self, name: str, table: Any) -> None:
        self._opened.register(name, table)

    def close(self) -> None:
        if "_opened" in vars(self):
            self._opened.close()


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _file(path: Path) -> str:
    return literal(glob.escape(str(path.absolute())))


def location(*paths: Path) -> str:
    """The arguments that name local files: no pattern, no address, no columns made of its folders."""
    return f"[{', '.join(map(_file, paths))}], hive_partitioning = false"


def parquet_size(connection: Connection, path: Path) -> tuple[int, int]:
    """The number of rows and of values, from the footer alone."""
    file = _file(path)
    rows = f"SELECT num_rows FROM parquet_file_metadata({file})"
    query = f"SELECT ({rows}), coalesce(sum(num_values), 0) FROM parquet_metadata({file})"
    count, values = connection.execute(query).fetchall()[0]
    return count, values


def parquet_rows(path: Path, span: range | None = None) -> str:
    """What to select from."""
    if span is None:
        return f"read_parquet({location(path)})"
    within = f"file_row_number >= {span.start} AND file_row_number < {span.stop}"
    return f"read_parquet({location(path)}, file_row_number = true) WHERE {within}"


def parquet_table(connection: Connection, path: Path, name: str) -> Table:
    # DuckDB tells names that differ only in case apart by a suffix.
    stored = [
        row[0] for row in connection.execute(f"SELECT name FROM parquet_schema({_file(path)})").fetchall()
    ]
    fields = fields_of(connection, parquet_rows(path))
    for column in fields.keys() - set(stored):
        stem = column.rpartition("_")[0].lower()
        if own := next((each for each in stored if each.lower() == stem and each not in fields), None):
            fields = {own if each == column else each: field for each, field in fields.items()}

    def fetch(request: Fetch) -> Columns:
        return fetch_fields(connection, parquet_rows(path, request.span), fields, request)

    return Table(name, list(fields), fetch, parquet_size(connection, path)[0], dates=dates_among(fields))


def dates_among(fields: dict[str, Field]) -> list[str]:
    return [name for name, (_, kind) in fields.items() if kind.id.startswith(_DATES)]


def fields_of(connection: Connection, source: str) -> dict[str, Field]:
    """The columns of `source`, with structs and maps opened up."""

    def leaves(name: str, sql: str, kind: Any, depth: int) -> Iterator[tuple[str, Field]]:
        if depth > MAX_DEPTH:
            raise InputError(f"Column {name.partition('.')[0]!r} is nested more than {MAX_DEPTH} deep.")
        if kind.id == "struct":
            for child, inner in kind.children:
                yield from leaves(f"{name}.{child}", f"({sql}).{identifier(child)}", inner, depth + 1)
        elif kind.id == "map":
            keys = f"SELECT DISTINCT unnest(map_keys({sql}))::VARCHAR FROM {source} ORDER BY 1 LIMIT 10001"
            children = connection.execute(keys).fetchall()
            for (child,) in children if len(children) <= 10_000 else ():
                yield from leaves(
                    f"{name}.{child}", f"{sql}[{literal(child)}]", kind.children[1][1], depth + 1
                )
        else:
            yield name, (sql, kind)

    described = connection.execute(f"SELECT * FROM {source} LIMIT 0").description
    return dict(leaf for name, kind, *_ in described for leaf in leaves(name, identifier(name), kind, 0))


def fetch_fields(connection: Connection, source: str, fields: dict[str, Field], request: Fetch) -> Columns:
    """A list that is among the `ids` comes as JSON text."""
    lists = [
        name for name in request.names if fields[name][1].id in ("list", "array") and name not in request.ids
    ]
    plain = {
        name: _cast(
            *fields[name], name in request.ids or (name in request.labels and fields[name][1].id == "hugeint")
        )
        for name in request.names
        if name not in lists
    }
    columns = {name: filled(values) for name, values in select(connection, source, plain).items()}
    return columns | {name: _fetch_list(connection, source, name, *fields[name]) for name in lists}


def select(connection: Connection, source: str, expressions: dict[str, str]) -> Columns:
    """The value of each expression, masked where it is NULL."""
    if not expressions:
        return {}
    items = ", ".join(f"{sql} AS out{i}" for i, sql in enumerate(expressions.values()))
    result: Any = connection.execute(f"SELECT {items} FROM {source}").fetchnumpy()
    return dict(zip(expressions, result.values(), strict=True))


def _cast(sql: str, kind: Any, exact: bool) -> str:
    if str(kind) == "JSON":  # values of mixed types
        return f"({sql} ->> '$')"
    if kind.id in _NATIVE:
        return sql
    if kind.id in ("list", "array"):
        return f"to_json({sql})::VARCHAR"
    if kind.id.startswith(_DATES):
        return f"make_timestamp(epoch_us({sql}))" if "zone" in kind.id or kind.id == "date" else sql
    return f"{sql}::{'DOUBLE' if kind.id in ('decimal', 'hugeint') and not exact else 'VARCHAR'}"


def parse_times(texts: np.ndarray) -> np.ndarray:
    """Seconds from ISO dates and timestamps, in UTC unless they say otherwise, or from times of day. Else NaN."""
    with closing(Connection()) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        connection.register("cells", {"cell": texts})
        dated = "CASE WHEN regexp_matches(cell::VARCHAR, '^[0-9]{4}') THEN try_cast(cell::VARCHAR AS TIMESTAMPTZ) END"
        seconds = f"coalesce(epoch({dated}), epoch(try_cast(cell::VARCHAR AS TIME)))"
        return filled(select(connection, "cells", {"seconds": seconds})["seconds"])


def _fetch_list(connection: Connection, source: str, name: str, sql: str, kind: Any) -> np.ndarray:
    """A column of lists as one array, with no Python object for each row."""
    shape: list[int] = []
    source = f"(SELECT {sql} AS item FROM {source})"
    while kind.id in ("list", "array"):
        sizes = select(connection, source, {"size": "coalesce(len(item), 0)"})["size"]
        shape = shape or [len(sizes)]
        shape.append(int(sizes.max(initial=0)))
        if (short := np.flatnonzero((sizes != shape[-1]) & (sizes > 0))).size:
            row = short[0] // (len(sizes) // shape[0]) + 1
            raise InputError(
                f"{name} has {sizes[short[0]]} values at row {row:,} but {shape[-1]} elsewhere: "
                "the lists in a column must have one length."
            )
        whole = "item" if sizes.all() else f"list_resize(coalesce(item, []), {shape[-1]})"  # an empty cell
        source, kind = f"(SELECT unnest({whole}) AS item FROM {source})", kind.children[0][1]
    return filled(select(connection, source, {name: _cast("item", kind, False)})[name]).reshape(shape)


def with_constants(table: Table, constants: dict[str, str]) -> Table:
    """`table` with more columns, each holding one value: the partitions that its folders are named after."""
    extra = {name: value for name, value in constants.items() if name not in table.columns}

    def fetch(request: Fetch) -> Columns:
        own = [name for name in request.names if name not in extra]
        columns = table.fetch(replace(request, names=own or table.columns[:1]))
        count = len(next(iter(columns.values())))
        for name in extra.keys() & request.names:
            number = re.fullmatch(r"0|[1-9][0-9]{0,17}", extra[name])
            columns[name] = (
                np.full(count, int(extra[name])) if number else np.full(count, extra[name], object)
            )
        return columns

    return replace(table, columns=[*table.columns, *extra], fetch=fetch)
