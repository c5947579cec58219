"""Every setting once: as a flag, and under the same name in a TOML file. Imports nothing heavy."""

import argparse
import glob
import os
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ope_jax.core.errors import InputError, suggest


@dataclass(frozen=True)
class Setting:
    name: str
    kind: type  # of one value
    help: str
    shown: str | tuple[str, str] = ""  # in the help; a pair takes two values
    many: bool = False  # the flag may be repeated
    flag: str = ""  # if not the name
    bare: bool = False  # the flag alone means true


READING = (
    Setting(
        "columns",
        dict,
        "where a standard column is, as in reward=click, or =none",
        "NAME=OWN",
        True,
        "column",
    ),
    Setting(
        "actions", object, "how many actions there are, their labels in order, or continuous", "N|A,B,..."
    ),
    Setting(
        "action_range", float, "the bounds of continuous actions, for the uniform policy", ("LOW", "HIGH")
    ),
    Setting("baselines", str, "add a candidate: uniform or logging", "NAME", True, "baseline"),
    Setting("join", Path, "a second table with candidates' probabilities", "FILE"),
    Setting("on", str, "a column to join by (default: all that the tables share)", "COLUMN", True),
    Setting("late", str, "for episodes whose first steps are missing: refuse, drop or keep", "WHAT"),
    Setting("metrics", str, "several reward columns, each to be evaluated", "A,B,...", True),
    Setting("by", str, "also evaluate each segment: the rows with one value in this column", "COLUMN", True),
    Setting("since", object, "keep what starts at this time or later", "TIME"),
    Setting("until", object, "keep what starts before this time", "TIME"),
    Setting("last", object, "keep the last stretch of the log, such as 7d", "SPAN"),
    Setting("pool", str, "a column that names each row's logger among the candidates", "COLUMN"),
)
POLICIES = (
    Setting(
        "policy", str, "a function of (parameters, observations), or of observations", "FILE.py:NAME", True
    ),
    Setting(
        "checkpoints",
        Path,
        "its parameters, as .msgpack or .npz files, orbax folders, or patterns",
        "FILE",
        True,
    ),
)
EVALUATING = (
    Setting("gamma", float, "the discount, in [0, 1]; required if an episode has several steps", "G"),
    Setting("names", str, "names for the candidates", "A,B,...", True),
    Setting("estimators", str, "which estimators to compute (default: the standard ones)", "A,B,...", True),
    Setting("q", str, "auto fits a Q-model where the log allows it; none does not", "auto|none"),
    Setting("behavior", str, "auto estimates missing propensities; none does not", "auto|none"),
    Setting("assume", str, "what no log can check but you know: complete_state, no_confounding", "A,B", True),
    Setting("continuing", bool, "value what would follow the time limit too"),
    Setting("confidence", float, "of the intervals (default: 0.95)", "C"),
    Setting("reward_bounds", float, "bounds on each reward, for guaranteed intervals", ("LOW", "HIGH")),
    Setting("return_bounds", float, "bounds on each episode's discounted return, likewise", ("LOW", "HIGH")),
    Setting("bootstrap", int, "how many bootstrap resamples to draw (default: 0)", "N"),
    Setting("seed", int, "for folds, fitting and resampling (default: 0)", "N"),
    Setting("progress", bool, "show progress bars (default: on a terminal)"),
)
DECIDING = (
    Setting(
        "minimize", object, "lower is better: for every metric, or for those named", "A,B,...", bare=True
    ),
    Setting("against", str, "measure gains from this candidate, such as the live policy", "NAME"),
    Setting(
        "require", str, "exit with status 3 unless this candidate is shown better, on every metric", "NAME"
    ),
    Setting("margin", object, "by more than this; negative for no worse than", "M|METRIC=M", True),
    Setting("anytime", bool, "intervals that hold at every look at a growing log"),
)
WRITING = (
    Setting("json", bool, "print JSON in place of text"),
    Setting("output", Path, "write the JSON to this file", "FILE"),
    Setting("html", Path, "write the report as a web page", "FILE"),
)
LOG = Setting("log", Path, "", many=True)
_ALL = {setting.name: setting for setting in (LOG, *READING, *POLICIES, *EVALUATING, *DECIDING, *WRITING)}
_KINDS = {
    float: "number",
    int: "whole number",
    bool: "true or false",
    dict: "table",
    str: "text",
    Path: "path",
}


