"""One pass over a source: its tables, in pieces, as checked rows."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ope_jax.core.checks import Place
from ope_jax.core.errors import InputError
from ope_jax.logs.formats.database import Connection, with_constants
from ope_jax.logs.formats.files import blame
from ope_jax.logs.formats.join import Lookup, joined, load_lookup
from ope_jax.logs.formats.sources import name_of, open_table, parts_of
from ope_jax.logs.formats.table import FILE_COLUMN, Fetch, Table, is_rllib, key, listing
from ope_jax.logs.formats.values import one_a_row, times
from ope_jax.logs.options import Options
from ope_jax.logs.schema.layout import Layout, find_layout, matching
from ope_jax.logs.schema.names import ASKED, ENDS, GROUPS, IDS, PROPENSITIES, how_to_map
from ope_jax.logs.schema.period import Period, find_period
from ope_jax.logs.schema.profile import Profile
from ope_jax.logs.schema.rows import Rows, parse, row_place, size
from ope_jax.logs.schema.schema import Schema, make_schema
from ope_jax.logs.schema.seams import Seams, suspected_time

PIECE_VALUES = 2**23  # wide rows make shorter pieces
# A format's own choice of a column gives way to the user's choice of any of these.
RIVALS = {"behavior_prob": set(PROPENSITIES), "next_observation": {"observation", "next_observation"}}


@dataclass
class Scanner:
    source: Any
    options: Options
    piece_rows: int | None = None  # None: each table whole
    layout: Layout | None = None
    lookup: Lookup | None = None
    notes: tuple[str, ...] = ()
    period: Period | None = None

    def pieces(self, profile: Profile | None = None) -> Iterator[Rows]:
        """Checked rows in the order of the source, each piece added to `profile` first."""
        anchors = {"reward", "rewards", *map(key, self.options.columns.get("reward") or ())}
        seams = profile.seams if profile else Seams()
        by_file = any(FILE_COLUMN in (own or ()) for own in self.options.columns.values())
        with closing(Connection()) as connection:
            if self.options.windowed and self.period is None:
                self.period = find_period(self.options, self._logged_times(connection, anchors))
            for part in parts_of(self.source):
                with blame(part.name), open_table(connection, part, anchors) as table:
                    named = with_constants(table, {FILE_COLUMN: part.name}) if by_file else table
                    for rows in self._read(self._joined(named), profile):
                        yield seams.mark(
                            rows, part.name if part.among_files else None, is_rllib(table.columns)
                        )
                        del rows  # before the next piece is read

    def _times(self, table: Table) -> np.ndarray:
        pattern = (self.options.columns["time"] or "")[0]
        if not (names := matching(pattern, table.columns, False)[:1]):
            raise InputError(
                f"A window needs the column {pattern!r}. Name another with {how_to_map('time', 'NAME')}."
            )
        return times(one_a_row(table.fetch(Fetch(names, labels=names))[names[0]], pattern))

    def _logged_times(self, connection: Connection, anchors: set[str]) -> tuple[float, float]:
        """The earliest and the latest. Cells that hold no time are refused later, with their place."""
        first, last = np.inf, -np.inf
        for part in parts_of(self.source):
            with blame(part.name), open_table(connection, part, anchors) as table:
                found = self._times(table).astype(float)
            first, last = np.fmin.reduce(found, initial=first), np.fmax.reduce(found, initial=last)
        return first, last

    def _wanted_rows(self, table: Table, layout: Layout) -> np.ndarray | None:
        """Where each row stands alone, those outside the window are not even checked. None: all of them."""
        if self.period is None or layout.parts.keys() & {"episode", "step", *ENDS}:
            return None
        time = self._times(table)
        return np.flatnonzero(self.period.holds(time) | np.isnan(time))

    def schema(self, profile: Profile) -> Schema:
        with blame(name_of(self.source)):
            if not profile.rows and self.period and np.isfinite(self.period.logged).all():
                raise self.period.empty()
            if not profile.rows or self.layout is None:
                raise InputError("The log is empty: it has no rows.")
            return make_schema(profile, self.layout, self.options, self.notes, self.period)

    def _joined(self, table: Table) -> Table:
        if self.options.join is None:
            return table
        self.lookup = self.lookup or load_lookup(table, self.options)
        return joined(table, self.lookup)

    def _read(self, table: Table, profile: Profile | None) -> Iterator[Rows]:
        self.notes += tuple(note for note in table.notes if note not in self.notes)
        chosen = {key(name) for name in self.options.columns}
        usual = {
            role: own
            for role, own in table.defaults.get("columns", {}).items()
            if not chosen & RIVALS.get(role, {role})
        }
        layout = find_layout(table.columns, usual | dict(self.options.columns))
        if (wanted := self._wanted_rows(table, layout)) is not None and not len(wanted):
            return  # an old file, which may well lack a new candidate's column
        if self.layout is None:
            self.layout = replace(layout, suspect=suspected_time(table, layout))
            unset = {
                name: value
                for name, value in table.defaults.items()
                if name != "columns" and not getattr(self.options, name)
            }
            self.options = replace(self.options, **unset)
        own, parts = _own_names(self.layout, layout), self.layout.parts
        suspect = (
            [self.layout.suspect] * (self.layout.suspect in table.columns) if self.layout.suspect else []
        )
        choices = [role for role in parts if role.startswith("choice:")]
        ids, labels = (
            [own[name] for role in roles if role in parts for name in parts[role].columns]
            for roles in (IDS, (*GROUPS, *ASKED, "time", *choices))
        )
        request = Fetch([*own.values(), *suspect], ids, set(labels))
        for span in self._spans(table, request):
            fetched = table.fetch(replace(request, span=span))
            columns = {name: fetched.pop(spelt) for name, spelt in own.items()}
            place, start = (
                row_place(columns, self.layout, span.start if span else 0),
                span.start if span else 0,
            )
            if wanted is not None:
                at = wanted[(wanted >= start) & (wanted < start + len(next(iter(columns.values()))))] - start
                columns, place = {name: x[at] for name, x in columns.items()}, _among(place, at)
            if len(next(iter(columns.values()))):
                rows = parse(columns, self.layout, place)
                if profile is not None:
                    profile.add(rows, self.layout, place, table.name)
                if self.layout.suspect:
                    stamps = fetched.pop(suspect[0]) if suspect else np.full(size(rows), np.nan)
                    rows["suspected_time"] = (
                        times(stamps).astype(float) if stamps.ndim == 1 else np.zeros(size(rows))
                    )
                del columns, place
                yield rows
                del rows  # before the next piece is read

    def _spans(self, table: Table, request: Fetch) -> list[range | None]:
        if self.piece_rows is None or table.rows is None or table.rows <= min(self.piece_rows, 1000):
            return [None]
        first = table.fetch(replace(request, span=range(1)))
        width = sum(math.prod(column.shape[1:]) for column in first.values())
        length = max(1, min(self.piece_rows, PIECE_VALUES // width))
        return [range(start, start + length) for start in range(0, table.rows, length)]


def _among(place: Place, rows: np.ndarray) -> Place:
    return lambda row: place(int(rows[row]))


def _own_names(first: Layout, this: Layout) -> dict[str, str]:
    """How this table spells each column of the first table."""
    spelt = {key(column): column for column in this.columns}
    wanted = {key(column): column for column in first.columns}
    if spelt.keys() != wanted.keys():
        differ = [(spelt | wanted)[name] for name in sorted(spelt.keys() ^ wanted.keys())]
        raise InputError(f"Its columns differ from those of the first part of the log: {listing(differ)}.")
    own = set(this.columns)
    return {column: column if column in own else spelt[key(column)] for column in first.columns}
