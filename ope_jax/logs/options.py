"""What `read` and `stream` can be told about a log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal, TypedDict

from ope_jax.core.errors import InputError, suggest
from ope_jax.logs.formats.sources import Source

BASELINES = ("uniform", "logging")
LATE = ("refuse", "drop", "keep")
ROLE_OPTIONS = {"metrics": "reward", "by": "segment", "pool": "logger"}
MAX_ACTIONS = 2**20


class ReadOptions(TypedDict, total=False):
    """The keyword options of `read` and `stream`.

    Args:
        columns: from a standard name to the log's own column, columns or pattern; None or "none" for none.
        actions: how many actions there are, or their labels in order, or "continuous".
        action_range: the lowest and highest continuous action, for the uniform baseline.
        baselines: candidates to add: "uniform", "logging".
        join: a second table that holds candidates' probabilities.
        on: the columns that the two tables are joined by; by default all that they share.
        late: what to do with episodes whose first steps are missing: "refuse", "drop" or "keep".
        metrics: several reward columns, each to be evaluated.
        by: a column, or several, whose values are segments to be evaluated as well as the whole log.
        since, until: keep the episodes whose first `time` is at or after the one, and before the other.
        last: keep those of this last stretch of the log, such as "7d".
        pool: a column that names each episode's logger among the candidates, to weight by their mixture.
    """

    columns: Mapping[str, str | Sequence[str] | None]
    actions: int | Sequence[str | float] | Literal["continuous"]
    action_range: Sequence[float]
    baselines: Sequence[str]
    join: Source
    on: Sequence[str]
    late: Literal["refuse", "drop", "keep"]
    metrics: Sequence[str]
    by: str | Sequence[str]
    since: str | float | date
    until: str | float | date
    last: str | float
    pool: str


@dataclass(frozen=True)
class Options:
    """`ReadOptions`, checked and with their defaults."""

    columns: Mapping[str, str | Sequence[str] | None] = field(default_factory=dict)
    actions: int | Sequence[Any] | str | None = None
    action_range: Sequence[float] | None = None
    baselines: Sequence[str] = ()
    join: Any = None
    on: Sequence[str] = ()
    late: str | None = None
    since: Any = None
    until: Any = None
    last: Any = None
    sizes: tuple[int, ...] = ()  # of the parts of an action; only a format can tell these
    staying: bool = False  # the log's own candidates stay beside any others

    @property
    def windowed(self) -> bool:
        return not (self.since is None and self.until is None and self.last is None)

    @property
    def in_parts(self) -> bool:
        return len(self.columns.get("reward") or ()) > 1 or bool(self.columns.get("segment"))

    @property
    def continuous(self) -> bool:
        return self.actions == "continuous" or self.action_range is not None


def make_options(given: Mapping[str, Any]) -> Options:
    """Checked options. One name may stand for a list of one."""
    known = list(ReadOptions.__annotations__)
    for name in given:
        if name not in known:
            raise InputError(
                f"There is no option {name!r}: {suggest(name, known)} "
                "Column names go in columns, as in columns={'reward': 'click'}."
            )
    values = {name: value for name, value in given.items() if value is not None}
    for name in ("baselines", "on"):
        values[name] = _names(name, values.get(name, ()))
    if not isinstance(values.get("columns", {}), Mapping):
        raise InputError("columns maps standard names to the log's own, as in {'reward': 'click'}.")
    values["columns"] = {
        str(name): () if own in (None, "", "none") else _names(f"columns.{name}", own)
        for name, own in values.get("columns", {}).items()
    }
    for option, role in ROLE_OPTIONS.items():
        if names := _names(option, values.pop(option, ())):
            values["columns"][role] = names
    if values.keys() & {"since", "until", "last"}:
        values["columns"]["time"] = values["columns"].get("time") or ("time",)
    options = Options(**values)
    for baseline in options.baselines:
        if baseline not in BASELINES:
            raise InputError(f"There is no baseline {baseline!r}: {suggest(baseline, BASELINES)}")
    if options.late not in (None, *LATE):
        raise InputError(f"late is {options.late!r}: {suggest(str(options.late), LATE)}")
    if options.on and options.join is None:
        raise InputError("on names the keys of a join, but no second table is given as join.")
    _check_actions(options.actions, options.action_range)
    return options


def _names(option: str, value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} is {value!r}: expected a name or a list of names.")
    return tuple(dict.fromkeys(names))


def _check_actions(actions: Any, bounds: Any) -> None:
    if isinstance(actions, (list, tuple)):
        good = 0 < len(actions) == len(set(map(str, actions)))
    else:
        good = actions in (None, "continuous") or (type(actions) is int and 0 < actions <= MAX_ACTIONS)
    if not good:
        raise InputError(
            f"actions is {actions!r}: expected a count up to {MAX_ACTIONS:,}, "
            "a list of different labels, or 'continuous'."
        )
    if bounds is None:
        return
    pair = isinstance(bounds, (list, tuple)) and [isinstance(x, (int, float)) for x in bounds] == [True] * 2
    if not pair or not 0 < bounds[1] - bounds[0] < float("inf") or actions not in (None, "continuous"):
        raise InputError(f"action_range is {bounds!r}: expected the lowest and highest continuous action.")
