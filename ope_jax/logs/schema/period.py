"""The stretch of `time` that is kept."""

import re
from typing import Any, NamedTuple

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.values import NUMBER, is_number, times
from ope_jax.logs.options import Options

UNITS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
DATED = 1e8, 1e10  # seconds since 1970: from 1973 to 2286


class Period(NamedTuple):
    """From `since`, and before `until`."""

    since: float
    until: float
    logged: tuple[float, float]  # the log's earliest and latest times

    def holds(self, time: np.ndarray) -> np.ndarray:
        return (time >= self.since) & (time < self.until)

    def empty(self) -> InputError:
        return InputError(
            f"Nothing lies in the window of time: the log runs from {' to '.join(map(spell, self.logged))}."
        )


def spell(time: float) -> str:
    if DATED[0] < time < DATED[1]:
        return str(np.datetime64(int(time), "s")).replace("T", " ").removesuffix(" 00:00:00")
    return f"{time:.15g}"


def find_period(options: Options, logged: tuple[float, float]) -> Period:
    if not np.isfinite(logged).all():
        return Period(-np.inf, np.inf, logged)
    dated = DATED[0] < logged[1] < DATED[1]
    since = -np.inf if options.since is None else _moment("since", options.since, dated)
    until = np.inf if options.until is None else _moment("until", options.until, dated)
    if options.last is not None:
        if options.since is not None:
            raise InputError("since and last both say where the window starts. Give one.")
        span = _span(str(options.last), dated)
        since = until - span if np.isfinite(until) else np.nextafter(float(logged[1]) - span, np.inf)
    return Period(since, until, logged)


def _moment(option: str, value: Any, dated: bool) -> float:
    found = float(times(np.array([str(value)], object))[0])
    if np.isnan(found) or (not DATED[0] < found < DATED[1] if dated else not is_number(str(value))):
        expected = (
            "a date or time such as 2024-03-01" if dated else "a number, as the log's times are not dates"
        )
        raise InputError(f"{option} is {value!r}: expected {expected}.")
    return found


def _span(text: str, dated: bool) -> float:
    match = re.fullmatch(rf"(?P<size>{NUMBER}) ?(?P<unit>min|[shdw]|)[a-z]*", text.strip().lower())
    if not match or float(match["size"]) <= 0 or (not match["unit"] if dated else not is_number(text)):
        expected = "a span such as 7d, 12h or 4w" if dated else "a number, in the units of the log's times"
        raise InputError(f"last is {text!r}: expected {expected}.")
    return float(match["size"]) * UNITS.get(match["unit"], 1)
