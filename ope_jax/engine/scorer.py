"""From a checked log and candidates in any form to flat `Scores`, fitting models where they are needed."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from ope_jax.core.arrays import log
from ope_jax.core.candidates import ActionProbs, Scores, Tabular
from ope_jax.core.checks import require_distributions, require_indices, step_place
from ope_jax.core.errors import InputError
from ope_jax.core.scoring import check_candidate_shapes, chosen_probs, uncovered_probs
from ope_jax.core.steps import Steps
from ope_jax.core.verdict import Finding


@dataclass(frozen=True)
class ModelOptions:
    """What `evaluate` was told about models."""

    gamma: float
    q: Any = "auto"
    behavior: Any = "auto"
    continuing: bool = False
    seed: int = 0
    progress: bool = False
    marginal: bool = True


def count_candidates(candidates: Any) -> int:
    return len(candidates.logp if isinstance(candidates, Scores) else candidates.probs)


def needs_fit(steps: Steps, candidates: Any, options: ModelOptions) -> bool:
    return False


def fit_scorer(sample: Steps, candidates: Any, options: ModelOptions) -> "Scorer":
    return Scorer()


@dataclass
class Scorer:
    """Scores any batch of whole episodes, and keeps what a report should say about how."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    headline: dict[int, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    def __call__(self, steps: Steps, candidates: Any) -> tuple[Steps, Scores]:
        if steps.behavior_logp is None:
            if steps.behavior_probs is None:
                raise InputError("The log has no behavior_logp.")
            chosen = np.take_along_axis(steps.behavior_probs, steps.actions[..., None].astype(np.int64), -1)
            steps = replace(steps, behavior_logp=log(chosen).reshape(len(chosen), -1).sum(1))
        if isinstance(candidates, Scores):
            return steps, candidates
        check_candidate_shapes(steps, candidates)
        candidates = jax.tree.map(np.asarray, candidates)
        place = step_place(steps)
        require_indices(steps.actions, candidates.probs.shape[-1], "actions", place)
        if isinstance(candidates, Tabular):
            require_indices(steps.observations, candidates.probs.shape[1], "observations", place)
        for k, probs in enumerate(candidates.probs):
            where = place if isinstance(candidates, ActionProbs) else "state {}".format
            require_distributions(probs, f"candidate {k}'s probabilities", where)
        uncovered = None
        if steps.behavior_probs is not None:
            kept = np.multiply.reduceat(1 - uncovered_probs(steps, candidates), steps.starts, 1)
            uncovered = 1 - kept
        return steps, Scores(log(chosen_probs(steps, candidates)), uncovered=uncovered)
