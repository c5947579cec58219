"""From a column's cells to numbers, flags or labels, refusing those that are none of these."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ope_jax.core.checks import Place, require
from ope_jax.core.errors import InputError
from ope_jax.logs.formats.database import parse_times
from ope_jax.logs.formats.table import NOTHING

NUMBER = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
NOT_A_VALUE = ("n/a", "na", "nan", "null", "-", "?", "inf", "-inf", "infinity")
_TRUTHS = {"true": "1", "false": "0", "": "nan"}
_FLAGS = dict.fromkeys(("true", "yes", "t", "y", "1", "1.0"), 1) | dict.fromkeys(
    ("false", "no", "f", "n", "0", "0.0"), 0
)


@dataclass(frozen=True)
class Text:
    """A column of text, with each different value held once."""

    codes: np.ndarray  # [rows]
    labels: np.ndarray  # objects, in the order of `rank`

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Text":
        return Text(self.codes[rows], self.labels)

    def compact(self) -> "Text":
        used, codes = np.unique(self.codes, return_inverse=True)
        return Text(codes, self.labels[used])


Values: TypeAlias = Any  # a NumPy array of numbers, or Text


def label(value: Any) -> str:
    """A cell as text, so that 3, 3.0 and " 3" agree. An empty cell gives ""."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, (float, np.floating)):
        return "" if math.isnan(value) else str(int(value)) if float(value).is_integer() else str(value)
    return "" if value is None or str(value) in ("<NA>", "NaT") else str(value)


def rank(text: str) -> tuple[int, str]:
    """Shorter first, so that ids sort as text the way they do as numbers."""
    return len(text), text


def as_text(values: Values) -> Text:
    if isinstance(values, Text):
        return values
    if values.dtype != object:
        distinct, codes = np.unique(values, return_inverse=True)
        return _recode(codes, [label(x) for x in distinct])
    # Ids come in runs, and only the head of a run needs a look-up.
    starts = run_starts(values)
    heads = values[starts].tolist()
    place = {cell: i for i, cell in enumerate(dict.fromkeys(heads))}
    plain = set(map(type, place)) == {str} and all(map(str.isascii, place))
    labels = list(map(str.strip if plain else label, place))
    text = _recode(np.fromiter(map(place.__getitem__, heads), np.int32, len(heads)), labels)
    return Text(np.repeat(text.codes, np.diff(starts, append=len(values))), text.labels)


def _recode(codes: np.ndarray, labels: list[str]) -> Text:
    place = {text: i for i, text in enumerate(sorted(sorted(dict.fromkeys(labels)), key=len))}
    renumber = np.fromiter(map(place.__getitem__, labels), np.int32, len(labels))
    return Text(renumber[codes], np.array(list(place), object))


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    changes = np.ones(len(values), bool)
    changes[1:] = values[1:] != values[:-1]
    return np.flatnonzero(changes)


def spelt_out(values: Values) -> np.ndarray:
    return values.labels[values.codes] if isinstance(values, Text) else values


def comparable(values: Values) -> np.ndarray:
    """Numbers that sort and compare as `values` do."""
    return values.codes if isinstance(values, Text) else values


def concatenate(parts: Sequence[Values]) -> Values:
    if len(parts) == 1:
        return parts[0]
    if not any(isinstance(part, Text) for part in parts):
        return np.concatenate(parts)
    texts = [as_text(part).compact() for part in parts]
    offsets = np.cumsum([0] + [len(text.labels) for text in texts])
    codes = np.concatenate([text.codes + offset for text, offset in zip(texts, offsets, strict=False)])
    return _recode(codes, [x for text in texts for x in text.labels])


def is_number(text: str) -> bool:
    return re.fullmatch(NUMBER, text) is not None


def is_whole(values: np.ndarray) -> bool:
    # The first rows settle it for most columns of fractions.
    return values.dtype.kind != "f" or all((x == np.rint(x)).all() for x in (values[:64], values))


def require_cells(good: np.ndarray, text: Text, name: str, place: Place, rule: str) -> None:
    """Refuse the rows whose label is not marked `good`."""
    if not good.all():
        shown = np.array([repr(x[:60]) if x else "empty" for x in text.labels], object)
        require(good[text.codes], shown[text.codes], name, place, rule)


def require_finite(values: np.ndarray, name: str, place: Place) -> None:
    if values.dtype.kind == "f":
        require(np.isfinite(values), values, name, place, "expected a finite number, and no empty cell")


def one_a_row(values: np.ndarray, name: str) -> np.ndarray:
    if math.prod(values.shape[1:]) != 1:
        raise InputError(f"{name} has shape {values.shape}; expected one value for each row (each step).")
    return values.reshape(len(values))