def add_flags(parser: argparse.ArgumentParser, title: str, settings: Sequence[Setting]) -> None:
    group = parser.add_argument_group(title)
    for setting in settings:
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if setting.kind is not bool:
            how = {
                "metavar": setting.shown,
                "type": setting.kind if setting.kind in (int, float, Path) else str,
            }
            if isinstance(setting.shown, tuple):
                how["nargs"] = 2
            elif setting.bare:
                how |= {"nargs": "?", "const": True}
            elif setting.many:
                how |= {"action": "extend", "nargs": "+" if setting.kind is Path else 1}
        flag = "--" + (setting.flag or setting.name).replace("_", "-")
        group.add_argument(flag, dest=setting.name, help=setting.help, **how)


def gather(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given: flags first, then the config file's."""
    flags = {
        name: value for name, value in vars(arguments).items() if name in _ALL and value not in (None, [])
    }
    config = arguments.config
    if isinstance(lower := flags.get("minimize"), str):
        # A bare --minimize takes the log's name, if that comes next.
        if "log" not in flags and (os.path.exists(lower) or glob.glob(lower)):
            flags |= {"log": [Path(lower)], "minimize": True}
        else:
            flags["minimize"] = [name.strip() for name in lower.split(",")]
    if config is None and [path.suffix.lower() for path in flags.get("log", ())] == [".toml"]:
        (config,) = flags.pop("log")
    saved = load_config(config) if config else {}
    for name in flags.keys() & {"names", "estimators", "baselines", "assume", "metrics", "by", "margin"}:
        flags[name] = [part.strip() for text in flags[name] for part in text.split(",")]
    if "actions" in flags:
        text = flags["actions"]
        flags["actions"] = int(text) if text.isdecimal() else text.split(",") if "," in text else text
    if "margin" in flags:
        flags["margin"] = _margin_flags(flags["margin"])
    if "columns" in flags:
        flags["columns"] = saved.get("columns", {}) | _column_flags(flags["columns"])
    if "policy" in flags:
        flags["policy"] = [(Path.cwd(), name) for name in flags["policy"]]
    settings = saved | flags | {"config": config}
    if "log" not in settings:
        raise InputError(
            "No log is given: name a file or folder on the command line, or as log in the config."
        )
    return settings | {"log": settings["log"][0] if len(settings["log"]) == 1 else settings["log"]}


def _margin_flags(texts: Sequence[str]) -> float | dict[str, float]:
    with suppress(ValueError):
        margins = {name.strip(): float(size) for name, _, size in (text.rpartition("=") for text in texts)}
        if len(margins) == 1 or "" not in margins:
            return margins.get("", margins)
    raise InputError(f"--margin {','.join(texts)}: expected one number, or METRIC=NUMBER for each metric.")


def _column_flags(texts: Sequence[str]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for text in texts:
        name, sign, own = text.partition("=")
        if not sign:
            raise InputError(f"--column {text} needs the form NAME=OWN, as in --column reward=click.")
        names = [*columns.get(name.strip(), ()), *(part.strip() for part in own.split(","))]
        columns[name.strip()] = names
    return {name: own[0] if len(own) == 1 else own for name, own in columns.items()}


def load_config(path: Path) -> dict[str, Any]:
    """A TOML file's settings, with its paths taken from where it lies."""
    try:
        saved = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: The config cannot be read. {error}") from None
    for name, value in saved.items():
        if name not in _ALL:
            raise InputError(f"{path}: There is no setting {name!r}: {suggest(name, _ALL)}")
        saved[name] = _checked(_ALL[name], value, path)
    if misplaced := saved.get("columns", {}).keys() & _ALL.keys():
        raise InputError(
            f"{path}: {misplaced.pop()} is below [columns], which takes it for a column. Move it up."
        )
    if "policy" in saved:
        saved["policy"] = [(path.parent, name) for name in saved["policy"]]
    return saved


def _checked(setting: Setting, value: Any, path: Path) -> Any:
    pair = isinstance(setting.shown, tuple)
    several = pair or (setting.many and setting.kind not in (dict, object))
    items = value if several and isinstance(value, list) else [value]
    allowed = {float: (int, float), Path: (str,)}.get(setting.kind, (setting.kind,))
    if setting.kind is not object and (
        any(type(x) not in allowed for x in items) or (pair and len(items) != 2)
    ):
        expected = (
            "two numbers, as in [0, 1]" if pair else _KINDS[setting.kind] + " or a list of them" * several
        )
        raise InputError(f"{path}: {setting.name} is {value!r}; expected {expected}.")
    if setting.kind is Path:
        items = [path.parent / os.path.expanduser(item) for item in items]
    return items if several else items[0]


def pick(settings: dict[str, Any], group: Sequence[Setting]) -> dict[str, Any]:
    return {setting.name: settings[setting.name] for setting in group if setting.name in settings}
