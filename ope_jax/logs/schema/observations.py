"""Observation columns as integer states or as float32 features."""

from dataclasses import dataclass

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.table import listing
from ope_jax.logs.formats.values import Text, Values, as_text, is_number
from ope_jax.logs.schema.actions import positions, vocabulary
from ope_jax.logs.schema.layout import Layout
from ope_jax.logs.schema.profile import Profile
from ope_jax.logs.schema.rows import Rows

MAX_CATEGORIES = 1000


@dataclass(frozen=True)
class ObservationSpace:
    states: bool  # one column of whole numbers or labels
    categories: tuple[tuple[str, ...], ...]  # for each column; empty if its numbers are used as they are
    wide: bool = False  # the states need 64 bits


def find_observations(profile: Profile, layout: Layout) -> ObservationSpace:
    names = layout.parts["observation"].columns if "observation" in layout.parts else ()
    seen = [profile.seen[f"observation/{i}"] for i in range(len(names))]
    if len(seen) == 1 and (seen[0].text or seen[0].labels):
        wide = not -(2**31) <= seen[0].low <= seen[0].high < 2**31
        return ObservationSpace(
            True, (vocabulary(seen[0], names[0]) if seen[0].text else (),), wide and not seen[0].text
        )
    categories = tuple(
        vocabulary(kind, name) if kind.text else () for kind, name in zip(seen, names, strict=True)
    )
    for name, labels in zip(names, categories, strict=True):
        if len(labels) > MAX_CATEGORIES:
            raise InputError(
                f"{name} has {len(labels):,} categories, such as {listing(labels[:2])}; the limit for one "
                f"of several observation columns is {MAX_CATEGORIES:,}. Leave it out of the observation."
            )
    return ObservationSpace(False, categories)


def feature_names(columns: tuple[str, ...], space: ObservationSpace) -> tuple[str, ...]:
    """With a name for each one-hot code."""
    pairs = zip(columns, space.categories, strict=True)
    return tuple(each for name, labels in pairs for each in [f"{name} = {x}" for x in labels] or [name])


def encode_observations(rows: Rows, role: str, space: ObservationSpace) -> tuple[np.ndarray, np.ndarray]:
    """The observations, with zeros for empty cells, and [rows] true where there were any."""
    blocks = [_block(rows[f"{role}/{i}"], labels, space.states) for i, labels in enumerate(space.categories)]
    if len(blocks) == 1 and (space.states or blocks[0].ndim > 1):
        found = blocks[0]
    else:
        found = np.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1)
    empty = np.zeros(len(found), bool)
    if role == "next_observation":
        empty = ~np.isfinite(found).reshape(len(found), -1).all(1)
        found = np.nan_to_num(found, posinf=0, neginf=0)
    return found.astype(
        np.int64 if space.wide else np.int32 if space.states else np.float32, copy=False
    ), empty


def _block(column: Values, labels: tuple[str, ...], states: bool) -> np.ndarray:
    if not labels:
        if isinstance(column, Text):
            return np.array([float(x) if is_number(x) else np.nan for x in column.labels], float)[
                column.codes
            ]
        with np.errstate(over="ignore"):  # an infinity is refused later, with its place
            return column if states else column.astype(np.float32, copy=False)
    text = as_text(column)
    codes = positions(list(text.labels), labels)[text.codes]
    block = codes.astype(np.float32) if states else np.eye(len(labels), dtype=np.float32)[codes]
    block[codes < 0] = np.nan
    return block
