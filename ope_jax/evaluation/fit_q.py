"""A Q-model that users fit once and keep, whichever kind it is."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.interface import Reach
from ope_jax.candidates.scores import Scores
from ope_jax.candidates.step_distributions import CandidatesLike
from ope_jax.core.arrays import Array
from ope_jax.core.checks import check_gamma
from ope_jax.core.episodes import Episodes
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Finding
from ope_jax.evaluation.batches import as_batches
from ope_jax.evaluation.check_and_count import checked
from ope_jax.logs.log import Log
from ope_jax.models.automatic import q_learner, with_bandwidth, with_choices
from ope_jax.models.interface import OTHER_CANDIDATES, CrossFitting, Fitted, Task
from ope_jax.models.training import Training

FINGERPRINT_STEPS = 2**14
SAME = 1e-4


@dataclass(frozen=True, repr=False)
class QModel(CrossFitting):
    """Cross-fitted Q for K candidates, from `fit_q`. Give it to `evaluate` as `q`, or use `score`.

    Args:
        values: [K] the direct method's estimate on the log it was fitted on; NaN where the fit failed.
        fitted: the model itself.
        task: what it was fitted for.
        fingerprint: what the candidates did on some of those episodes, to know them again by.

    >>> def estimates(model: ope.QModel, episodes, candidates):
    ...     return ope.estimate(episodes, model.score(episodes, candidates), gamma=model.task.gamma)
    """

    values: np.ndarray
    fitted: Fitted
    task: Task
    fingerprint: Batch

    @property
    def findings(self) -> list[Finding]:
        """What went wrong, such as a candidate whose fit has not converged. Empty if nothing did."""
        return list(self.fitted.remarks.findings)

    @property
    def convergence(self) -> dict[str, list[Any]] | None:
        """The "updates" so far, and each candidate's held-out "loss" and "value" then. None for a table."""
        return self.fitted.remarks.details.get("convergence")

    def score(self, episodes: Episodes | Log, candidates: CandidatesLike | None = None) -> Scores:
        """`ope.score` with q and v filled in, ready for `ope.estimate`."""
        batch = _prepared(episodes, candidates, self.task.seed)
        steps, scores = batch.steps, self.fit(batch, self.task).annotate(batch).scores
        episodes = episodes.episodes if isinstance(episodes, Log) else episodes
        (count, horizon), rows = np.shape(episodes.rewards), np.flatnonzero(episodes.lengths)

        def spread(shape: tuple[int, ...], index: tuple[np.ndarray, ...], values: Array) -> np.ndarray:
            padded = np.zeros((len(values), *shape), values.dtype)
            np.moveaxis(padded, 0, -1)[index] = values.T
            return padded

        per_step = partial(spread, (count, horizon), (rows[steps.episode], steps.step))
        return Scores(**scores.map_logged(per_step, partial(spread, (count,), (rows,))).given)

    def fit(self, batch: Batch, task: Task) -> Fitted:
        """As a learner it fits nothing, but refuses another task or other candidates."""
        self.require_task(batch.count, task)
        seen, expected = self.fingerprint, self.fingerprint.scores.logp
        if batch.reach < Reach.ANY_STATE:  # known only on the episodes that both logs hold
            _, ours, theirs = np.intersect1d(seen.steps.ids, batch.steps.ids, return_indices=True)
            expected, seen = expected[:, seen.steps.where(ours)], batch.take(theirs)
        else:
            scoring = replace(batch.scoring, bandwidth=seen.scoring.bandwidth)
            seen = Batch(seen.steps, batch.candidates, scoring)
        if expected.size and not np.allclose(seen.scores.logp, expected, SAME, SAME, equal_nan=True):
            raise InputError(OTHER_CANDIDATES)
        return self.fitted

    def require_task(self, count: int, task: Task) -> None:
        if count != len(self.values):
            raise InputError(f"Q was fitted for {len(self.values)} candidates, not {count}.")
        for name in ("gamma", "continuing"):
            fitted, asked = getattr(self.task, name), getattr(task, name)
            if fitted != asked:
                raise InputError(f"Q was fitted with {name}={fitted}, not {asked}.")

    def __repr__(self) -> str:
        kind = "network" if self.convergence else "table" if self.fitted.remarks.counted else "ridge"
        return f"QModel({kind}, gamma={self.task.gamma}, values={self.values}, {len(self.findings)} findings)"


def fit_q(
    episodes: Episodes | Log,
    candidates: CandidatesLike | None = None,
    *,
    gamma: float,
    continuing: bool = False,
    training: Training | None = None,
    start: QModel | None = None,
    seed: int = 0,
    progress: bool = False,
) -> QModel:
    """Fitted Q evaluation of all candidates at once: counts for integer states, ridge for one step, or else a network.

    The result depends on the arguments alone, and none is changed.

    Args:
        episodes: the log, with observations.
        candidates: `ActionProbs`, `Tabular` or `Policies`; by default those in the log.
        gamma: the discount, in [0, 1].
        continuing: value the task as if it had no time limit.
        training: asks for a network, and says how to fit it.
        start: an earlier model. A network carries on from it, with the same folds, and needs fewer updates.
        seed: for folds and training.
        progress: show a progress bar.

    >>> actions = np.arange(100)[:, None] % 2
    >>> episodes = ope.Episodes(1.0 * actions, np.ones(100, int), None, actions, observations=0 * actions)
    >>> ope.fit_q(episodes, ope.Tabular(np.array([[[0.2, 0.8]]])), gamma=1).values.round(3)
    array([0.8])
    """
    check_gamma(gamma)
    if not isinstance(training, Training | None) or not isinstance(start, QModel | None):
        raise InputError("training must be an ope.Training, and start a model from ope.fit_q.")
    task = Task(gamma, continuing, start.task.seed if start else seed, progress, reused=True)
    batch = _prepared(episodes, candidates, task.seed)
    if start:
        start.require_task(batch.count, task)
    fitted = q_learner(training, required=True, start=start.fitted if start else None).fit(batch, task)
    assert fitted is not None
    openings = fitted.annotate(batch.openings()).scores
    some = batch.random_part(FINGERPRINT_STEPS).with_scores()
    fingerprint = Batch(some.steps, some.scores, some.scoring)  # which keeps no hold on the candidates
    return QModel(np.average(np.asarray(openings.v), 1, batch.steps.weights), fitted, task, fingerprint)


def _prepared(episodes: Episodes | Log, candidates: CandidatesLike | None, seed: int) -> Batch:
    if not isinstance(episodes, Episodes | Log):
        raise InputError(f"Expected ope.Episodes or a log from ope.read, got {type(episodes).__name__}.")
    batch = as_batches(episodes, candidates).with_keys().first
    if batch.given:
        raise InputError("Q needs each candidate's whole distribution: ope.ActionProbs, Tabular or Policies.")
    if batch.steps.observations is None:
        raise InputError("Fitting Q needs the log's observations.")
    return with_bandwidth(with_choices(checked(batch), seed))
