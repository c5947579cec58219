"""CSV files, as programs and spreadsheets save them. DuckDB parses; this finds the header and the numbers."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.database import Connection, filled, literal, location, select
from ope_jax.logs.formats.files import tidied
from ope_jax.logs.formats.table import Columns, Fetch, Table, key
from ope_jax.logs.formats.values import NUMBER

SEPARATORS = ",;\t|"
HEAD_LINES = 200
MAX_ROW_BYTES = 2**21

_WHOLE = r"-?(0|[1-9][0-9]{0,14})(\.0*)?"
_DECIMAL_COMMA = r"[-+]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?"
_THOUSANDS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
_POINT = r"[-+]?[0-9.,]*\.[0-9.,]+"


@contextmanager
def csv_table(connection: Connection, path: Path, name: str, anchors: Collection[str]) -> Iterator[Table]:
    """The table whose header is the first line that names one of `anchors`."""
    with path.open(encoding="utf-8-sig") as file:
        head = list(islice(iter(lambda: file.readline(MAX_ROW_BYTES), ""), HEAD_LINES))
    with tidied(path) as tidy:
        yield _table(connection, tidy, name, head, anchors)


def _table(connection: Connection, path: Path, name: str, head: list[str], anchors: Collection[str]) -> Table:
    line, separator = _find_header(head, anchors)
    header, *sample = _cells(head[line:], separator)
    place = {column: i for i, column in enumerate(header)}
    types = ", ".join(f"c{i}: 'VARCHAR'" for i in range(len(header)))
    source = (
        f"read_csv({location(path)}, auto_detect = false, header = true, skip = {line}, "
        f"columns = {{{types}}}, delim = {literal(separator)}, quote = '\"', escape = '\"', "
        f"compression = 'none', max_line_size = {MAX_ROW_BYTES}) "
        f"WHERE coalesce({', '.join(f'c{i}' for i in range(len(header)))}) IS NOT NULL"
    )

    def fetch(request: Fetch) -> Columns:
        seen = {n: [row[place[n]] for row in sample if any(row[place[n] :][:1])] for n in request.names}
        comma = _has_decimal_commas([x for n in seen if n not in request.ids for x in seen[n]], separator)
        number = f"{_DECIMAL_COMMA}|{_WHOLE}" if comma else NUMBER

        def sql(column: str, numeric: bool) -> str:
            return (_number if numeric else _text)(f"c{place[column]}", comma and column not in request.ids)

        numeric = {
            n: all(re.fullmatch(_WHOLE if n in request.ids else number, x) for x in seen[n]) for n in seen
        }
        columns = select(connection, source, {n: sql(n, numeric[n]) for n in seen})
        # The first lines can mislead: read again, as text, any column that they took for numbers wrongly.
        wrong = [n for n in seen if numeric[n] and not _holds(columns[n], n in request.ids)]
        columns |= select(connection, source, {n: sql(n, False) for n in wrong})
        return {column: filled(values) for column, values in columns.items()}

    return Table(name, [column for column in header if column], fetch)


def _cells(lines: list[str], separator: str) -> list[list[str]]:
    try:
        return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)]
    except csv.Error as error:
        raise InputError(f"It cannot be read as CSV: {error}.") from None


def _find_header(head: list[str], anchors: Collection[str]) -> tuple[int, str]:
    """The line and separator that give the most names, among those that give an anchor if any does."""

    def rank(choice: tuple[int, str]) -> tuple[bool, int]:
        names = [cell for cell in _cells(head[choice[0] :][:1], choice[1])[0] if cell]
        words = [cell for cell in names if re.search(r"[^\W\d_]", cell)]
        return any(key(word) in anchors for word in words), len(words)

    return max(((line, mark) for line in range(min(len(head), 50)) for mark in SEPARATORS), key=rank)


def _has_decimal_commas(cells: list[str], separator: str) -> bool:
    """Whether 1,234 is a fraction. Where the file does not show it, such a cell stays text and is refused."""
    commas = [cell for cell in cells if re.fullmatch(_DECIMAL_COMMA, cell)]
    if not all(re.fullmatch(_THOUSANDS, cell) for cell in commas):
        return True
    return bool(commas) and separator == ";" and not any(re.fullmatch(_POINT, cell) for cell in cells)


def _number(cell: str, comma: bool) -> str:
    spelt = f"translate({cell}, ',.', '.x')" if comma else cell
    return f"try_cast(coalesce({spelt}, 'nan') AS DOUBLE)"


def _text(cell: str, comma: bool) -> str:
    if not comma:
        return cell
    return (
        f"CASE WHEN regexp_full_match(trim({cell}), '{_DECIMAL_COMMA}') THEN replace({cell}, ',', '.') "
        f"WHEN regexp_full_match(trim({cell}), '{_POINT}') THEN {cell} || ', in a file with decimal commas' "
        f"ELSE {cell} END"
    )


def _holds(values: np.ndarray, ids: bool) -> bool:
    """Whether reading a column as float64 lost nothing."""
    if np.ma.is_masked(values):
        return False
    if not ids or not len(values):
        return True
    return bool(values.min() > -(2**53) and values.max() < 2**53 and (values == np.rint(values)).all())
