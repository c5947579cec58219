"""What must be known of the whole log before any part of it is packed, gathered piece by piece."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ope_jax.core.checks import ROUNDING, SUM_TOLERANCE, Place, require
from ope_jax.core.errors import InputError
from ope_jax.logs.formats.values import Text, Values, is_empty, is_whole, label
from ope_jax.logs.schema.layout import Layout
from ope_jax.logs.schema.rows import Rows, is_log_probability, is_probability, size
from ope_jax.logs.schema.seams import Seams

MAX_LABELS = 2**20
FEW = 256  # actions


@dataclass
class Seen:
    """The kinds of value in one column."""

    text: bool = False
    whole: bool = True
    low: float = np.inf
    high: float = -np.inf
    labels: set[str] | None = field(default_factory=set)  # None if they are fractions, lists or too many

    def add(self, column: Values) -> None:
        found: Any = None
        column = column[:, 0] if getattr(column, "shape", ())[1:] == (1,) else column
        if isinstance(column, Text):
            self.text, found = True, column.labels
        elif self.whole and is_whole(column):
            self.low, self.high = min(self.low, column.min().item()), max(self.high, column.max().item())
            if self.labels is not None and column.ndim == 1:
                small = self.low >= 0 and self.high < MAX_LABELS
                found = np.flatnonzero(np.bincount(column.astype(np.intp))) if small else np.unique(column)
        else:
            self.whole = False
        if found is None or self.labels is None or max(len(found), len(self.labels)) > MAX_LABELS:
            self.labels = None
        else:
            self.labels.update(filter(None, map(label, found)))


@dataclass
class Cells:
    """Enough of an observation column to fill its empty cells, and to know its commonest labels."""

    rows: int = 0
    empty: int = 0
    total: Any = 0.0
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, column: Values) -> None:
        self.rows += len(column)
        if isinstance(column, Text) and len(self.counts) <= MAX_LABELS:
            self.counts.update(dict(zip(column.labels, np.bincount(column.codes).tolist(), strict=False)))
            self.empty += self.counts.pop("", 0)
        elif not isinstance(column, Text) and (column.ndim == 1 or column.shape[1:] == (3,)):  # or a date
            total = column.sum(0, dtype=float)
            if np.isnan(total).any():
                self.empty, total = self.empty + int(is_empty(column).sum()), np.nansum(column, 0, float)
            self.total = self.total + total


@dataclass
class Profile:
    rows: int = 0
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of one row, by role
    seen: dict[str, Seen] = field(default_factory=lambda: defaultdict(Seen))
    cells: dict[str, Cells] = field(default_factory=lambda: defaultdict(Cells))
    times: tuple[float, float] = np.inf, -np.inf  # the earliest and the latest; NaN if some cell holds none
    fractions: set[str] = field(default_factory=set)  # the probabilities that are not all 0 or 1
    amounts: set[float] = field(default_factory=set)  # numeric actions, until there are more than a few
    first_step: float = np.inf
    certain: int = 0  # rows whose propensity is exactly 1
    above_one: str = ""  # the refusal to give if the actions prove to be discrete
    logits_fit: bool = True
    seams: Seams = field(default_factory=Seams)
    sum_to_one: dict[str, bool] = field(default_factory=dict)  # candidates that share the stem of their names

    def add(self, rows: Rows, layout: Layout, place: Place, source: str) -> None:
        self.rows += size(rows)
        for role, column in rows.items():
            shape = () if isinstance(column, Text) else column.shape[1:]
            if self.shapes.setdefault(role, shape) != shape:
                title = layout.title(role.partition("/")[0] if role not in layout.parts else role)
                raise InputError(f"{title} has shape {shape} in each row, but {self.shapes[role]} earlier.")
            if is_probability(role) or is_log_probability(role):
                self._add_probabilities(role, column, layout.title(role), place, source)
        self._add_observations(rows)
        if "action" in rows:
            self.seen["action"].add(actions := rows["action"])
            choosing = any(role.startswith("choice:") for role in rows) and len(self.amounts) <= FEW
            if choosing and not isinstance(actions, Text) and actions.ndim == 1:
                self.amounts.update(np.unique(actions)[: FEW + 1])
        if "time" in rows:
            self.times = (
                np.minimum(self.times[0], rows["time"].min()),
                np.maximum(self.times[1], rows["time"].max()),
            )
        if "step" in rows:
            self.first_step = min(self.first_step, rows["step"].min())
        if "behavior_logits" in rows and self.logits_fit:
            self.logits_fit = _logits_fit(rows)
        for stem, roles in stems(layout).items():
            close = np.abs(sum(rows[role][:1000] for role in roles if role in rows) - 1) <= SUM_TOLERANCE
            self.sum_to_one[stem] = self.sum_to_one.get(stem, True) and bool(np.all(close))

    def _add_probabilities(
        self, role: str, column: np.ndarray, title: str, place: Place, source: str
    ) -> None:
        one = 1 if is_probability(role) else 0
        top = column.max()
        if role not in self.fractions and not (is_whole(column) and top == 1):
            self.fractions.add(role)
        if role.startswith("behavior") and top >= one:
            self.certain += int(np.count_nonzero(column == one))
        if top > one + ROUNDING and not self.above_one:
            rule = "a probability lies in [0, 1]" if one else "the log of a probability is at most 0"
            try:
                require(column <= one + ROUNDING, column, title, place, rule)
            except InputError as error:
                self.above_one = f"{source}: {error} If these are densities, set actions to 'continuous'."

    def _add_observations(self, rows: Rows) -> None:
        alone = "observation/1" not in rows
        for role in [role for role in rows if role.startswith("observation/")]:
            now, after = rows[role], rows.get("next_" + role)
            self.cells[role].add(now)
            if isinstance(now, Text) or (alone and now.ndim == 1):
                self.seen[role].add(now)
                if isinstance(after, Text) and isinstance(now, Text):
                    self.seen[role].add(after)
                elif isinstance(after, np.ndarray) and (known := after[np.isfinite(after)]).size:
                    self.seen[role].add(known)
            else:
                self.seen[role].labels, self.seen[role].whole = None, False


def stems(layout: Layout) -> dict[str, list[str]]:
    """Candidate columns such as prob_new_left and prob_new_right, which may be meant as one candidate."""
    groups = defaultdict(list)
    for role in layout.parts:
        if role.startswith("prob:") and role not in layout.named:
            groups[role[5:].rpartition("_")[0]].append(role)
    return {stem: roles for stem, roles in groups.items() if len(roles) > 1}


def logits_to_logp(logits: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log-probability of every action, [rows, A] or [rows, parts, A], and of the logged one [rows]."""
    shifted = logits.astype(np.float64).reshape(*actions.shape, -1)
    shifted -= shifted.max(-1, keepdims=True)
    logp = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    chosen = np.take_along_axis(logp, actions.astype(np.intp)[..., None], -1)
    return logp, chosen.reshape(len(logp), -1).sum(1)


def _logits_fit(rows: Rows) -> bool:
    """RLlib also keeps Q-values and Gaussians' parameters in this column, so believe only what checks out."""
    logits, actions = rows["behavior_logits"], rows.get("action")
    if not isinstance(actions, np.ndarray) or not is_whole(actions) or not np.isfinite(logits.max(1)).all():
        return False
    count, left = divmod(logits.shape[1], actions[0].size)
    if left or actions.min() < 0 or actions.max() >= count:
        return False
    chosen = logits_to_logp(logits, actions)[1]
    if "behavior_logp" in rows:
        return bool(np.allclose(chosen, rows["behavior_logp"], rtol=0, atol=1e-3))
    return "behavior_prob" not in rows or bool(np.allclose(np.exp(chosen), rows["behavior_prob"], rtol=1e-3))
