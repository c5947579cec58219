"""Cross-fitting for networks: each episode is scored by the model that was fitted on the other fold."""

from typing import Any

import numpy as np

from ope_jax.candidates.scores import map_logged
from ope_jax.core.arrays import hash_ids
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps

FOLDS = 2
FIT_CELLS = 2**26  # numbers held for one fit
LEAST_EPISODES = 16


def can_fold(steps: Steps, seed: int) -> bool:
    return len(np.unique(steps.folds(FOLDS, seed))) == FOLDS


def require_folds(steps: Steps, seed: int, model: str) -> None:
    if not can_fold(steps, seed):
        raise InputError(
            f"Too few independent episodes ({len(np.unique(steps.units))}) to fit {model}: "
            "each episode is scored by a model fitted on others. Log more episodes."
        )


def fold_rows(steps: Steps, seed: int) -> list[np.ndarray]:
    """For each fold, the positions of its steps."""
    fold = steps.folds(FOLDS, seed)[steps.episode]
    return [np.flatnonzero(fold == index) for index in range(FOLDS)]


def thinned(steps: Steps, candidates: Any, cells: int, seed: int) -> tuple[Steps, Any]:
    """As many random episodes as a fit can hold, at `cells` numbers a step, in a random order."""
    count = max(len(steps.lengths) * FIT_CELLS // (cells * len(steps.rewards)), LEAST_EPISODES)
    rows = np.lexsort((steps.ids, hash_ids(steps.ids, seed + 1)))
    if count < len(rows):
        fold = steps.folds(FOLDS, seed)[rows]
        rows = np.concatenate([rows[fold == index][: count // FOLDS] for index in range(FOLDS)])
    at = steps.where(rows)
    return steps.take(rows), map_logged(candidates, lambda x: x[:, at])
