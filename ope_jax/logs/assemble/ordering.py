"""From rows in any order to whole episodes, one after another."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ope_jax.core.checks import Place
from ope_jax.core.errors import InputError
from ope_jax.core.steps import spans
from ope_jax.logs.formats.table import FILE_COLUMN, listing
from ope_jax.logs.formats.values import comparable, label, run_starts, spelt_out
from ope_jax.logs.schema.layout import Layout
from ope_jax.logs.schema.names import how_to_map
from ope_jax.logs.schema.rows import Rows, gather, size, take
from ope_jax.logs.schema.seams import ended, jumps


@dataclass(frozen=True)
class Grouped:
    rows: Rows
    starts: np.ndarray  # [N]
    lengths: np.ndarray  # [N]
    ids: np.ndarray  # [N] from the log, or else counted from 0

    @property
    def lasts(self) -> np.ndarray:
        return self.starts + self.lengths - 1

    @property
    def place(self) -> Place:
        def name(row: int) -> str:
            if not self.rows.keys() & {"episode", "step", "truncated"}:
                return f"row {self.ids[row] + 1:,} of those used"
            episode = np.searchsorted(self.starts, row, "right") - 1
            step = self.rows["step"][row] if "step" in self.rows else row - self.starts[episode]
            return f"episode {label(self.ids[episode])}, step {step}"

        return name

    def within(self, marks: np.ndarray) -> np.ndarray:
        """The marked rows, of all but the log's last, that have another of their episode after them."""
        marks = marks.copy()
        marks[self.lasts[:-1]] = False
        return np.flatnonzero(marks)

    def refuse_within(self, marks: np.ndarray, cause: Callable[[str], str], advice: str) -> None:
        if len(rows := self.within(marks)):
            more = f" (and {len(rows) - 1:,} more such rows)" * (len(rows) > 1)
            raise InputError(f"{cause(self.place(int(rows[0])))}{more}. {advice}")

    def keep(self, wanted: np.ndarray) -> "Grouped":
        lengths = self.lengths[wanted]
        rows = take(self.rows, spans(self.starts[wanted], lengths))
        return Grouped(rows, np.cumsum(lengths) - lengths, lengths, self.ids[wanted])


@dataclass
class Count:
    """Episodes of one kind, over the whole log."""

    episodes: int = 0
    steps: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, grouped: Grouped, which: np.ndarray, rows: np.ndarray) -> None:
        self.episodes += int(np.count_nonzero(which))
        self.steps += int(grouped.lengths[which].sum())
        self.examples += [grouped.place(row) for row in rows[which][: 3 - len(self.examples)]]

    def __str__(self) -> str:
        return "; ".join(self.examples) + ("; ..." if self.episodes > len(self.examples) else "")


def episode_starts(rows: Rows) -> np.ndarray:
    """Where each episode begins, in rows that are in order."""
    if "episode" in rows:
        return run_starts(comparable(rows["episode"]))
    if "step" not in rows and "truncated" not in rows:
        return np.arange(size(rows))
    begins = np.zeros(size(rows), bool)
    begins[0] = True
    if "step" in rows:
        begins[1:] = rows["step"][1:] <= rows["step"][:-1]
    else:
        begins[1:] = ended(rows)[:-1]
        begins |= rows.get("begins", False)
        begins &= ~rows.get("closing", np.False_) | (np.arange(len(begins)) == 0)
        begins[1:] |= rows["closing"][:-1] if "closing" in rows else False
    return np.flatnonzero(begins)


def group(rows: Rows, before: int, layout: Layout) -> Grouped:
    """Episodes in the order of their ids, each in the order of its steps, after `before` others."""
    starts = episode_starts(rows)
    broken = _broken_steps(rows, starts)
    if "episode" in rows:
        heads = comparable(rows["episode"])[starts]
        if len(broken) or (heads[1:] < heads[:-1]).any():
            rows = gather(rows, _order(rows, starts, len(broken) > 0))
            starts = episode_starts(rows)
            broken = _broken_steps(rows, starts)
    ids = spelt_out(rows["episode"][starts]) if "episode" in rows else before + np.arange(len(starts))
    grouped = Grouped(rows, starts, np.diff(starts, append=size(rows)), ids)
    if len(broken):
        _refuse_steps(grouped, broken)
    if "episode" in rows and "step" not in rows and "time" in rows:
        grouped = _by_time(grouped, layout)
    grouped = _closed(grouped)
    if "episode" in rows and "step" not in rows and "time" not in rows:
        _check_file_order(grouped, layout)
    if "truncated" in rows:
        advice = (
            "Give each episode an id of its own; or, if the flag marks a goal and not an end, set it to none."
        )
        grouped.refuse_within(
            ended(grouped.rows)[:-1],
            lambda at: f"An end flag is set at {at}, but the episode goes on",
            advice,
        )
    return grouped


