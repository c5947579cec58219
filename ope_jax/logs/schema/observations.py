"""Observation columns as integer states or as float32 features."""

from dataclasses import dataclass

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.values import Text, Values, as_text, is_number
from ope_jax.logs.schema.actions import in_order, positions, vocabulary
from ope_jax.logs.schema.layout import Layout
from ope_jax.logs.schema.profile import Profile
from ope_jax.logs.schema.rows import Rows

MAX_CATEGORIES, COMMONEST = 1000, 128  # past the first, only so many get a one-hot code
ALARM = 5.0  # standard errors
MAX_NAMED = 1000  # numbers in one column


@dataclass(frozen=True)
class Coding:
    """How one column becomes numbers."""

    name: str
    categories: tuple[str, ...] = ()  # empty if its numbers are used as they are
    rare: int = 0  # how many more labels there are, which all get zeros
    fill: np.ndarray | None = None  # for empty cells, if there are any
    width: int = 1


@dataclass(frozen=True)
class ObservationSpace:
    states: bool  # one column of whole numbers or labels
    columns: tuple[Coding, ...]
    wide: bool = False  # the states need 64 bits

    @property
    def feature_names(self) -> tuple[str, ...]:
        """One for each number of an observation, unless there are very many."""
        if self.states or any(each.width > MAX_NAMED for each in self.columns):
            return tuple(each.name for each in self.columns if self.states)
        names: list[str] = []
        for each in self.columns:
            numbers = [f"{each.name}[{i}]" for i in range(each.width)] if each.width > 1 else [each.name]
            names += [f"{each.name} = {label or '(empty)'}" for label in each.categories] or numbers
        return (*names, *(f"{each.name} = (empty)" for each in self.columns if each.fill is not None))


def find_observations(profile: Profile, layout: Layout) -> ObservationSpace:
    names = layout.parts["observation"].columns if "observation" in layout.parts else ()
    first = profile.seen["observation/0"]
    states = len(names) == 1 and bool(first.text or first.labels)
    columns = tuple(_coding(profile, f"observation/{i}", name, states) for i, name in enumerate(names))
    wide = states and not first.text and not -(2**31) <= first.low <= first.high < 2**31
    return ObservationSpace(states, columns, wide)


def _coding(profile: Profile, role: str, name: str, states: bool) -> Coding:
    seen, cells = profile.seen[role], profile.cells[role]
    if not seen.text:
        fill = cells.total / max(cells.rows - cells.empty, 1) if cells.empty else None
        return Coding(name, fill=fill, width=int(np.prod(profile.shapes[role])))
    labels = kept = vocabulary(seen, name)
    if len(labels) > MAX_CATEGORIES and not states:
        kept = in_order(sorted(labels, key=lambda label: -cells.counts[label])[:COMMONEST])
    return Coding(name, kept + ("",) * bool(cells.empty), len(labels) - len(kept))


def encode_observations(rows: Rows, role: str, space: ObservationSpace) -> tuple[np.ndarray, np.ndarray]:
    """The observations, and [rows] true where a next one is missing, and is given as zeros."""
    blocks = [_block(rows[f"{role}/{i}"], each, space.states) for i, each in enumerate(space.columns)]
    for i, each in enumerate(space.columns):
        if each.fill is not None:  # the mean, and a flag after all the columns
            gaps = np.isnan(blocks[i])
            blocks[i] = np.where(gaps, each.fill.astype(np.float32), blocks[i])
            blocks.append(gaps.reshape(len(gaps), -1)[:, 0])
    if len(blocks) == 1 and (space.states or blocks[0].ndim > 1):
        found = blocks[0]
    else:
        found = np.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1)
    empty = np.zeros(len(found), bool)
    if role == "next_observation":
        empty = ~np.isfinite(found).reshape(len(found), -1).all(1)
        found = np.nan_to_num(found, posinf=0, neginf=0)
    dtype = np.int64 if space.wide else np.int32 if space.states else np.float32
    return found.astype(dtype, copy=False), empty


def _block(column: Values, coding: Coding, states: bool) -> np.ndarray:
    if not coding.categories:
        if isinstance(column, Text):
            return np.array([float(x) if is_number(x) else np.nan for x in column.labels], float)[
                column.codes
            ]
        with np.errstate(over="ignore"):  # an infinity is refused later, with its place
            return column if states else column.astype(np.float32, copy=False)
    text = as_text(column)
    codes = positions(list(text.labels), coding.categories)[text.codes]
    block = codes.astype(np.float32) if states else np.eye(len(coding.categories), dtype=np.float32)[codes]
    block[codes < 0] = 0 if coding.rare else np.nan
    return block


def require_no_lost_confounder(
    rows: Rows, starts: np.ndarray, actions: np.ndarray, space: ObservationSpace
) -> None:
    """Models take rare labels as one. If the logger told them apart, its estimated propensities would be wrong."""
    for i, each in enumerate(space.columns):
        if not each.rare:
            continue
        text = as_text(rows[f"observation/{i}"])[starts]
        rare = ~np.isin(text.labels, each.categories)[text.codes]
        codes, taken = text.codes[rare].astype(np.int64), actions[starts[rare]].reshape(rare.sum(), -1)[:, 0]
        # Among pairs of episodes with one label, those with one action too; and how many chance would give.
        pairs, alike = (
            (n * (n - 1)).sum() / 2
            for n in (np.unique(x, return_counts=True)[1] for x in (codes, codes << 32 | taken))
        )
        chance = ((np.bincount(taken) / max(len(taken), 1)) ** 2).sum()
        if alike - chance * pairs > ALARM * np.sqrt(pairs * chance * (1 - chance)) + 1:
            raise InputError(
                f"The actions depend on {each.name}, which has too many categories to estimate propensities from. "
                f"Group them into at most {MAX_CATEGORIES:,}, describe them by numbers, or log the propensities."
            )
