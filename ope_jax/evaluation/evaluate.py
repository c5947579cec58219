"""The checked layer, in six stages: batch, check, fit, score, reduce, explain."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np

from ope_jax.candidates.step_distributions import CandidatesLike
from ope_jax.core.checks import check_gamma
from ope_jax.core.findings import check_assumptions
from ope_jax.estimators.estimator import Estimator
from ope_jax.evaluation.batches import LogLike, as_batches, read_if_needed
from ope_jax.evaluation.check_and_count import CheckedLog, check_and_count
from ope_jax.evaluation.estimator_choice import plan_estimates, wanted_estimators, wants_marginal
from ope_jax.evaluation.explaining import explain
from ope_jax.evaluation.groups import reduce_in_groups
from ope_jax.evaluation.parts import parts_of_log
from ope_jax.evaluation.progress import wants_progress
from ope_jax.evaluation.request import Bounds, Request, ask, candidate_names
from ope_jax.evaluation.scoring import score_batches
from ope_jax.inference.bounds import check_bounds
from ope_jax.inference.evidence import Evidence
from ope_jax.logs.log import Log
from ope_jax.models.automatic import ModelOption, Models, choose_learners, fit_models
from ope_jax.models.interface import Task
from ope_jax.report.report import Report

if TYPE_CHECKING:
    from ope_jax.logs.formats.sources import Source
    from ope_jax.logs.options import ReadOptions


def evaluate(
    log: "LogLike | Source",
    candidates: CandidatesLike | None = None,
    *,
    gamma: float | None = None,
    names: Sequence[str] | None = None,
    estimators: Iterable[str | Estimator] | None = None,
    q: ModelOption = "auto",
    behavior: ModelOption = "auto",
    assume: Iterable[str] = (),
    continuing: bool = False,
    minimize: bool | str | Sequence[str] = False,
    against: str | None = None,
    require: str | None = None,
    margin: float | Mapping[str, float] = 0.0,
    anytime: bool = False,
    confidence: float = 0.95,
    reward_bounds: tuple[float, float] | None = None,
    return_bounds: tuple[float, float] | None = None,
    bootstrap: int = 0,
    seed: int = 0,
    progress: bool | None = None,
    compile: bool | None = None,
    all_hosts: bool = False,
    **reading: "Unpack[ReadOptions]",
) -> Report:
    """Each candidate's value, how sure that is, and which candidates the log supports.

    Args:
        log: a data frame, files or whatever else `read` takes; `Episodes`, a `Log`, a `stream`, or any re-iterable
            of `Episodes`, `Log`s or (episodes, candidates) pairs.
        candidates: `Scores`, `ActionProbs`, `Tabular`, `Policies`, or a distribution whose arrays lead with
            [K, N, H]; by default those in the log.
        gamma: the discount, in [0, 1]. It may be left out if every episode has one step.
        names: one for each candidate.
        estimators: names, or your own `Estimator`s; by default every standard one that the inputs allow.
        q: "auto" fits a Q-model when the inputs allow, None never does; or a scikit-learn regressor, a
            `Training`, a model from `fit_q`, or your own `Learner`.
        behavior: the same, with a classifier, for the logging policy when its propensities were not logged.
        assume: what no log can check but you know: "complete_state", "no_confounding". An estimate that
            rests on one recommends a candidate only if it is named here.
        continuing: value the task as if it had no time limit, by bootstrapping from the Q-model.
        minimize: lower is better: for every metric, or for those named.
        against: a candidate, such as the live policy, that gains are measured from in place of the log's mean.
        require: a candidate for the gate: `report.passed` says if it is shown better on every metric.
        margin: by more than this; negative for "no worse than". One number, or one by metric.
        anytime: intervals that hold at every look at a growing log.
        confidence: of every interval and bound.
        reward_bounds: (low, high) of any one reward; asks for guaranteed bounds.
        return_bounds: (low, high) of any discounted return; the same, and usually tighter.
        bootstrap: the number of resamples, for percentile and BCa intervals beside the default ones.
        seed: for folds, models and resamples.
        progress: show progress bars; by default, on a terminal or in a notebook.
        compile: whether the kernel is compiled or run on NumPy; by default small jobs use NumPy.
        all_hosts: under `jax.distributed`, each process passes its own episodes and gets the joint report.
        **reading: the options of `read`, such as `columns`, `metrics` and `by`.

    Raises:
        InputError: naming the cause and the place.

    >>> table = {"action": [0, 1] * 50, "reward": [0, 1] * 50, "behavior_prob": [0.5] * 100, "choice_new": [1] * 100}
    >>> ope.evaluate(table).to_dict()["selection"]["recommended"]
    'new'
    """
    check_gamma(1 if gamma is None and not continuing else gamma)
    wanted, named = wanted_estimators(estimators)
    task = Task(
        1.0 if gamma is None else float(gamma),
        continuing,
        seed,
        wants_progress(progress),
        wants_marginal(wanted),
    )
    bounds = Bounds(
        check_bounds("reward_bounds", reward_bounds), check_bounds("return_bounds", return_bounds)
    )
    assumed = check_assumptions(assume)

    log = read_if_needed(log, reading)
    batches = as_batches(log, candidates, all_hosts)
    first, labels = batches.first, candidate_names(names, batches.first)
    metrics = list(getattr(log, "metrics", ())) or [first.header.origin.reward or "reward"]
    questions = ask(labels, metrics, minimize, against, anytime, require, margin)
    request = Request(
        task, wanted, assumed, confidence, bounds, bootstrap, compile, all_hosts, questions[0], gamma is None
    )
    learners = choose_learners(first, task, q, behavior, named)
    checked = check_and_count(batches, request, fitting=any(learners))
    if isinstance(log, Log) and (log.metrics or log.segments):
        parts = [_evidence(*part, labels) for part in parts_of_log(log, checked, learners, questions)]
        return Report(parts[0], parts)
    return Report(_evidence(checked, fit_models(checked.sample, learners, task), labels))


def _evidence(checked: CheckedLog, models: Models, names: list[str]) -> Evidence:
    scored = score_batches(checked, models)
    agenda = plan_estimates(scored)
    with np.errstate(all="ignore"):  # what overflows or is undefined is caught by its verdict
        return explain(reduce_in_groups(scored, agenda), agenda, names)
