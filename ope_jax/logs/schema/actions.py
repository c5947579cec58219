"""What the logged actions are, and their numbers."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ope_jax.core.checks import Place, require_indices
from ope_jax.core.errors import InputError
from ope_jax.logs.formats.table import key, listing, natural
from ope_jax.logs.formats.values import (
    NOT_A_VALUE,
    Text,
    Values,
    as_text,
    is_number,
    label,
    one_a_row,
    require_cells,
)
from ope_jax.logs.options import MAX_ACTIONS, Options
from ope_jax.logs.schema.layout import Layout
from ope_jax.logs.schema.profile import FEW, MAX_LABELS, Profile, Seen, stems


@dataclass(frozen=True)
class ActionSpace:
    discrete: bool
    labels: tuple[str, ...] = ()  # of actions 0, 1, ..., unless those are their labels
    count: int | None = None  # if the log or the user says
    logged: tuple[int, ...] = ()  # otherwise, those that occur
    sizes: tuple[int, ...] = ()  # of each part of an action, if the format says


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    texts = sorted(labels)
    return tuple(sorted(texts, key=float) if all(map(is_number, texts)) else sorted(texts, key=natural))


def vocabulary(seen: Seen, title: str) -> tuple[str, ...]:
    """A column's labels in order, unless it is a column of numbers with something else in a few cells."""
    if seen.labels is None:
        raise InputError(
            f"{title} mixes text with fractions, or has more than {MAX_LABELS:,} different values."
        )
    strays = sorted(text for text in seen.labels if not is_number(text))
    numeric = seen.labels.difference(strays)
    blank = any(text.lower() in NOT_A_VALUE or text.startswith("#") for text in strays)
    measured = len(numeric) > 10 * len(strays) or any("." in text for text in numeric)
    if strays and numeric and (blank or measured):
        raise InputError(
            f"{title} holds numbers, but also {listing(map(repr, strays), 3)}. Correct those cells."
        )
    return in_order(seen.labels)


def look_alikes(labels: Sequence[str]) -> str:
    """The labels that differ only in case or punctuation at the end, for a message."""
    stripped = [key(text).rstrip(".\0") for text in labels]
    counts = Counter(stripped)
    return listing(repr(text) for text, core in zip(labels, stripped, strict=True) if counts[core] > 1)


def find_actions(profile: Profile, layout: Layout, options: Options) -> ActionSpace:
    seen = profile.seen["action"]
    declared = options.actions
    if "action" not in layout.parts:
        count = declared if isinstance(declared, int) else len(declared or ()) or None
        return ActionSpace(False) if options.continuous else ActionSpace(True, count=count)
    title = layout.title("action")
    headed = [layout.parts[role].labels for role in layout.distributions if layout.parts[role].labels]
    widths = {role: profile.shapes[role][0] for role in layout.distributions}
    labels: tuple[str, ...] = ()
    # Choices among a few amounts, or a few large ids, are of labels. The amounts' propensities are no densities.
    choosing = any(role.startswith("choice:") for role in layout.parts) and not (
        declared or widths or options.continuous
    )
    few = choosing and 0 < len(profile.amounts) <= min(FEW, profile.rows / 10) and not profile.above_one
    if isinstance(declared, (list, tuple)):
        labels = tuple(map(label, declared))
    elif few and (not seen.whole or seen.high >= FEW):
        labels = in_order(map(label, profile.amounts))
    elif options.continuous or not (seen.whole or seen.text or headed or declared):
        if seen.text or widths:
            cause = "it holds text" if seen.text else f"{layout.title(next(iter(widths)))} lists actions"
            raise InputError(f"{title} holds continuous actions, but {cause}.")
        return ActionSpace(False)
    elif headed:
        labels = in_order(map(label, headed[0]))
    elif seen.text and widths:
        unlabelled = layout.title(next(iter(widths)))
        raise InputError(f"{unlabelled} does not say which action is which: list them in order as actions.")
    elif seen.text or (
        seen.labels and not widths and not declared and not 0 <= seen.low <= seen.high < MAX_ACTIONS
    ):
        labels = vocabulary(seen, title)
        if alike := look_alikes(labels):
            raise InputError(
                f"{title} has labels that look alike: {alike}. List the true labels as actions; "
                "other letter cases are then matched to them."
            )
    elif seen.low < 0 and not widths and not declared:
        return ActionSpace(False)  # several whole numbers a step, some negative: not indices
    if (labels or widths) and math.prod(profile.shapes["action"]) > 1:
        raise InputError(
            f"{title} has several parts in each row, so its actions cannot be listed one by one."
        )
    count = declared if isinstance(declared, int) else len(labels) or next(iter(widths.values()), None)
    if labels and count != len(labels):
        raise InputError(
            f"actions is {count}, but the log names {len(labels)}: {listing(labels)}. List them all."
        )
    for role, width in widths.items():
        if width != count:
            raise InputError(f"{layout.title(role)} covers {width} actions, but there are {count}.")
    _refuse_split_candidates(profile, layout)
    if not seen.text and labels == tuple(map(str, range(len(labels)))):
        labels = ()
    return ActionSpace(
        True, labels, count, () if count else tuple(sorted(map(int, seen.labels or ()))), options.sizes
    )


