"""What a log shows of where its episodes begin and end, besides ids and flags. Gathered as its rows come in."""

import re
from dataclasses import dataclass, field

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.table import Table, key
from ope_jax.logs.formats.values import Text, as_text, comparable, is_empty, label, run_starts, spelt_out
from ope_jax.logs.schema.layout import Layout
from ope_jax.logs.schema.names import ENDS
from ope_jax.logs.schema.rows import Rows, concatenate, size, take

_STAMP = r"(.*_)?(ts|time_?stamp|date_?time)|(event|unix|epoch)_?time|(created|logged|occurred)_at|date"
CHAINED, CHANGING = 0.8, 0.5  # the shares of rows that mark a table as one run of transitions


def suspected_time(table: Table, layout: Layout) -> str | None:
    """An unused column that could show the rows of an episode to be out of order."""
    if "episode" not in layout.parts or {"step", "time"} & {*layout.parts} or "time" in layout.declined:
        return None
    named = [column for column in layout.unused if re.fullmatch(_STAMP, key(column))]
    return next(iter(named + [column for column in layout.unused if column in table.dates]), None)


def jumps(rows: Rows, role: str = "next_observation") -> np.ndarray:
    """[rows - 1] where a row's observation is not what the row before gave as its `role`. An empty cell fits any."""
    found = np.zeros(size(rows) - 1, bool)
    for name in (name for name in rows if name.startswith("observation/")):
        before, after = rows[name.replace("observation", role)][:-1], rows[name][1:]
        if isinstance(before, Text) != isinstance(after, Text):
            continue  # a column of numbers with something else where an episode ends
        if len(found) and (before := spelt_out(before)).shape == (after := spelt_out(after)).shape:
            unlike = np.flatnonzero((before != after).reshape(len(found), -1).any(1))
            before, after = (
                x[unlike].reshape(len(unlike), x[0].size if x.ndim > 1 else 1) for x in (before, after)
            )
            close = before.dtype.kind == "f" and np.isclose(before, after, 1e-4, 1e-6).all(1)
            found[unlike] |= ~(close | is_empty(before[:, 0]))
    return found


def ended(rows: Rows) -> np.ndarray:
    """[rows] flagged as an episode's last."""
    return rows.get("truncated", np.zeros(size(rows), bool)) | rows.get("terminated", False)


