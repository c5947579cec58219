"""Vowpal Wabbit's JSON and DSJSON logs of contextual bandits, with discrete or continuous actions."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ope_jax.core.checks import SUM_TOLERANCE
from ope_jax.core.errors import InputError
from ope_jax.logs.formats.files import MAX_LINE_BYTES
from ope_jax.logs.formats.table import MAX_DEPTH, Table, array_table, flatten

MAX_LISTED = 10_000
_OWN = {"a", "p", "o", "c", "pdrop"}


@dataclass
class Events:
    """Labelled events. Their other fields are sparse, and stay so until they are asked for."""

    labels: list[tuple[float, float, float]] = field(default_factory=list)  # action, cost, probability
    offered: list[tuple[list[int], list[float]]] = field(
        default_factory=list
    )  # the actions, and any probabilities
    cells: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    skipped: Counter[str] = field(default_factory=Counter)
    continuous: bool = False

    def add(
        self, label: tuple, offered: list[int], probs: list[float], cells: Iterable[tuple[str, Any]]
    ) -> None:
        for name, cell in cells:
            self.cells[name][len(self.labels)] = cell
        self.labels.append((float(label[0]), float(label[1]), float(label[2])))
        self.offered.append((offered, probs))

    def table(self, name: str) -> Table:
        if not self.labels:
            raise InputError("This Vowpal Wabbit log has no event with a cost and a probability.")
        action, cost, prob = np.array(self.labels).T
        columns = {"reward": 0 - cost, "action": action, "behavior_prob": prob} | self._distributions()
        found = array_table(
            name,
            {each: each for each in (*columns, *self.cells)},
            lambda each: columns[each] if each in columns else self._column(each),
        )
        notes = tuple(f"{name}: {count:,} {what} and are left out." for what, count in self.skipped.items())
        return replace(found, defaults={"actions": "continuous"} if self.continuous else {}, notes=notes)

    def _distributions(self) -> dict[str, np.ndarray]:
        sizes = np.array([len(actions) for actions, _ in self.offered])
        if not sizes.all():
            return {}
        rows, actions = (
            np.repeat(np.arange(len(sizes)), sizes),
            np.concatenate([each for each, _ in self.offered]),
        )
        told = [len(probs) for _, probs in self.offered]
        probs = np.concatenate([each for _, each in self.offered]).astype(float)
        whole = np.array_equal(told, sizes) and (np.abs(np.bincount(rows, probs) - 1) <= SUM_TOLERANCE).all()
        if not 0 <= actions.min() <= actions.max() < MAX_LISTED or (any(told) and not whole):
            return {}  # only the leading actions were logged
        mask, every = (np.zeros((len(sizes), actions.max() + 1), kind) for kind in (bool, float))
        mask[rows, actions], every[rows, actions] = True, probs if whole else 0
        return {"action_mask": mask} | ({"behavior_probs": every} if whole else {})

    def _column(self, name: str) -> Any:
        """A feature that an event leaves out is 0 or absent."""
        cells = self.cells[name]
        first, text = next(iter(cells.values())), any(isinstance(cell, str) for cell in cells.values())
        if name.startswith("c.") and not text and not isinstance(first, list):
            column = np.zeros(len(self.labels), np.float32 if len(self.cells) > 256 else float)
            column[list(cells)] = list(cells.values())
            return column
        missing = (
            1
            if name == "row_weight"
            else None
            if not name.startswith("c.")
            else "absent"
            if text
            else [0] * len(first)
        )
        return [cells.get(row, missing) for row in range(len(self.labels))]


def is_log(path: Path) -> bool:
    with path.open("rb") as file:
        head = islice(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 100)
        return any(
            re.search(rb'(?i)"_label_(cost|ca)"\s*:|"_label"\s*:\s*\{\s*"(cost|action|probability)"', line)
            for line in head
        )


def table(path: Path, name: str) -> Table:
    events = Events()
    for number, event in _records(path, events.skipped):
        try:
            _add(events, event)
        except (TypeError, ValueError, LookupError) as error:
            cause = (
                error
                if isinstance(error, InputError)
                else f"its label cannot be read ({type(error).__name__}: {error})."
            )
            raise InputError(f"At line {number:,}, {cause}") from None
    if any(-1 in actions for actions, _ in events.offered):  # `_add` took them to be counted from 1
        events.labels = [(action + 1, *rest) for action, *rest in events.labels]  # type: ignore[misc]
        events.offered = [([each + 1 for each in actions], probs) for actions, probs in events.offered]
    return events.table(name)


def _records(path: Path, skipped: Counter[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), 1):
            if line.lstrip().startswith("{"):
                try:
                    yield number, json.loads(line)
                except json.JSONDecodeError as error:
                    raise InputError(f"Line {number:,} is not whole JSON: {error.msg}.") from None
            elif line.strip():
                skipped["lines hold no event, such as checkpoints,"] += 1


def _add(events: Events, event: dict[str, Any]) -> None:
    if "_outcomes" in event:
        raise InputError(
            "there are _outcomes for several slots, as in a conditional contextual bandit or slates. These are not "
            "read: make a table with a row for each slot, and the slot as the step."
        )
    if event.get("_skipLearn"):
        events.skipped["events are marked _skipLearn"] += 1
        return
    decision = "c" in event or "p" in event  # DSJSON; in plain JSON all other fields are features
    context = event.get("c", {}) if decision else event
    nested = event.get("_label_ca") or event.get("_label") or {}
    label = {
        key.lower().removeprefix("_label_"): x
        for key, x in (*event.items(), *nested.items())
        if key in nested or key.startswith("_label_")
    }
    index, listed, choices = (
        event.get("_labelIndex"),
        event.get("a", []) if decision else [],
        context.get("_multi", []),
    )
    for place, choice in enumerate(choices) if "cost" not in label else ():
        if isinstance(choice.get("_label"), dict):
            index, label = place, {key.lower(): x for key, x in choice["_label"].items()}
    if "cost" not in label:
        events.skipped["lines have no cost, such as late rewards,"] += 1
        return
    events.continuous = "_label_ca" in event
    if events.continuous:
        action = label["action"]
    elif (
        listed
    ):  # counted from 0, they no longer match the label's number; the first is the one that was taken
        action = (listed[0] if 0 in listed else label.get("action", listed[0])) - 1
    else:
        action = label["action"] - 1 if index is None else index
    offered = [each - 1 for each in listed] or list(range(len(choices)))
    cells = [*_features("c", context, 0)]
    if decision or not choices:
        cells += flatten({key: x for key, x in event.items() if key not in _OWN and not key.startswith("_")})
    if "pdrop" in event:
        cells.append(("row_weight", 1 / (1 - event["pdrop"]) if event["pdrop"] < 1 else np.inf))
    prob = label["pdf_value" if events.continuous else "probability"]
    events.add((action, label["cost"], prob), offered, event.get("p", []) if listed else [], cells)


def _features(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """A namespace is an object or a list of them. Fields that start with an underscore are not features."""
    if depth > MAX_DEPTH:
        raise InputError(f"the context is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, dict):
        for key, inner in value.items():
            if not key.startswith("_"):
                yield from _features(f"{name}.{key}", inner, depth + 1)
    elif isinstance(value, list) and any(isinstance(each, dict) for each in value):
        for each in value:
            yield from _features(name, each, depth + 1)
    elif value is not None and value != []:
        yield name, value
