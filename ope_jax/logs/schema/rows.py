"""From a table's cells to checked rows under the standard names, while their file and row are still known."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from ope_jax.core.checks import Place, require, require_agreement, require_distributions
from ope_jax.core.errors import InputError
from ope_jax.logs.formats import values
from ope_jax.logs.formats.table import Columns
from ope_jax.logs.formats.values import Values
from ope_jax.logs.schema.feature_cells import feature_cells
from ope_jax.logs.schema.layout import Layout
from ope_jax.logs.schema.names import ASKED, ENDS, IDS

# By role; the columns of an observation are "observation/0", "observation/1" and so on.
Rows: TypeAlias = dict[str, Values]


def size(rows: Rows) -> int:
    return len(rows["reward"])


def take(rows: Rows, index: slice | np.ndarray) -> Rows:
    return {role: column[index] for role, column in rows.items()}


def gather(rows: Rows, order: np.ndarray) -> Rows:
    """`take` for a shuffle, which waits on memory and so gains from a thread for each column."""

    def reorder(column: Values) -> Values:
        return column[order] if isinstance(column, values.Text) else column.take(order, axis=0)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return dict(zip(rows, pool.map(reorder, rows.values()), strict=True))


def concatenate(parts: Sequence[Rows]) -> Rows:
    return {role: values.concatenate([part[role] for part in parts]) for role in parts[0]}


def is_probability(role: str) -> bool:
    return role == "behavior_prob" or role.startswith("prob:")


def is_log_probability(role: str) -> bool:
    return role == "behavior_logp" or role.startswith("logp:")


def row_place(columns: Columns, layout: Layout, offset: int) -> Place:
    """Names a row, counting data rows from 1, with its episode and step."""
    known = {
        role: columns[layout.parts[role].columns[0]] for role in ("episode", "step") if role in layout.parts
    }

    def place(row: int) -> str:
        cells = ", ".join(f"{role} {values.label(cells[row]) or '?'}" for role, cells in known.items())
        return f"row {offset + row + 1:,}" + (f" ({cells})" if cells else "")

    return place


def parse(columns: Columns, layout: Layout, place: Place) -> Rows:
    rows: Rows = {}
    if "action" in layout.parts and layout.parts.keys() & {"episode", "step", *ENDS}:
        rows["closing"], columns = _closing_rows(columns, layout)
    for role, part in layout.parts.items():
        if role in IDS:
            rows[role] = values.joint_ids(
                [values.identities(columns[name], name, place) for name in part.columns]
            )
        elif role in ASKED:
            rows[role] = values.joint_ids(
                [_labels(columns[name], name, place, role) for name in part.columns]
            )
        elif role == "reward" and len(part.columns) > 1:
            each = [
                _scalars(role, values.one_a_row(columns[name], name), name, place) for name in part.columns
            ]
            rows[role] = np.column_stack(each)
        elif role == "time" and not layout.needs_time:
            cells = columns[part.columns[0]]
            rows[role] = values.times(cells).astype(float) if cells.ndim == 1 else np.full(len(cells), np.nan)
        elif role.startswith("choice:"):
            rows[role] = values.numbers_or_text(columns[part.columns[0]], part.columns[0], place)
        elif role.endswith("observation"):
            for i, name in enumerate(part.columns):
                rows[f"{role}/{i}"] = feature_cells(columns[name], name, place, role != "observation")
        elif role == "action" and len(part.columns) == 1 and "." not in part.columns[0]:
            rows[role] = values.numbers_or_text(columns[part.columns[0]], part.columns[0], place)
        elif role in ("action", "behavior_logits") or role in layout.distributions:
            rows[role] = _vectors(role, columns, layout, place)
        else:
            name = part.columns[0]
            rows[role] = _scalars(role, values.one_a_row(columns[name], name), name, place)
    for role in filter(is_log_probability, layout.parts):
        twin = role.replace("logp", "prob", 1)
        if twin in rows:
            expected = np.exp(np.minimum(rows[role], 700))
            require_agreement(rows.pop(twin), False, expected, layout.title(twin), layout.title(role), place)
    _settle_ends(rows, layout, place)
    return rows


def _labels(cells: np.ndarray, name: str, place: Place, role: str) -> Values:
    text = values.as_text(values.one_a_row(cells, name))
    rule = f"every row needs a {role}. Fill such cells with a label of their own, or leave their rows out"
    values.require_cells(text.labels != "", text, name, place, rule)
    return text


def _closing_rows(columns: Columns, layout: Layout) -> tuple[np.ndarray, Columns]:
    """[rows] those with neither an action nor a propensity; and the cells, with theirs filled in to pass the checks."""
    closing = values.is_empty(columns[layout.parts["action"].columns[0]])
    for role in layout.parts.keys() & {"action", "behavior_prob", "behavior_logp"} if closing.any() else ():
        closing &= np.all([values.is_empty(columns[name]) for name in layout.parts[role].columns], 0)
    if closing.all() or not closing.any():
        return np.zeros_like(closing), columns
    columns, ordinary = dict(columns), int(closing.argmin())
    for role, part in layout.parts.items():
        for name in part.columns if role not in ("episode", "step", "time") else ():
            cells = columns[name] = columns[name].copy()
            if role in ("reward", *ENDS):
                cells[closing & values.is_empty(cells)] = 0
            else:
                cells[closing] = cells[ordinary]
    return closing, columns


def _scalars(role: str, cells: np.ndarray, name: str, place: Place) -> Values:
    if role == "time":
        found = values.times(cells)
        rule = (
            "expected a number, or a time such as 2024-03-01 09:30. If it is something else, set time to none"
        )
        require(np.isfinite(found), cells, name, place, rule)
        return found
    if role in ENDS:
        return values.flags(cells, name, place)
    if role == "step" and cells.dtype.kind == "M":
        raise InputError(f"{name} holds dates, and a step is a whole number. Map time in its place.")
    found = values.numbers(cells, name, place)
    if role == "step":
        if found.dtype.kind != "i":
            whole = (np.abs(found) < 2**53) & (found == np.rint(found))
            require(
                whole,
                found,
                name,
                place,
                "a step is a whole number. For a date or timestamp, map time in its place",
            )
        return found.astype(np.int64, copy=False)
    found = found if found.dtype in (np.float32, np.float64) else found.astype(np.float64)
    if is_log_probability(role):
        require(found < np.inf, found, name, place, "expected a log-probability, and no empty cell")
        return found
    values.require_finite(found, name, place)
    if role == "row_weight":
        require(found > 0, found, name, place, "a weight is positive")
    elif is_probability(role):
        rule = f"a probability is never negative. If these are logs, use {role.replace('prob', 'logp', 1)}"
        require(found >= 0, found, name, place, rule.replace("logp:", "logp_"))
    return found


def _vectors(role: str, columns: Columns, layout: Layout, place: Place) -> Values:
    """[rows, width] from one column of lists, or from several columns."""
    names, title = layout.parts[role].columns, layout.title(role)
    if role == "action" and len(names) == 1 and columns[names[0]].dtype == object:
        return values.numbers_or_text(columns[names[0]], title, place)
    read = values.flags if role == "action_mask" else values.numbers
    blocks = [read(columns[name], name, place) for name in names]
    found = blocks[0] if len(names) == 1 and blocks[0].ndim == 2 else np.column_stack(blocks)
    if found.ndim != 2:
        raise InputError(f"{title} has shape {found.shape}; expected one list for each row.")
    if role == "action":
        values.require_finite(found, title, place)
    elif role not in ("action_mask", "behavior_logits"):
        require_distributions(found, title, place)
    return found


def _settle_ends(rows: Rows, layout: Layout, place: Place) -> None:
    """Leave both `terminated` and `truncated`, or `truncated` alone, or neither."""
    done, terminated, truncated = rows.pop("done", None), rows.get("terminated"), rows.get("truncated")
    if done is not None:
        given = [role for role in ("terminated", "truncated") if role in rows]
        flagged = np.any([rows[role] for role in given] or [np.zeros_like(done)], axis=0)
        agree = done == flagged if len(given) == 2 else done >= flagged
        if terminated is not None:  # d3rlpy's old data sets also flag the row before an episode's last
            early = terminated & ~done & np.append((terminated & done)[1:], True)
            agree, terminated = agree | early, terminated & ~early
            rows["terminated"] = terminated
        # Some loggers keep `done` for terminal states only.
        if truncated is not None:
            agree |= ~done & truncated & ~(done if terminated is None else terminated)
        rule = f"it contradicts {' and '.join(map(layout.title, given))}"
        require(agree, done, layout.title("done"), place, rule)
        if terminated is None:
            rows["terminated"] = done & ~flagged
        elif truncated is None:
            rows["truncated"] = done & ~terminated
    if "terminated" in rows:
        rows.setdefault("truncated", np.zeros(size(rows), bool))
