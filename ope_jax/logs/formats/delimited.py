"""CSV files, as programs and spreadsheets save them. DuckDB parses; this finds the header and the numbers."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.database import Connection, literal, location, select
from ope_jax.logs.formats.files import tidied
from ope_jax.logs.formats.table import Columns, Fetch, Table, filled, key
from ope_jax.logs.formats.values import NUMBER, is_whole

SEPARATORS = ",;\t|"
HEAD_LINES = 200
MAX_ROW_BYTES = 2**21

_WHOLE = r"-?[0-9]+(\.0*)?"
_DECIMAL_COMMA = r"[-+]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?"
_THOUSANDS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T].*)?"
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

    marks = _marks(path, line + 1)
    if b'"' in marks:
        _refuse_swallowed_rows(connection, source, header, separator)

    def seen_in(column: str) -> list[str]:
        return [row[place[column]] for row in sample if any(row[place[column] :][:1])]

    def fetch(request: Fetch) -> Columns:
        seen = {column: seen_in(column) for column in request.names}
        # Among commas as separators, a quoted "0,1" may well be a label.
        telling = [n for n in seen if n not in request.ids and not (separator == "," and n in request.labels)]
        comma = _has_decimal_commas([x for n in telling for x in seen[n]], separator)
        number = f"{_DECIMAL_COMMA}|{_WHOLE}" if comma else NUMBER
        whole = {n for n in seen if all(re.fullmatch(_WHOLE, x) for x in seen[n])}
        numeric = whole | {
            n for n in seen if n not in request.ids and all(re.fullmatch(number, x) for x in seen[n])
        }

        def sql(column: str, numeric: bool) -> str:
            cell, commas = f"c{place[column]}", comma and column not in request.ids
            exact = column in whole and (column in request.ids or column in request.labels)
            return _number(cell, commas, exact, b"_" in marks) if numeric else _text(cell, commas)

        columns = select(connection, source, {n: sql(n, n in numeric) for n in seen})
        # The first lines can mislead: read again, as text, any column that they took for numbers wrongly.
        wrong = [
            n
            for n in numeric
            if np.ma.is_masked(columns[n]) or (n in request.ids and not is_whole(columns[n]))
        ]
        columns |= select(connection, source, {n: sql(n, False) for n in wrong})
        return {column: filled(values) for column, values in columns.items()}

    dates = [column for column in header if any(re.fullmatch(_DATE, x) for x in seen_in(column)[:1])]
    return Table(name, [column for column in header if column], fetch, dates=dates)


def _marks(path: Path, skipped: int) -> set[bytes]:
    """Which of the characters that need a closer look are in the file, below its first lines."""
    with path.open("rb") as file:
        for _ in range(skipped):
            if b"\r" in file.readline(MAX_ROW_BYTES).rstrip():  # so that was not one line
                file.seek(0)
                break
        blocks = iter(lambda: file.read(2**20), b"")
        return {mark for block in blocks for mark in (b'"', b"_") if mark in block}


def _refuse_swallowed_rows(connection: Connection, source: str, header: list[str], separator: str) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    cases = " ".join(
        f"WHEN contains(c{i}, chr(10)) AND len(string_split(c{i}, {literal(separator)})) - 1 >= "
        f"{max(len(header) - 1, 1)} * (len(string_split(c{i}, chr(10))) - 1) THEN [{literal(column)}, left(c{i}, 60)]"
        for i, column in enumerate(header)
    )
    query = f"FROM (SELECT CASE {cases} END AS found FROM {source}) WHERE found IS NOT NULL LIMIT 1"
    for ((column, start),) in connection.execute(query).fetchall():
        raise InputError(
            f"A quote in column {column!r} opens a cell that swallows whole rows: {start!r}. "
            'Remove it, or write it as """".'
        )


def _cells(lines: list[str], separator: str) -> list[list[str]]:
    usual = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)]
    except csv.Error as error:
        raise InputError(f"It cannot be read as CSV: {error}.") from None
    finally:
        csv.field_size_limit(usual)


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


def _number(cell: str, comma: bool, exact: bool, underscores: bool) -> str:
    """NULL if it is none; or, if `exact`, if the number would not tell 7 from 07, or 2^60 from its neighbour."""
    spelt = f"translate({cell}, ',.', '.x')" if comma else cell
    number = f"try_cast(coalesce({spelt}, 'nan') AS DOUBLE)"
    refusals = f"WHEN contains({cell}, '_') THEN NULL " * underscores  # DuckDB reads 1_2 as 12
    if exact:
        tests = (
            "strlen({0}) > 15",
            "prefix({0}, '0')",
            "prefix({0}, '+')",
            "contains({0}, 'e')",
            "contains({0}, 'E')",
        )
        odd = " OR ".join(tests).format(cell)
        refusals += f"WHEN strlen({cell}) > 1 AND ({odd}) AND NOT contains({spelt}, '.') THEN NULL "
    return f"CASE {refusals}ELSE {number} END" if refusals else number


def _text(cell: str, comma: bool) -> str:
    if not comma:
        return cell
    return (
        f"CASE WHEN regexp_full_match(trim({cell}), '{_DECIMAL_COMMA}') THEN replace({cell}, ',', '.') "
        f"WHEN regexp_full_match(trim({cell}), '{_POINT}') THEN {cell} || ', in a file with decimal commas' "
        f"ELSE {cell} END"
    )
