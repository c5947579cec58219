"""What a log holds and what looks wrong with it, before any estimate."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ope_jax.core.steps import Steps
from ope_jax.logs.formats.sources import is_large
from ope_jax.logs.log import Log
from ope_jax.logs.options import make_options
from ope_jax.logs.read import read_with_schema
from ope_jax.logs.schema.schema import Schema
from ope_jax.logs.stream import stream

RARE = 1e-4  # one such step can outweigh ten thousand others


@dataclass
class Extent:
    count: int = 0
    total: float = 0.0
    low: float = np.inf
    high: float = -np.inf

    def add(self, values: np.ndarray) -> None:
        self.count, self.total = self.count + values.size, self.total + float(values.sum(dtype=np.float64))
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))

    def figures(self) -> dict[str, float]:
        figures = {"min": self.low, "max": self.high, "mean": self.total / self.count}
        return {name: float(np.nan_to_num(value)) for name, value in figures.items()}


@dataclass
class Overview:
    spreads: dict[str, Extent] = field(default_factory=lambda: defaultdict(Extent))
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, steps: Steps) -> None:
        returns = np.add.reduceat(steps.rewards, steps.starts, dtype=np.float64)
        columns = {"lengths": steps.lengths, "rewards": steps.rewards, "returns": returns}
        marks: dict[str, Any] = {}
        if steps.actions is not None:
            columns["actions"] = steps.actions
        if steps.behavior_logp is not None:
            columns["propensities"] = probs = np.exp(np.minimum(steps.behavior_logp, 700))
            marks |= {"impossible": steps.behavior_logp == -np.inf, "rare": (probs > 0) & (probs < RARE)}
        if steps.behavior_probs is not None:
            never = steps.behavior_probs == 0
            available = True if steps.action_mask is None else steps.action_mask
            marks["uncovered"] = (never & available).reshape(len(never), -1).any(1)
        if steps.terminated is not None:
            cut = steps.truncated & ~steps.terminated
            marks |= {"terminated": steps.terminated, "truncated": cut, "unfinished": steps.unfinished}
        for name, values in columns.items():
            self.spreads[name].add(values)
        self.counts.update({name: int(np.count_nonzero(mark)) for name, mark in marks.items()})

    def warnings(self) -> Iterator[str]:
        if count := self.counts["impossible"]:
            yield f"{count:,} logged actions have propensity 0, so the log contradicts itself."
        if count := self.counts["rare"]:
            yield f"{count:,} propensities are below {RARE}; a few steps may then carry most of the weight."
        if count := self.counts["uncovered"]:
            yield f"At {count:,} steps an action had probability 0; no candidate can be judged on it."
        if self.spreads["returns"].low == self.spreads["returns"].high:
            yield "Every episode has the same return, so the log cannot tell candidates apart."


def summarize(path: Path | list[Path], **options: Any) -> dict[str, Any]:
    """Plain data, fit for JSON. Episodes that start late are counted in, unless `late` says otherwise."""
    options.setdefault("late", "keep")
    batches: Any
    if is_large(path) and not make_options(options).in_parts:
        batches = stream(path, **options)
        schema = batches.schema
    else:
        whole, schema = read_with_schema(path, make_options(options))
        batches = [whole]
    totals = Overview()
    for log in batches:
        totals.add(log.steps)
    spreads = {name: spread.figures() for name, spread in totals.spreads.items()}
    ends = {end: totals.counts[end] for end in ("terminated", "truncated", "unfinished")}
    return {
        "episodes": totals.spreads["lengths"].count,
        "steps": totals.spreads["rewards"].count,
        **{name: spreads.get(name) for name in ("lengths", "rewards", "returns", "propensities")},
        "ends": ends if any(ends.values()) else None,
        "actions": _actions(log, schema) | spreads["actions"] if "actions" in spreads else None,
        "observations": _observations(log, schema),
        "candidates": list(log.names),
        "columns": {role.replace(":", "_"): list(part.columns) for role, part in schema.layout.parts.items()},
        "notes": [*log.notes, *totals.warnings()],
    }


def _actions(log: Log, schema: Schema) -> dict[str, Any]:
    space, probs = schema.actions, log.steps.behavior_probs
    return {
        "discrete": space.discrete,
        "shape": list(np.asarray(log.steps.actions).shape[1:]),
        "count": space.count or (None if probs is None else probs.shape[-1]),
        "labels": list(space.labels),
    }


def _observations(log: Log, schema: Schema) -> dict[str, Any] | None:
    if log.steps.observations is None:
        return None
    return {
        "states": schema.observations.states,
        "shape": list(log.steps.observations.shape[1:]),
        "categories": {x.name: list(x.categories) for x in schema.observations.columns if x.categories},
    }
