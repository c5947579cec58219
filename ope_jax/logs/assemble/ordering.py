"""From rows in any order to whole episodes, one after another."""

from dataclasses import dataclass, field

import numpy as np

from ope_jax.core.checks import Place
from ope_jax.core.errors import InputError
from ope_jax.core.steps import spans
from ope_jax.logs.formats.table import listing
from ope_jax.logs.formats.values import comparable, label, run_starts, spelt_out
from ope_jax.logs.schema.rows import Rows, gather, size, take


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
            episode = np.searchsorted(self.starts, row, "right") - 1
            step = self.rows["step"][row] if "step" in self.rows else row - self.starts[episode]
            return f"episode {label(self.ids[episode])}, step {step}"

        return name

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
        begins[1:] = _ended(rows)[:-1]
    return np.flatnonzero(begins)


def group(rows: Rows, before: int) -> Grouped:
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
    if "truncated" in rows:
        early = _ended(rows).copy()
        early[grouped.lasts] = False
        if early.any():
            raise InputError(
                f"An end flag is set at {grouped.place(int(early.argmax()))}, but the episode goes on "
                f"({np.count_nonzero(early):,} such rows). Give each episode an id of its own."
            )
    return grouped


def _ended(rows: Rows) -> np.ndarray:
    return rows["truncated"] | rows["terminated"] if "terminated" in rows else rows["truncated"]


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
        "Steps go up by 1 within an episode."
    )
