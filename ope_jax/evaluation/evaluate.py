"""The checked layer, in six stages: batch, check, fit, score, reduce, explain."""

from collections.abc import Iterable, Sequence

import numpy as np

from ope_jax.candidates.step_distributions import CandidatesLike
from ope_jax.core.checks import check_gamma
from ope_jax.core.findings import check_assumptions
from ope_jax.estimators.estimator import Estimator
from ope_jax.evaluation.batches import LogLike, as_batches
from ope_jax.evaluation.check_and_count import check_and_count
from ope_jax.evaluation.estimator_choice import plan_estimates, wanted_estimators, wants_marginal
from ope_jax.evaluation.explaining import explain
from ope_jax.evaluation.progress import wants_progress
from ope_jax.evaluation.reduction import reduce_log
from ope_jax.evaluation.request import Bounds, Request, candidate_names
from ope_jax.evaluation.scoring import score_batches
from ope_jax.inference.bounds import check_bounds
from ope_jax.models.automatic import ModelOption, choose_learners, fit_models
from ope_jax.models.interface import Task
from ope_jax.report.report import Report


def evaluate(
    log: LogLike,
    candidates: CandidatesLike | None = None,
    *,
    gamma: float,
    names: Sequence[str] | None = None,
    estimators: Iterable[str | Estimator] | None = None,
    q: ModelOption = "auto",
    behavior: ModelOption = "auto",
    assume: Iterable[str] = (),
    continuing: bool = False,
    confidence: float = 0.95,
    reward_bounds: tuple[float, float] | None = None,
    return_bounds: tuple[float, float] | None = None,
    bootstrap: int = 0,
    seed: int = 0,
    progress: bool | None = None,
    compile: bool | None = None,
    all_hosts: bool = False,
) -> Report:
    """Each candidate's value, how sure that is, and which candidates the log supports.

    Args:
        log: `Episodes`, a `Log` from `read`, a `stream`, or any re-iterable of `Episodes`, `Log`s or
            (episodes, candidates) pairs.
        candidates: `Scores`, `ActionProbs`, `Tabular`, `Policies`, or a distribution whose arrays lead with
            [K, N, H]; by default those in the log.
        gamma: the discount, in [0, 1].
        names: one for each candidate.
        estimators: names, or your own `Estimator`s; by default every standard one that the inputs allow.
        q: "auto" fits a Q-model when the inputs allow, None never does; or a `Training`, a model from
            `fit_q`, or your own `Learner`.
        behavior: the same for the logging policy, when its propensities were not logged.
        assume: what no log can check but you know: "complete_state", "no_confounding". An estimate that
            rests on one recommends a candidate only if it is named here.
        continuing: value the task as if it had no time limit, by bootstrapping from the Q-model.
        confidence: of every interval and bound.
        reward_bounds: (low, high) of any one reward; asks for guaranteed bounds.
        return_bounds: (low, high) of any discounted return; the same, and usually tighter.
        bootstrap: the number of resamples, for percentile and BCa intervals beside the default ones.
        seed: for folds, models and resamples.
        progress: show progress bars; by default, on a terminal or in a notebook.
        compile: whether the kernel is compiled or run on NumPy; by default small jobs use NumPy.
        all_hosts: under `jax.distributed`, each process passes its own episodes and gets the joint report.

    Raises:
        InputError: naming the cause and the place.

    >>> actions = np.arange(1000) % 2
    >>> table = {"reward": actions, "behavior_prob": np.full(1000, 0.5), "prob_new": 0.1 + 0.8 * actions}
    >>> ope.evaluate(ope.read(table), gamma=1).to_dict()["selection"]["recommended"]
    'new'
    """
    check_gamma(gamma)
    wanted, named = wanted_estimators(estimators)
    task = Task(float(gamma), continuing, seed, wants_progress(progress), wants_marginal(wanted))
    bounds = Bounds(
        check_bounds("reward_bounds", reward_bounds), check_bounds("return_bounds", return_bounds)
    )
    request = Request(
        task, wanted, check_assumptions(assume), confidence, bounds, bootstrap, compile, all_hosts
    )

    batches = as_batches(log, candidates, all_hosts)
    names, learners = (
        candidate_names(names, batches.first),
        choose_learners(batches.first, task, q, behavior, named),
    )
    checked = check_and_count(batches, request, fitting=any(learners))
    models = fit_models(checked.sample, learners, task)
    scored = score_batches(checked, models)
    agenda = plan_estimates(scored)
    with np.errstate(all="ignore"):  # what overflows or is undefined is caught by its verdict
        return Report(explain(reduce_log(scored, agenda), agenda, names))