def _refuse_split_candidates(profile: Profile, layout: Layout) -> None:
    logged = set(map(key, profile.seen["action"].labels or ()))
    for stem, roles in stems(layout).items():
        endings = {key(role[5 + len(stem) :].removeprefix("_")) for role in roles}
        if profile.sum_to_one[stem] and logged and logged <= endings:
            first = layout.title(roles[0])
            raise InputError(
                f"{listing(map(layout.title, roles))} may be {len(roles)} candidates, or one candidate's "
                f"probability of each action. For one, say --column 'probs_{stem or 'NAME'}="
                f"{first.rpartition('_')[0]}_*'; for several, --column {first}={first} and so on."
            )


def positions(texts: Sequence[str], labels: Sequence[str]) -> np.ndarray:
    """The place of each text among `labels`, or -1. Case and spelling count only if they must."""

    def loosely(text: str) -> Any:
        return float(text) if is_number(text) else {"false": 0.0, "true": 1.0}.get(key(text), key(text))

    exact = {text: i for i, text in enumerate(labels)}
    if all(text in exact for text in texts):
        return np.array([exact[text] for text in texts], np.int32)
    loose = {loosely(text): i for i, text in enumerate(labels)}
    loose = loose if len(loose) == len(exact) else {}
    return np.array([exact.get(text, loose.get(loosely(text), -1)) for text in texts], np.int32)


def encode_actions(column: Values, space: ActionSpace, title: str, place: Place) -> np.ndarray:
    """Integers for discrete actions, floats for continuous ones."""
    if not space.discrete:
        return column.astype(np.float32 if column.dtype == np.float32 else np.float64, copy=False)
    if isinstance(column, np.ndarray) and column.shape[1:] == (1,):
        column = column[:, 0]
    if not space.labels:
        if space.count or column.ndim > 1:
            require_indices(column, space.count or MAX_ACTIONS, title, place)
        return column.astype(np.int32, copy=False)
    text = as_text(column.view(np.uint8) if getattr(column, "dtype", None) == np.bool_ else column)
    found = positions(list(text.labels), space.labels)
    require_cells(found >= 0, text, title, place, f"the actions are {listing(space.labels)}")
    return found[text.codes]


def by_action(column: np.ndarray, role: str, layout: Layout, space: ActionSpace) -> np.ndarray:
    """[rows, A] with its columns in the order of the actions' numbers."""
    headings = [label(text) for text in layout.parts[role].labels]
    if not headings:
        return column
    labels = space.labels or tuple(map(str, range(len(headings))))
    found = positions(headings, labels)
    if sorted(found) != list(range(len(labels))):
        raise InputError(
            f"{layout.title(role)} are about {listing(headings)}; the actions are {listing(labels)}."
        )
    return column[:, np.argsort(found)]


def encode_choices(
    column: Values, logged: np.ndarray, space: ActionSpace, title: str, place: Place
) -> np.ndarray:
    """A candidate's own actions, numbered and shaped like the `logged` ones."""
    if not space.discrete or logged.ndim > 1:
        if isinstance(column, Text) or column.size != logged.size:
            raise InputError(
                f"{title} must hold an action for each row, in numbers, as the action column does."
            )
        return column.reshape(logged.shape).astype(logged.dtype)
    text = as_text(column if isinstance(column, Text) else one_a_row(column, title) + 0)
    known = space.labels or tuple(map(str, range(space.count) if space.count else space.logged))
    found = positions(list(text.labels), known)
    rule = (
        f"that is no known action; those are {listing(known)}. If it is one that was never logged, list them all in "
        f"actions; if the column is no candidate, set {title} to none"
    )
    require_cells(found >= 0, text, title, place, rule)
    return (found if space.labels else np.array(known, np.int32)[found])[text.codes]
