"""Candidates' probabilities from a second table, looked up for each row of the log."""

import re
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ope_jax.core.errors import InputError, suggest
from ope_jax.logs.formats.database import Connection, select
from ope_jax.logs.formats.files import blame
from ope_jax.logs.formats.sources import name_of, open_table, parts_of
from ope_jax.logs.formats.table import Columns, Fetch, Table, key, listing
from ope_jax.logs.formats.values import (
    Text,
    Values,
    as_text,
    identities,
    label,
    numbers,
    require_cells,
    spelt_out,
)
from ope_jax.logs.options import Options
from ope_jax.logs.schema.actions import positions

_TEMPLATE = re.compile(r"(.*)\{(.+)\}(.*)")


@dataclass(frozen=True)
class Lookup:
    name: str
    keys: dict[str, Values]
    columns: list[str]
    fetch: Callable[[tuple[str, ...]], Columns]  # only what is used is read, and once
    templates: list[str]  # such as "pos{position}": the log's `position` picks the column


def load_lookup(log: Table, options: Options) -> Lookup:
    shared = set(map(key, log.columns))
    name = name_of(options.join).replace("The table", "The joined table")
    parts = list(parts_of(options.join))
    if len(parts) != 1:
        raise InputError(f"{name} has {len(parts)} parts; join takes one file or frame.")
    with blame(name), closing(Connection()) as connection, open_table(connection, parts[0], shared) as table:
        keys = [_find(column, table) for column in options.on] or [
            c for c in table.columns if key(c) in shared
        ]
        if not keys:
            raise InputError(f"It shares no column with the log; it has {listing(table.columns)}.")
        if clash := [column for column in table.columns if key(column) in shared and column not in keys]:
            raise InputError(f"{clash[0]!r} is in the log too. Add it to on, or rename it.")
        if len(set(map(key, table.columns))) < len(table.columns):
            raise InputError(f"Two of its columns have the same name: {listing(table.columns, 20)}.")
        columns = table.fetch(Fetch(keys, keys))
        if not len(columns[keys[0]]):
            raise InputError("It has no rows.")
        ids = {column: identities(columns.pop(column), column, _row) for column in keys}
        _refuse_repeats(connection, ids)
        others = [column for column in table.columns if column not in keys]

    @cache
    def fetch(names: tuple[str, ...]) -> Columns:
        with (
            blame(name),
            closing(Connection()) as connection,
            open_table(connection, parts[0], shared) as table,
        ):
            return table.fetch(Fetch(names, labels=names)) if names else {}

    chosen = [pattern for patterns in options.columns.values() for pattern in patterns or ()]
    return Lookup(name, ids, others, fetch, [pattern for pattern in chosen if _TEMPLATE.fullmatch(pattern)])


def _find(column: str, table: Table) -> str:
    for own in table.columns:
        if key(own) == key(column):
            return own
    raise InputError(f"There is no column {column!r} to join on: {suggest(column, table.columns[:200])}")


def _row(index: int) -> str:
    return f"row {index + 1:,}"


def _numbered(keys: Iterable[Values]) -> Columns:
    """As DuckDB takes them: columns k0, k1, ... and the row."""
    columns = {f"k{i}": np.ascontiguousarray(spelt_out(ids)) for i, ids in enumerate(keys)}
    return columns | {"row": np.arange(len(columns["k0"]))}


def _refuse_repeats(connection: Connection, keys: dict[str, Values]) -> None:
    connection.register("keys", columns := _numbered(keys.values()))
    repeats = (
        f"SELECT min(row) AS row, count(*) - 1 AS more FROM keys GROUP BY {', '.join(list(columns)[:-1])}"
    )
    row, count = connection.execute(f"SELECT min(row), sum(more) FROM ({repeats}) WHERE more > 0").fetchall()[
        0
    ]
    if count:
        raise InputError(
            f"{count:,} rows repeat another's key, such as {_spell(keys, row)}. Each key needs one row."
        )


def _spell(keys: dict[str, Values], row: int) -> str:
    return ", ".join(f"{column} {label(spelt_out(ids[row : row + 1])[0])}" for column, ids in keys.items())


def _match(lookup: Lookup, cells: Columns, offset: int) -> np.ndarray:
    """The second table's row for each row of the log."""
    keys = {column: identities(x, column, lambda row: _row(offset + row)) for column, x in cells.items()}
    pairs: list[Any] = list(zip(keys.values(), lookup.keys.values(), strict=True))
    pairs = [tuple(map(as_text, pair)) if any(isinstance(x, Text) for x in pair) else pair for pair in pairs]
    with closing(Connection()) as connection:
        for name, side in zip(("log", "lookup"), zip(*pairs, strict=True), strict=True):
            connection.register(name, _numbered(side))
        source = f"log LEFT JOIN lookup USING ({', '.join(f'k{i}' for i in range(len(pairs)))})"
        found = select(connection, source, {"own": "log.row", "other": "coalesce(lookup.row, -1)"})
    rows = np.empty_like(found["own"])
    rows[found["own"]] = found["other"]
    if (missing := np.flatnonzero(rows < 0)).size:
        raise InputError(
            f"{len(missing):,} rows have no match in {lookup.name}, the first being "
            f"{_row(offset + missing[0])} ({_spell(keys, missing[0])})."
        )
    return rows


def _pick(
    lookup: Lookup, template: re.Match[str], choices: np.ndarray, rows: np.ndarray, offset: int
) -> np.ndarray:
    """For each row of the log, the cell in the column that its value names."""
    text, names = as_text(choices), list(lookup.columns)
    found = positions([template[1] + x + template[3] for x in text.labels], names)
    rule = f"{lookup.name} has no column {template[0]} for it, only {listing(names)}"
    require_cells(found >= 0, text, template[2], lambda row: _row(offset + row), rule)
    columns = lookup.fetch(tuple(names[i] for i in found))
    with blame(lookup.name):
        grid = np.column_stack([numbers(columns[names[i]], names[i], _row) for i in found])
    return grid[rows, text.codes]


def joined(log: Table, lookup: Lookup) -> Table:
    """`log` with the second table's columns beside its own."""
    keys = [_find(column, log) for column in lookup.keys]
    templates = {name: match for name in lookup.templates if (match := _TEMPLATE.fullmatch(name))}
    pickers = {name: _find(match[2], log) for name, match in templates.items()}
    picked = [(key(match[1]), key(match[3])) for match in templates.values()]
    added = [
        c for c in lookup.columns if not any(key(c).startswith(a) and key(c).endswith(b) for a, b in picked)
    ]

    def fetch(request: Fetch) -> Columns:
        own = [name for name in request.names if name in log.columns]
        names = list(dict.fromkeys([*own, *keys, *pickers.values()]))
        columns = log.fetch(replace(request, names=names, labels=[*request.labels, *keys]))
        offset = request.span.start if request.span else 0
        if not len(columns[keys[0]]):
            return dict.fromkeys(request.names, columns[keys[0]])
        rows = _match(lookup, {column: columns[column] for column in keys}, offset)
        others = lookup.fetch(
            tuple(name for name in request.names if name not in own and name not in templates)
        )
        for name in request.names:
            if name in templates:
                columns[name] = _pick(lookup, templates[name], columns[pickers[name]], rows, offset)
            elif name not in own:
                columns[name] = others[name][rows]
        return columns

    return replace(log, columns=[*log.columns, *added, *templates], fetch=fetch)
