"""Tables that DuckDB reads: Parquet, JSON lines and data frames."""

import glob
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import duckdb
import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.files import MAX_LINE_BYTES
from ope_jax.logs.formats.table import MAX_DEPTH, Columns, Fetch, Table

Connection: TypeAlias = duckdb.DuckDBPyConnection
Field: TypeAlias = tuple[str, Any]  # an SQL expression and its DuckDB type

_NATIVE = {"boolean", "float", "double"} | {
    sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint")
}


def connect() -> Connection:
    """A private database that downloads nothing, writes nothing and keeps no copy of what it has read."""
    off = ("autoinstall_known_extensions", "autoload_known_extensions", "enable_external_file_cache")
    connection = duckdb.connect(config={**dict.fromkeys(off, False), "temp_directory": ""})
    connection.execute("SET enable_progress_bar = false; SET python_enable_replacements = false")
    return connection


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
    fields = fields_of(connection, parquet_rows(path))

    def fetch(request: Fetch) -> Columns:
        return fetch_fields(connection, parquet_rows(path, request.span), fields, request)

    return Table(name, list(fields), fetch, parquet_size(connection, path)[0])


def load_json(connection: Connection, path: Path) -> str:
    """Parse JSON records, with types taken from all of them, into a table. Returns its name."""
    line = min(MAX_LINE_BYTES, max(2**20, 2 * path.stat().st_size))
    connection.execute(
        f"CREATE OR REPLACE TEMP TABLE records AS FROM read_json({location(path)}, records = true, "
        f"sample_size = -1, maximum_depth = {MAX_DEPTH + 4}, map_inference_threshold = -1, "
        f"field_appearance_threshold = 0, maximum_object_size = {line})"
    )
    return "records"


def frame_table(connection: Connection, frame: Any, name: str) -> Table:
    if any(getattr(getattr(frame, "index", None), "names", ())):
        frame = frame.reset_index(drop=all(level in frame.columns for level in frame.index.names))
    if hasattr(frame, "collect"):
        frame = frame.collect()
    names = frame.column_names if hasattr(frame, "column_names") else getattr(frame, "columns", ())
    for column, count in Counter(str(column).lower() for column in names).items():
        if count > 1:
            raise InputError(f"There are {count} columns named {column!r}.")
    # By default the type of a pandas column of objects is taken from a sample, and later values are rounded.
    connection.execute(f"SET pandas_analyze_sample = {2**40}")
    connection.register("frame", frame)
    return sql_table(connection, "frame", name)


def sql_table(connection: Connection, source: str, name: str) -> Table:
    fields = fields_of(connection, source)
    return Table(name, list(fields), lambda request: fetch_fields(connection, source, fields, request))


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
    lists = [name for name in request.names if fields[name][1].id in ("list", "array")]
    plain = {name: _cast(*fields[name], name in request.ids) for name in request.names if name not in lists}
    columns = {name: filled(values) for name, values in select(connection, source, plain).items()}
    return columns | {name: _fetch_list(connection, source, name, *fields[name]) for name in lists}


def select(connection: Connection, source: str, expressions: dict[str, str]) -> Columns:
    """The value of each expression, masked where it is NULL."""
    if not expressions:
        return {}
    items = ", ".join(f"{sql} AS out{i}" for i, sql in enumerate(expressions.values()))
    result: Any = connection.execute(f"SELECT {items} FROM {source}").fetchnumpy()
    return dict(zip(expressions, result.values(), strict=True))


def filled(values: Any) -> np.ndarray:
    if not np.ma.is_masked(values):
        return np.asarray(values)
    empty: Any = None if values.dtype == object else np.nan
    return np.where(values.mask, empty, values.data)


def _cast(sql: str, kind: Any, exact: bool) -> str:
    if str(kind) == "JSON":  # values of mixed types
        return f"({sql} ->> '$')"
    if kind.id in _NATIVE:
        return sql
    return f"{sql}::{'DOUBLE' if kind.id in ('decimal', 'hugeint') and not exact else 'VARCHAR'}"


def _fetch_list(connection: Connection, source: str, name: str, sql: str, kind: Any) -> np.ndarray:
    """A column of lists as one array, with no Python object for each row."""
    shape: list[int] = []
    source = f"(SELECT {sql} AS item FROM {source})"
    while kind.id in ("list", "array"):
        sizes = select(connection, source, {"size": "coalesce(len(item), 0)"})["size"]
        shape = shape or [len(sizes)]
        shape.append(int(sizes.max(initial=0)))
        if (short := np.flatnonzero(sizes != shape[-1])).size:
            row = short[0] // (len(sizes) // shape[0]) + 1
            raise InputError(
                f"{name} has {sizes[short[0]]} values at row {row:,} but {shape[-1]} elsewhere: "
                "the lists in a column must have one length."
            )
        source, kind = f"(SELECT unnest(item) AS item FROM {source})", kind.children[0][1]
    return filled(select(connection, source, {name: _cast("item", kind, False)})[name]).reshape(shape)


def with_constants(table: Table, constants: dict[str, str]) -> Table:
    """`table` with more columns, each holding one value: the partitions that its folders are named after."""
    extra = {name: value for name, value in constants.items() if name not in table.columns}

    def fetch(request: Fetch) -> Columns:
        own = [name for name in request.names if name not in extra]
        columns = table.fetch(replace(request, names=own or table.columns[:1]))
        count = len(next(iter(columns.values())))
        for name in extra.keys() & request.names:
            number = extra[name].isdecimal() and len(extra[name]) < 19
            columns[name] = (
                np.full(count, int(extra[name])) if number else np.full(count, extra[name], object)
            )
        return columns

    return replace(table, columns=[*table.columns, *extra], fetch=fetch)
