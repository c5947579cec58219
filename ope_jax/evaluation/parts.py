"""A log's metrics and segments, each as a checked log with its models, sharing the work that they can."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.probabilities import StepProbs
from ope_jax.candidates.scores import StepScores
from ope_jax.core import budgets
from ope_jax.core.checks import require_within
from ope_jax.core.errors import InputError
from ope_jax.evaluation.batches import Batches
from ope_jax.evaluation.census import Census
from ope_jax.evaluation.check_and_count import CheckedLog
from ope_jax.inference.question import Question
from ope_jax.logs.log import Log
from ope_jax.models.automatic import Learners, Models, fit_models
from ope_jax.models.cross_fitting import can_fold


def parts_of_log(
    log: Log, checked: CheckedLog, learners: Learners, questions: list[Question]
) -> Iterator[tuple[CheckedLog, Models]]:
    """For each metric, the whole log and then each segment. Half of the risk goes to the segments, if there are any."""
    request, whole, models = checked.request, _scored_once(checked.sample, learners), None
    if request.all_hosts or (log.metrics and ("q" in whole.given or hasattr(learners.q, "values"))):
        raise InputError(
            "Metrics and segments need one host, and a Q that was fitted before serves only one metric."
        )
    metrics = log.metrics or {log.origin.reward or "reward": log.steps.rewards}
    for (name, rewards), question in zip(metrics.items(), questions, strict=True):
        batch = _labelled(replace(whole, steps=replace(whole.steps, rewards=rewards)), reward=name)
        if request.bounds.rewards:
            require_within(rewards, request.bounds.rewards, name, batch.place, "reward_bounds")
        models = fit_models(batch, learners, request.task, models)
        share = 1 / len(metrics) / (1 + bool(log.segments))
        # Over one step, what a model says of a row does not depend on which others are evaluated with it.
        shared = bool(log.segments) and batch.steps.lengths.max() == 1 and not request.task.continuing
        if shared:
            batch = replace(batch, annotated=StepScores(**models.annotate(batch).scores.given))
            models = replace(models, values=())
        yield _checked(checked, batch, question._replace(share=share)), models
        for label, rows in log.segments.items():
            part = _labelled(batch.take(rows), segment=label)
            own = replace(models, remarks=models.remarks._replace(values={}))
            if not shared:
                fitting = learners if can_fold(part.steps, request.task.seed) else learners._replace(q=None)
                own = fit_models(part, fitting, request.task, models)
            yield (
                _checked(checked, part, question._replace(share=share / len(log.segments), required=None)),
                own,
            )


def _scored_once(batch: Batch, learners: Learners) -> Batch:
    """Networks are run once for all the parts, where no model needs them in other states."""
    scoring, steps = batch.scoring, batch.steps
    cells = batch.count * len(steps.rewards) * ((scoring.told_choices or np.inf) if learners.q else 1)
    if (
        not batch.candidates.compiled
        or batch.given
        or scoring.smoothed
        or 8 * cells > budgets.KEPT_SCORE_BYTES
    ):
        return batch
    if not learners.q:
        return batch.with_scores() if scoring.told_choices or not scoring.kinds[0].discrete else batch
    single = (
        steps.lengths.max() == 1 and np.asarray(steps.actions).ndim == 1 and steps.final_observations is None
    )
    return replace(batch, candidates=StepProbs(batch.action_probs())) if single else batch


def _labelled(batch: Batch, **origin: str | None) -> Batch:
    return replace(batch, header=batch.header._replace(origin=replace(batch.header.origin, **origin)))  # type: ignore[arg-type]


def _checked(whole: CheckedLog, batch: Batch, question: Question) -> CheckedLog:
    census, request = Census.of(batch), replace(whole.request, question=question)
    return CheckedLog(Batches(batch, None, None, 0), request, batch, census, (census.episodes, census.steps))
