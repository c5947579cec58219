"""JSON lines, or a JSON array, of records. Text stays text, and only the fields that are asked for are parsed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.database import Connection, fetch_fields, fields_of, identifier, literal, location
from ope_jax.logs.formats.files import MAX_LINE_BYTES
from ope_jax.logs.formats.table import MAX_DEPTH, Columns, Fetch, Table

Structure: TypeAlias = (
    Any  # as DuckDB describes JSON: a type's name, a list of one structure, or a dict of them
)


def records_table(connection: Connection, path: Path, name: str) -> Table:
    longest = min(MAX_LINE_BYTES, max(2**20, 2 * path.stat().st_size))
    file = f"{location(path)}, format = 'auto', maximum_object_size = {longest}"
    one_of_each = (
        f"SELECT any_value(json) AS json FROM read_json_objects({file}) GROUP BY json_structure(json)"
    )
    described = connection.execute(f"SELECT json_group_structure(json) FROM ({one_of_each})").fetchall()[0][0]
    structure = json.loads(described or "null")
    if not isinstance(structure, dict):
        raise InputError("It does not hold records: expected one JSON object for each row.")
    leaves = {".".join(keys): (keys, kind) for keys, kind in _leaves(structure, ())}

    def fetch(request: Fetch) -> Columns:
        wanted: dict[str, Any] = {}
        for column in request.names:
            (*parents, last), kind = leaves[column]
            branch = wanted
            for parent in parents:
                branch = branch.setdefault(parent, {})
            # A whole number past 64 bits would be rounded.
            branch[last] = "VARCHAR" if column in request.ids and kind not in ("UBIGINT", "BIGINT") else kind
        types = ", ".join(f"{literal(top)}: {literal(_sql_type(kind))}" for top, kind in wanted.items())
        source = f"read_json({file}, records = true, columns = {{{types}}})"
        if any(isinstance(leaves[column][1], list) for column in request.names):  # each takes a query or two
            connection.execute(f"CREATE OR REPLACE TEMP TABLE records AS FROM {source}")
            source = "records"
        return fetch_fields(connection, source, fields_of(connection, source), request)

    return Table(name, list(leaves), fetch)


def _leaves(
    structure: dict[str, Structure], keys: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Structure]]:
    if len(keys) > MAX_DEPTH:
        raise InputError(f"Column {keys[0]!r} is nested more than {MAX_DEPTH} deep.")
    for key, kind in structure.items():
        if isinstance(kind, dict):
            yield from _leaves(kind, (*keys, key))
        elif key:
            yield (*keys, key), kind


def _sql_type(kind: Structure) -> str:
    if isinstance(kind, dict):
        return f"STRUCT({', '.join(f'{identifier(key)} {_sql_type(inner)}' for key, inner in kind.items())})"
    if isinstance(kind, list):
        return f"{_sql_type(kind[0])}[]"
    return "VARCHAR" if kind in ("NULL", "JSON") else str(kind)