def _by_time(grouped: Grouped, layout: Layout) -> Grouped:
    rows, time = grouped.rows, grouped.rows["time"]
    backwards = grouped.within(time[1:] < time[:-1])
    if not len(backwards):
        return grouped
    episode = np.repeat(np.arange(len(grouped.starts)), grouped.lengths)
    closing = rows.get("closing", np.zeros(len(time), bool))
    grouped = replace(grouped, rows=gather(rows, order := np.lexsort((closing, time, episode))))
    shuffled = np.isin(episode, episode[backwards])
    grouped.refuse_within(
        (np.diff(time[order]) == 0) & (shuffled & ~closing[order])[1:],
        lambda at: (
            f"Two rows have the same {layout.title('time')} at {at}, in an episode whose rows are not in order"
        ),
        "Give finer times, or a step column.",
    )
    return grouped


def _closed(grouped: Grouped) -> Grouped:
    """A closing row's reward and flags go to the step before it."""
    rows, closing = dict(grouped.rows), grouped.rows.get("closing", np.False_)
    if not closing.any():
        return grouped
    closed = closing[grouped.lasts] & (grouped.lengths > 1)
    stray = closing.copy()
    stray[at := grouped.lasts[closed]] = False
    if stray.any():
        raise InputError(
            f"There is no action at {grouped.place(int(stray.argmax()))}. Only a row that closes an episode, after "
            "its last step, may go without."
        )
    for role in rows.keys() & {"reward", "terminated", "truncated"}:
        rows[role] = rows[role].copy()
        rows[role][at - 1] += rows[role][at]
    lengths = grouped.lengths - closed
    return Grouped(take(rows, np.flatnonzero(~closing)), np.cumsum(lengths) - lengths, lengths, grouped.ids)


def _check_file_order(grouped: Grouped, layout: Layout) -> None:
    """With no step or time, an episode's rows are taken as they come. Refuse where the log says otherwise."""
    rows = grouped.rows
    if "suspected_time" in rows and layout.suspect:
        grouped.refuse_within(
            rows["suspected_time"][1:] < rows["suspected_time"][:-1],
            lambda at: f"There is no step column, and {layout.suspect} runs backwards after {at}",
            f"To order the rows by it, say {how_to_map('time', layout.suspect)}; if not, set time to none.",
        )
    if "next_observation/0" in rows:
        grouped.refuse_within(
            jumps(rows),
            lambda at: f"{layout.title('next_observation')} at {at} is not the next row's observation",
            "Rows are missing or out of order, or an id is used twice. Add a step or time column; if it is something "
            "else, set next_observation to none.",
        )
    elif "file" in rows:
        own = layout.parts["episode"].columns
        grouped.refuse_within(
            np.diff(rows["file"]) != 0,
            lambda at: f"There is no step column, and the id comes back in another file after {at}",
            f"If ids restart in each file, say columns={{'episode': {[FILE_COLUMN, *own]}}}, or --column "
            f"episode={','.join([FILE_COLUMN, *own])}. If episodes span files, add a step or time column.",
        )


def _broken_steps(rows: Rows, starts: np.ndarray) -> np.ndarray:
    """The rows whose step does not follow from the row before, in the same episode."""
    if "step" not in rows:
        return np.zeros(0, np.intp)
    jumps = np.diff(rows["step"]) != 1
    jumps[starts[1:] - 1] = False
    return np.flatnonzero(jumps) + 1


def _order(rows: Rows, starts: np.ndarray, scattered: bool) -> np.ndarray:
    ids = comparable(rows["episode"])
    if not scattered and len(starts) * 2 < len(ids):  # move whole runs
        runs = np.lexsort((rows["step"][starts], ids[starts]) if "step" in rows else (ids[starts],))
        return spans(starts[runs], np.diff(starts, append=len(ids))[runs])
    keys = (rows["step"], ids) if "step" in rows else (ids,)
    widths = [(int(key.max()) - int(key.min())).bit_length() for key in keys]
    shift = row_bits = len(ids).bit_length()
    if row_bits + sum(widths) > 63:
        if widths[-1] <= row_bits:
            return np.lexsort(keys)
        return _order(rows | {"episode": np.unique(ids, return_inverse=True)[1]}, starts, scattered)
    # Sorting plain integers that hold id, step and row is several times faster than an argsort.
    packed = np.arange(len(ids), dtype=np.int64)
    for key, width in zip(keys, widths, strict=True):
        part = np.subtract(key, key.min(), dtype=np.int64)
        part <<= shift
        packed |= part
        shift += width
    packed.sort()
    packed &= (1 << row_bits) - 1
    return packed


def _refuse_steps(grouped: Grouped, broken: np.ndarray) -> None:
    row, steps = int(broken[0]), grouped.rows["step"]
    more = f" (and {len(broken) - 1:,} more such places)" if len(broken) > 1 else ""
    if steps[row] <= steps[row - 1]:
        raise InputError(f"There are two rows for {grouped.place(row)}{more}: a duplicate step.")
    missing = listing(range(steps[row - 1] + 1, min(steps[row], steps[row - 1] + 4)))
    raise InputError(
        f"A step is missing before {grouped.place(row)}{more}: there is no step {missing}. "
        "Steps go up by 1 within an episode. If this is a timestamp, map it as time and set step to none."
    )
