"""The first four stages of `evaluate`, for tests that look at what the models made of a log."""

import ope_jax as ope
from ope_jax.evaluation.batches import as_batches
from ope_jax.evaluation.check_and_count import check_and_count
from ope_jax.evaluation.request import Bounds, Request
from ope_jax.evaluation.scoring import score_batches
from ope_jax.inference.question import Question
from ope_jax.models.automatic import choose_learners, fit_models


def annotated(log, candidates, gamma=1.0, q="auto", behavior="auto", **task):
    """The scored batch, and the models' remarks with any broken candidates among the findings."""
    task, batches = ope.Task(gamma, **task), as_batches(log, candidates)
    learners = choose_learners(batches.first, task, q, behavior)
    request = Request(task, None, (), 0.95, Bounds(None, None), 0, None, False, Question(), False)
    checked = check_and_count(batches, request, fitting=any(learners))
    models = fit_models(checked.sample, learners, task)
    ((batch, scored),) = score_batches(checked, models).batches("")
    return batch, models.remarks._replace(findings=(*models.remarks.findings, *scored.broken.values()))
