"""An observation column's cells as they come: numbers or labels, some of them empty, dates or durations."""

import re

import numpy as np

from ope_jax.core.checks import Place, require
from ope_jax.logs.formats import values
from ope_jax.logs.formats.database import parse_times
from ope_jax.logs.formats.values import Text, Values

BLANKS = ("", "n/a", "na", "nan", "null", "-", "?")  # among numbers or dates
DAY = 86_400
DURATION = re.compile(
    r"(?:(-?[0-9]+) days?,? ?)?(?:\+?([0-9]+):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?))?"
)  # or time of day


def feature_cells(cells: np.ndarray, name: str, place: Place, following: bool) -> Values:
    """NaN or "" where a cell is empty. Of the observations `following` steps, few are used, so none is refused here."""
    if cells.ndim == 1 and cells.dtype.kind == "M":
        return _calendar(values.times(cells))
    if cells.ndim == 1 and cells.dtype == object:
        return _from_text(values.as_text(cells), name, place, following)
    found = values.numbers(cells, name, place)
    if cells.ndim > 1 and not following:
        values.require_finite(found, name, place)
    elif found.dtype.kind == "f" and not following:
        require(~np.isinf(found), found, name, place, "expected a finite number")
    return found


def _from_text(text: Text, name: str, place: Place, following: bool) -> Values:
    blank = np.array([x.lower() in BLANKS for x in text.labels])
    filled = text.labels[~blank]
    if len(filled) and re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", filled[0]):
        seconds = parse_times(text.labels)
        if np.isfinite(seconds[~blank]).all():
            return _calendar(seconds)[text.codes]
    if len(filled) and all(map(DURATION.fullmatch, filled)):
        return np.array([np.nan if so else _seconds(x) for x, so in zip(text.labels, blank, strict=True)])[
            text.codes
        ]
    if following:
        return text
    finite = [x for x in filled if x.lower().lstrip("+-") not in ("inf", "infinity")]
    if 0 < len(finite) < len(blank) and all(map(values.is_number, finite)):
        return feature_cells(
            np.where(blank, "nan", text.labels).astype(float)[text.codes], name, place, False
        )
    return text if (text.labels == "").any() else values.numbers_or_text(text, name, place)


def _seconds(duration: str) -> float:
    parts = DURATION.findall(duration)[0]
    return sum(float(part or 0) * unit for part, unit in zip(parts, (DAY, 3600, 60, 1), strict=True))


def _calendar(seconds: np.ndarray) -> np.ndarray:
    """[rows, 3] the days since 1970, the weekday from Monday as 0, and the hour."""
    days, rest = np.divmod(seconds, DAY)
    return np.column_stack([days, (days + 3) % 7, rest / 3600])
