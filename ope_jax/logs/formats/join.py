"""Candidates' probabilities from a second table, looked up for each row of the log."""

import re
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from ope_jax.core.errors import InputError, suggest
from ope_jax.logs.formats.database import connect
from ope_jax.logs.formats.files import blame
from ope_jax.logs.formats.sources import name_of, open_table, parts_of
from ope_jax.logs.formats.table import Columns, Request, Table, key, listing
from ope_jax.logs.formats.values import (
    Text,
    Values,
    as_text,
    comparable,
    identities,
    label,
    numbers,
    require_cells,
)
from ope_jax.logs.options import Options
from ope_jax.logs.schema.actions import positions

_TEMPLATE = re.compile(r"(.*)\{(.+)\}(.*)")


@dataclass(frozen=True)
class Level:
    """One key column, folded into the keys before it."""

    column: str
    values: Values  # its different values, in order
    combined: np.ndarray  # the combinations so far that occur, in order


@dataclass(frozen=True)
class Lookup:
    name: str
    levels: list[Level]
    rows: np.ndarray  # the row of each combination of all keys
    columns: Columns
    templates: list[str]  # such as "pos{position}": the log's `position` picks the column


def load_lookup(log: Table, options: Options) -> Lookup:
    shared = set(map(key, log.columns))
    name = name_of(options.join).replace("The table", "The joined table")
    parts = list(parts_of(options.join))
    if len(parts) != 1:
        raise InputError(f"{name} has {len(parts)} parts; join takes one file or frame.")
    with blame(name), closing(connect()) as connection, open_table(connection, parts[0], shared) as table:
        keys = [_find(column, table) for column in options.on] or [
            c for c in table.columns if key(c) in shared
        ]
        if not keys:
            raise InputError(f"It shares no column with the log; it has {listing(table.columns)}.")
        if clash := [column for column in table.columns if key(column) in shared and column not in keys]:
            raise InputError(f"{clash[0]!r} is in the log too. Add it to on, or rename it.")
        if len(set(map(key, table.columns))) < len(table.columns):
            raise InputError(f"Two of its columns have the same name: {listing(table.columns, 20)}.")
        columns = table.fetch(Request(table.columns, keys))
        if not len(columns[keys[0]]):
            raise InputError("It has no rows.")
        levels, rows = _index({column: columns.pop(column) for column in keys})
    chosen = [pattern for patterns in options.columns.values() for pattern in patterns or ()]
    return Lookup(
        name, levels, rows, columns, [pattern for pattern in chosen if _TEMPLATE.fullmatch(pattern)]
    )


def _find(column: str, table: Table) -> str:
    for own in table.columns:
        if key(own) == key(column):
            return own
    raise InputError(f"There is no column {column!r} to join on: {suggest(column, table.columns[:200])}")


def _row(index: int) -> str:
    return f"row {index + 1:,}"


def _index(keys: Columns) -> tuple[list[Level], np.ndarray]:
    levels, slot = [], np.zeros(1, np.int64)
    for column, cells in keys.items():
        ids = identities(cells, column, _row)
        _, first, codes = np.unique(comparable(ids), return_index=True, return_inverse=True)
        combined, slot = np.unique(slot * len(first) + codes, return_inverse=True)
        levels.append(Level(column, ids[first], combined))
    if len(combined) < len(slot):
        row = int(np.argmax(np.bincount(slot)[slot] > 1))
        raise InputError(
            f"{len(slot) - len(combined):,} rows repeat another's key, such as {_spell(keys, row)}. "
            "Each key needs one row."
        )
    return levels, np.argsort(slot)


def _spell(keys: Columns, row: int) -> str:
    return ", ".join(f"{column} {label(cells[row])}" for column, cells in keys.items())


def _search(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    found = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
    return np.where(known[found] == wanted, found, -1)


def _match(lookup: Lookup, keys: Columns, offset: int) -> np.ndarray:
    """The second table's row for each row of the log."""
    slot = np.zeros(1, np.int64)
    for level, (column, cells) in zip(lookup.levels, keys.items(), strict=True):
        ids = identities(cells, column, lambda row: _row(offset + row))
        if isinstance(ids, Text) or isinstance(level.values, Text):
            known, text = as_text(level.values), as_text(ids)
            place = dict(zip(known.labels[known.codes], range(len(known)), strict=True))
            codes = np.array([place.get(x, -1) for x in text.labels])[text.codes]
        else:
            codes = _search(level.values, ids)
        slot = _search(
            level.combined, np.where((codes < 0) | (slot < 0), -1, slot * len(level.values) + codes)
        )
    if (missing := np.flatnonzero(slot < 0)).size:
        raise InputError(
            f"{len(missing):,} rows have no match in {lookup.name}, the first being "
            f"{_row(offset + missing[0])} ({_spell(keys, missing[0])})."
        )
    return lookup.rows[slot]


def _pick(
    lookup: Lookup, template: re.Match[str], choices: np.ndarray, rows: np.ndarray, offset: int
) -> np.ndarray:
    """For each row of the log, the cell in the column that its value names."""
    text, names = as_text(choices), list(lookup.columns)
    found = positions([template[1] + x + template[3] for x in text.labels], names)
    rule = f"{lookup.name} has no column {template[0]} for it, only {listing(names)}"
    require_cells(found >= 0, text, template[2], lambda row: _row(offset + row), rule)
    with blame(lookup.name):
        grid = np.column_stack([numbers(lookup.columns[names[i]], names[i], _row) for i in found])
    return grid[rows, text.codes]


def joined(log: Table, lookup: Lookup) -> Table:
    """`log` with the second table's columns beside its own."""
    keys = [_find(level.column, log) for level in lookup.levels]
    templates = {name: match for name in lookup.templates if (match := _TEMPLATE.fullmatch(name))}
    pickers = {name: _find(match[2], log) for name, match in templates.items()}
    picked = [(key(match[1]), key(match[3])) for match in templates.values()]
    added = [
        c for c in lookup.columns if not any(key(c).startswith(a) and key(c).endswith(b) for a, b in picked)
    ]

    def fetch(request: Request) -> Columns:
        own = [name for name in request.names if name in log.columns]
        names = list(dict.fromkeys([*own, *keys, *pickers.values()]))
        columns = log.fetch(replace(request, names=names))
        offset = request.span.start if request.span else 0
        if not len(columns[keys[0]]):
            return dict.fromkeys(request.names, columns[keys[0]])
        rows = _match(lookup, {column: columns[column] for column in keys}, offset)
        for name in request.names:
            if name in templates:
                columns[name] = _pick(lookup, templates[name], columns[pickers[name]], rows, offset)
            elif name not in own:
                columns[name] = lookup.columns[name][rows]
        return columns

    return replace(log, columns=[*log.columns, *added, *templates], fetch=fetch)
