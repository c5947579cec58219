"""Cross-fitting: each episode is annotated by the model that was fitted on the other fold."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from ope_jax.candidates.batch import Batch, join_batches
from ope_jax.core import budgets
from ope_jax.core.arrays import hash_ids
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps
from ope_jax.models.interface import Annotator, CrossFitting, Fitted, Learner, Remarks, Task

FOLDS = 2
LEAST_EPISODES = 16


def can_fold(steps: Steps, seed: int) -> bool:
    return len(np.unique(steps.folds(FOLDS, seed))) == FOLDS


def require_folds(steps: Steps, seed: int, model: str) -> None:
    if not can_fold(steps, seed):
        raise InputError(
            f"Too few independent episodes ({len(np.unique(steps.units))}) to fit {model}: "
            "each episode is scored by a model fitted on others. Log more episodes."
        )


def fold_episodes(steps: Steps, seed: int) -> list[np.ndarray]:
    fold = steps.folds(FOLDS, seed)
    return [np.flatnonzero(fold == index) for index in range(FOLDS)]


def fold_steps(steps: Steps, seed: int) -> list[np.ndarray]:
    """For each fold, the positions of its steps."""
    return list(map(steps.where, fold_episodes(steps, seed)))


def fitting_rows(steps: Steps, cells: float, seed: int) -> np.ndarray:
    """As many random episodes as a fit can hold, at `cells` numbers a step, in a random order."""
    count = max(int(len(steps.lengths) * budgets.FIT_CELLS // (cells * len(steps.rewards))), LEAST_EPISODES)
    rows = np.lexsort((steps.ids, hash_ids(steps.ids, seed + 1)))
    if count >= len(rows):
        return rows
    fold = steps.folds(FOLDS, seed)[rows]
    return np.concatenate([rows[fold == index][: count // FOLDS] for index in range(FOLDS)])


@dataclass(frozen=True)
class CrossFitted(CrossFitting):
    """Any learner, fitted once for each fold."""

    learner: Learner
    role: str  # what it is a model of, for messages
    name: str = ""  # if not that of the learner's class

    def fit(self, batch: Batch, task: Task) -> Fitted:
        require_folds(batch.steps, task.seed, self.role)
        name = self.name or type(self.learner).__name__
        batch = batch.take(np.argsort(batch.steps.ids))  # the log's own order must not matter
        models: list[Any] = [
            self.learner.fit(batch.take(rows), task) for rows in fold_episodes(batch.steps, task.seed)[::-1]
        ]
        if not all(hasattr(model, "annotate") for model in models):
            raise InputError(f"{name}.fit must return an object with a method annotate(batch).")
        note = f"{self.role[0].upper()}{self.role[1:]} was fitted by {name}, cross-fitted by episode."
        remarks = reduce(Remarks.merge, (getattr(model, "remarks", Remarks()) for model in models))
        return Annotator(
            partial(_annotate_folds, name, models, task.seed), remarks.merge(Remarks(notes=(note,)))
        )


def _annotate_folds(name: str, models: list[Fitted], seed: int, batch: Batch) -> Batch:
    folds = fold_episodes(batch.steps, seed)
    parts = [model.annotate(batch.take(rows)) for model, rows in zip(models, folds, strict=True) if len(rows)]
    if not all(isinstance(part, Batch) for part in parts):
        raise InputError(
            f"The annotate of {name} must return batch.with_values(...) or batch.with_propensities(...)."
        )
    whole = join_batches(parts).take(np.argsort(np.concatenate(folds)))
    steps = replace(batch.steps, behavior_logp=whole.steps.behavior_logp)
    return replace(batch, steps=steps, annotated=whole.annotated)
