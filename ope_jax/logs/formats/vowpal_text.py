"""Vowpal Wabbit's text format for contextual bandits: a line for each event, or a block with a line for each action."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.files import MAX_LINE_BYTES
from ope_jax.logs.formats.table import Table
from ope_jax.logs.formats.values import NUMBER
from ope_jax.logs.formats.vowpal import Events

_LABEL = re.compile(rf"(?P<action>{NUMBER}):(?P<cost>{NUMBER}):(?P<prob>{NUMBER})")


def is_log(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline(4096).decode("utf-8-sig", "replace")
    return "|" in first and bool(re.match(rf"shared \||(ca )?{_LABEL.pattern} ", first))


def table(path: Path, name: str) -> Table:
    events = Events()
    with path.open(encoding="utf-8-sig") as file:
        lines = enumerate((line.strip() for line in iter(lambda: file.readline(MAX_LINE_BYTES), "")), 1)
        for block in (list(block) for filled, block in groupby(lines, lambda each: bool(each[1])) if filled):
            heads = [_head(*line) for line in block]
            labels = [next(filter(None, map(_LABEL.fullmatch, head)), None) for head in heads]
            # In a block with a line for each action, the label's place is the action.
            if heads[0][:1] == ["shared"] or (len(block) > 1 and sum(map(bool, labels)) <= 1):
                _add_block(events, block, labels, shared=heads[0][:1] == ["shared"])
                continue
            for (_, line), head, label in zip(block, heads, labels, strict=True):
                _add_line(events, line, head, label)
    return events.table(name)


def _head(number: int, line: str) -> list[str]:
    head = line.partition("|")[0].split()
    if "|" not in line or head[:1] in (["ccb"], ["slates"]):
        raise InputError(
            f"Line {number:,} is not of Vowpal Wabbit's text format for contextual bandits, which is what a file of "
            "this name is read as. Slots and slates are not read; name a table .csv."
        )
    return head


def _add_block(
    events: Events, block: list[tuple[int, str]], labels: list[re.Match[str] | None], shared: bool
) -> None:
    labelled = [(place, label) for place, label in enumerate(labels[shared:]) if label]
    if len(labelled) > 1:
        raise InputError(
            f"The event at line {block[0][0]:,} has {len(labelled)} labels. End each with an empty line."
        )
    events.skipped.update(["events have no cost"] * (not labelled))
    for place, label in labelled:
        context = _features(block[0][1]) if shared else ()
        events.add((place, label["cost"], label["prob"]), list(range(len(block) - shared)), [], context)


def _add_line(events: Events, line: str, head: list[str], label: re.Match[str] | None) -> None:
    if label is None:
        events.skipped["events have no cost"] += 1
        return
    events.continuous = head[0] == "ca"
    action = float(label["action"]) - (not events.continuous)
    # Bare numbers beside the label are the other actions that were available.
    others = [int(word) - 1 for word in head if word.isdecimal()]
    events.add((action, label["cost"], label["prob"]), others and [int(action), *others], [], _features(line))


def _features(line: str) -> Iterator[tuple[str, float]]:
    for part in line.split("|")[1:]:
        space, *words = re.split(r"\s+", part.rstrip())
        space, _, scale = space.partition(":")
        for name, _, value in (word.partition(":") for word in words):
            numeric = re.fullmatch(NUMBER, value)
            column = ".".join(filter(None, ["c", space, name if numeric or not value else f"{name}={value}"]))
            yield column, float(scale or 1) * float(value if numeric else 1)