def numbers(values: np.ndarray, name: str, place: Place) -> np.ndarray:
    """Numbers of any shape, NaN where a cell is empty."""
    if values.dtype.kind == "M":
        return np.where(np.isnat(values), np.nan, (values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if values.dtype != object:
        return values
    text = as_text(values.ravel())
    spelt = [_TRUTHS.get(x.lower(), x.lower()) for x in text.labels]
    good = np.array([is_number(x) or x in ("nan", "inf", "-inf") for x in spelt])
    width = math.prod(values.shape[1:])
    rule = "expected a plain number, without units or thousands separators"
    require_cells(good, text, name, lambda i: place(i // width), rule)
    return np.array(spelt, float)[text.codes].reshape(values.shape)


def flags(values: np.ndarray, name: str, place: Place) -> np.ndarray:
    rule = "expected true or false, or 1 or 0"
    if values.dtype == object:
        text = as_text(one_a_row(values, name))
        meanings = np.array([_FLAGS.get(x.lower(), -1) for x in text.labels])
        require_cells(meanings >= 0, text, name, place, rule)
        return (meanings == 1)[text.codes]
    if values.dtype != bool:
        require((values == 0) | (values == 1), values, name, place, rule)
    return values.astype(bool, copy=False)


def numbers_or_text(values: Values, name: str, place: Place) -> Values:
    """Labels if the column holds text that is not all numbers, else finite numbers."""
    if isinstance(values, Text) or (values.dtype.kind in "OM" and values.ndim == 1):
        text = _filled_text(values, name, place)
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", x) and abs(int(x)) < 2**63 for x in text.labels):
            return np.array(list(map(int, text.labels)), np.int64)[text.codes]
        wholes = [x for x in text.labels if re.fullmatch(r"[-+]?[0-9]+", x)]
        # As numbers, 7 and 07 would merge.
        if not all(map(is_number, text.labels)) or len(set(map(float, wholes))) < len(wholes):
            return text
    values = numbers(spelt_out(values), name, place)
    require_finite(values, name, place)
    return values


def _filled_text(values: Values, name: str, place: Place) -> Text:
    text = as_text(values)
    require_cells(text.labels != "", text, name, place, "every row needs a value")
    return text


def identities(values: np.ndarray, name: str, place: Place) -> Values:
    """Ids as int64, or else as text."""
    ids = one_a_row(values, name)
    if ids.dtype.kind in "OM":
        text = _filled_text(ids, name, place)
        if any(map(is_number, text.labels[:64])) and (words := [x for x in text.labels if not is_number(x)]):
            missing = np.isin(text.labels, words) & all(x.lower() in NOT_A_VALUE for x in words)
            require_cells(~missing, text, name, place, "every row needs an id")
        return text
    require_finite(ids, name, place)
    exact = ids.dtype.kind in "bi" or (is_whole(ids) and ids.min() > -(2**63) and ids.max() < 2**63)
    return ids.astype(np.int64, copy=False) if exact else as_text(ids)


def joint_ids(parts: Sequence[Values]) -> Values:
    """One id from those of several columns, as in "ann/3"."""
    if len(parts) == 1:
        return parts[0]
    texts, codes = list(map(as_text, parts)), np.zeros(len(parts[0]), np.int64)
    for text in texts:
        _, first, codes = np.unique(
            codes * len(text.labels) + text.codes, return_index=True, return_inverse=True
        )
    escaped = (
        np.array([x.replace("\\", "\\\\").replace("/", "\\/") for x in text.labels], object)[
            text.codes[first]
        ]
        for text in texts
    )
    return _recode(codes, list(map("/".join, zip(*escaped, strict=True))))


def times(values: np.ndarray) -> np.ndarray:
    """Numbers as they are, and dates as seconds since 1970. NaN for anything else."""
    if values.dtype != object:
        return numbers(values, "", str)
    text = as_text(values)
    if all(map(is_number, text.labels)):
        return (
            numbers_or_text(values, "", str)
            if len(set(map(len, text.labels))) == 1
            else numbers(values, "", str)
        )
    return parse_times(text.labels)[text.codes]


def is_empty(values: np.ndarray) -> np.ndarray:
    """[rows] whether a row's cell, or all of its list, holds nothing."""
    if values.dtype == object:
        empty = (values == NOTHING) | (values == "")
    else:
        empty = values != values if values.dtype.kind in "fM" else np.zeros(len(values), bool)
    return empty if empty.ndim == 1 else empty.reshape(len(values), -1).all(1)