@dataclass
class Seams:
    """One pass over a log. It adds the roles "begins" (for rows with no ids), "file" and "opens_file"."""

    last: Rows | None = None  # the row before
    rows: int = 0
    # Among rows with neither id nor step:
    jumped: list[int] = field(
        default_factory=list
    )  # a few of the unflagged rows that do not lead to the next
    unflagged: int = 0
    broken: int = 0
    changed: int = 0
    terminal: np.ndarray = field(default_factory=lambda: np.zeros((2, 2), int))  # this row by the row before
    last_end: int = -1
    cut_lengths: set[int] = field(default_factory=set)  # two, at most, of the truncated episodes' lengths
    # Among files:
    files: list[str] = field(default_factory=list)
    first: Rows | None = None  # the last file's first row
    lost: bool = False  # RLlib's: a file ends in mid-episode, and the next does not go on with it

    def mark(self, rows: Rows, file: str | None, rllib: bool) -> Rows:
        """`file` names the one that the rows are from, if the log has several."""
        if "episode" not in rows and "step" not in rows:
            rows = rows | self._by_order(rows)
        elif "episode" in rows and file:
            rows = rows | self._by_file(rows, file, rllib)
        self.last, self.rows = take(rows, np.array([-1])), self.rows + size(rows)
        return rows

    def _by_order(self, rows: Rows) -> Rows:
        if "terminated" in rows:
            before = np.append(self.last["terminated"] if self.last else False, rows["terminated"][:-1])
            self.terminal += np.bincount(2 * before + rows["terminated"], minlength=4).reshape(2, 2)
            ends = np.flatnonzero(ended(rows))
            lengths = np.diff(self.rows + ends, prepend=self.last_end)[rows["truncated"][ends]]
            self.cut_lengths = set(sorted({*self.cut_lengths, *lengths[:1000].tolist()})[:2])
            self.last_end = self.rows + int(ends[-1]) if len(ends) else self.last_end
        if "next_observation/0" not in rows:
            return {}
        first = take(rows, slice(1))
        seam = concatenate([{role: (self.last or first)[role] for role in rows}, first])
        going = ~np.append(self.last is None or ended(self.last), ended(rows)[:-1])
        begins = going & np.append(jumps(seam), jumps(rows))
        self.jumped = (self.jumped + (self.rows + np.flatnonzero(begins)[:3]).tolist())[:3]
        self.unflagged, self.broken = self.unflagged + int(going.sum()), self.broken + int(begins.sum())
        self.changed += int(jumps(rows, "observation").sum()) if "truncated" not in rows else 0
        return {"begins": begins} if "truncated" in rows else {}

    def _by_file(self, rows: Rows, file: str, rllib: bool) -> Rows:
        number, opens = np.full(size(rows), len(self.files), np.int32), np.zeros(size(rows), bool)
        if file not in self.files[-1:]:
            first, same_start = (
                take(rows, np.array([0])),
                self.first is not None and _id(self.first, 0) == _id(rows, 0),
            )
            goes_on = self.last is not None and _id(self.last, 0) == _id(rows, 0) and not same_start
            if (
                rllib
                and self.first
                and all(
                    np.array_equal(spelt_out(x), spelt_out(self.first[role])) for role, x in first.items()
                )
                and self.rows > len(self.files)
            ):
                raise InputError(
                    f"It repeats the rows of {self.files[-1]}, as RLlib's files do unless "
                    "output_max_rows_per_file is set. Read only the last file of each worker."
                )
            if rllib and "step" not in rows and self.last is not None and not ended(self.last)[0]:
                self.lost |= _id(self.last, 0) not in as_text(rows["episode"]).labels
            self.files, self.first, opens[0] = [*self.files, file], first, not goes_on
            number += 1
        if (
            self.last is not None and "file" in self.last and not opens[0]
        ):  # the episode that runs across the seam
            run = run_starts(comparable(rows["episode"]))[1:2].min(initial=size(rows))
            number[: run * (_id(rows, 0) == _id(self.last, 0))] = self.last["file"]
        if "step" in rows or "time" in rows:
            return {}
        return {"opens_file": opens} if rllib else {"file": number}

    def check(self, layout: Layout) -> None:
        """Refuse a log without ids whose rows contradict its flags."""
        order = "Give each episode an id, and each row a step or a time"
        if not layout.parts.keys() & ENDS:
            if (
                self.unflagged > 10
                and self.broken < (1 - CHAINED) * self.unflagged
                and self.changed > CHANGING * self.unflagged
            ):
                raise InputError(
                    f"Each row's {layout.title('next_observation')} is the next row's observation, but nothing "
                    f"says where episodes end. {order}, or add end flags. If each row is an episode, set "
                    "next_observation to none."
                )
        elif self.broken > max(self.unflagged / 2, 1):
            raise InputError(
                f"{layout.title('next_observation')} is not the next row's observation at row {self.jumped[0]:,} and "
                f"{self.broken - 1:,} more, so the rows are not in order. {order}. If they are, set "
                "next_observation to none."
            )
        (_, fresh), (_, repeated) = self.terminal / np.maximum(self.terminal.sum(1, keepdims=True), 1)
        if len(self.cut_lengths) > 1 and self.terminal[1, 1] > 1 and repeated > max(0.5, 3 * fresh):
            flag = "terminated" if "terminated" in layout.parts else "done"
            raise InputError(
                f"{layout.title(flag)} is true on {self.terminal[1, 1]:,} rows that follow another such row, and the "
                f"time limit does not count from them: it seems to mark a goal, not an end. Set {flag} to none to run "
                "each episode to its time limit, or drop the rows after its first goal."
            )


def _id(rows: Rows, row: int) -> str:
    return label(spelt_out(rows["episode"][row : row + 1])[0])
