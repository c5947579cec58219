"""The checked layer: validate, fit, score, reduce in blocks, explain."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from ope_jax.core.checks import check_confidence, check_gamma
from ope_jax.core.errors import InputError
from ope_jax.core.findings import check_assumptions
from ope_jax.estimators import auxiliary
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import WPDIS
from ope_jax.estimators.plan import Plan, given_inputs
from ope_jax.estimators.registry import ESTIMATORS, HEADLINES, choose_estimators
from ope_jax.evaluation import return_range as assumptions
from ope_jax.evaluation.batches import Source
from ope_jax.evaluation.bootstrap import bootstrap_all
from ope_jax.evaluation.explain import gather_evidence
from ope_jax.evaluation.reduction import reduce_log
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.inference import bounds
from ope_jax.inference.headlines import settle_headlines
from ope_jax.models.training import ModelOptions
from ope_jax.report.report import Report

MAX_CANDIDATES = 10_000  # selection holds a candidates x candidates matrix
MAX_DRAWS = 100_000


def evaluate(
    log: Any,
    candidates: Any = None,
    *,
    gamma: float,
    names: Sequence[str] | None = None,
    estimators: Iterable[str] | None = None,
    q: Any = "auto",
    behavior: Any = "auto",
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
        candidates: `Scores`, `ActionProbs`, `Tabular` or `Policies`; by default those in the log.
        gamma: the discount, in [0, 1].
        names: one for each candidate.
        estimators: by default every standard one that the inputs allow.
        q: "auto" fits a Q-model when the inputs allow, None never does; or the model's settings.
        behavior: how to model the logging policy when its propensities were not logged.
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
    """
    check_gamma(gamma)
    check_confidence(confidence)
    assumed = check_assumptions(assume)
    if not isinstance(bootstrap, (int, np.integer)) or not (bootstrap == 0 or 20 <= bootstrap <= MAX_DRAWS):
        raise InputError(
            f"bootstrap is {bootstrap!r}: it is 0, or a number of resamples from 20 to {MAX_DRAWS:,}."
        )
    rewards = None if reward_bounds is None else bounds.check_bounds("reward_bounds", reward_bounds)
    returns = None if return_bounds is None else bounds.check_bounds("return_bounds", return_bounds)
    declared = assumptions.Declared(rewards, returns)
    wanted = (
        None if estimators is None else choose_estimators(estimators, ("behavior_logp", "q", "log_marginal"))
    )
    shown = sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else progress
    marginal = any("log_marginal" in each.needs for each in wanted or map(ESTIMATORS.__getitem__, HEADLINES))
    options = ModelOptions(float(gamma), q, behavior, continuing, seed, shown, marginal)

    scored = ScoredLog(Source(log, candidates, all_hosts), options, compile, reward_bounds=rewards)
    names = _names(names, scored)
    scored.prepare(survey_first=bool(rewards or returns))
    jobs = scored.jobs("estimating")
    first = next(jobs)
    if continuing and first.scores.v_end is None:
        raise InputError("The continuing value needs a Q-model: let evaluate fit one, or give Scores.v_end.")
    continuing = first.scores.v_end is not None
    inputs = given_inputs(first.rows.behavior_logp, first.scores, scored.clustered)
    chosen = _estimators(wanted, inputs)
    preferred, weights_only = _headlines(chosen, scored)
    headlines = [weights_only] * scored.count if weights_only else preferred
    possible = {*preferred, *headlines} | (
        {"wdr"} & {each.name for each in chosen} if weights_only else set()
    )
    plan = _plan(chosen, possible, inputs)
    limits, notes = assumptions.return_limits(scored, float(gamma), continuing, declared)
    with np.errstate(all="ignore"):  # what overflows or is undefined is caught by its verdict
        passes = reduce_log(scored, plan, chain([first], jobs), headlines, possible, limits)
        reduced, tally = passes.reduced, passes.tally
        evidence = gather_evidence(
            scored,
            plan,
            chosen,
            passes,
            declared,
            names=names,
            headlines=headlines,
            confidence=confidence,
            assumed=assumed,
        )
        if len(possible) > 1 and weights_only:
            settled = settle_headlines(evidence, preferred, weights_only)
            # Each host's own models may tip the choice, and the pass that follows needs them all to agree.
            headlines = scored.merge_hosts(np.array(settled.headlines), lambda first, _: first).tolist()
            if headlines != evidence.headlines:
                covariance = passes.pair_again(headlines).covariance(evidence.units)
                evidence = replace(settled, headlines=headlines, covariance=covariance)
        evidence = replace(evidence, notes=[*evidence.notes, *notes])
        if limits and tally.margins is not None:
            evidence = replace(
                evidence, guaranteed=bounds.guaranteed(tally.margins, evidence.episodes, limits, confidence)
            )
        if bootstrap:
            evidence = replace(
                evidence, bootstrap=bootstrap_all(scored, plan, reduced.shares, evidence, bootstrap)
            )
    return Report(evidence)


def _names(names: Sequence[str] | None, log: ScoredLog) -> list[str]:
    if log.count > MAX_CANDIDATES:
        raise InputError(
            f"There are {log.count:,} candidates; a report holds {MAX_CANDIDATES:,}. "
            "Shortlist with ope.estimate, which has no limit, or evaluate them in parts."
        )
    if names is None:
        return list(log.names) or [f"candidate {k}" for k in range(log.count)]
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(names) != log.count:
        raise InputError(f"names has {len(names)} entries, but the number of candidates is {log.count}.")
    if not all(name.strip() for name in names):
        raise InputError("A candidate's name is empty.")
    if len(set(names)) < len(names):
        raise InputError(
            f"The name {next(n for n in names if names.count(n) > 1)!r} is given to two candidates."
        )
    return names


def _estimators(wanted: tuple[Estimator, ...] | None, given: frozenset[str]) -> tuple[Estimator, ...]:
    if wanted is None:
        leading = [ESTIMATORS[name] for name in HEADLINES if set(ESTIMATORS[name].needs) <= set(given)]
        return tuple(dict.fromkeys([*choose_estimators(None, given), *leading]))
    chosen = choose_estimators([each.name for each in wanted], given)
    # Selection needs influence terms from the main passes, in which `whole` estimators take no part.
    return (*chosen, WPDIS) if all(each.whole for each in chosen) else chosen


def _headlines(chosen: tuple[Estimator, ...], log: ScoredLog) -> tuple[list[str], str | None]:
    """The estimator preferred for each candidate, and the one that needs a model least."""
    names, census = [each.name for each in chosen if not each.whole], log.census
    # Where only the last step pays, normalising step by step loses the weight of episodes that drop out.
    final = "wis" in names and not census.early_rewards and census.shortest < census.longest
    by_weights = ("wis",) if final and "wpdis" in names else ("wpdis", "wis", "pdis", "is", "wdr", "dr")
    weights_only = next((name for name in by_weights if name in names), None)
    usual = next(name for name in (*HEADLINES, *names) if name in names)
    forced = {k: name for k, name in log.scorer.headline.items() if name in names}
    preferred = [forced.get(k, usual) for k in range(log.count)]
    return [weights_only or name if name == "wpdis" else name for name in preferred], weights_only


def _plan(chosen: tuple[Estimator, ...], headlines: set[str], inputs: frozenset[str]) -> Plan:
    extra = [auxiliary.LOGGED]
    if "behavior_logp" in inputs:
        extra += [auxiliary.EXCESS_RATIO, WPDIS]  # the latter brings the per-step weights, for their ESS
        extra += [auxiliary.MODEL_GAP] * any("q" in each.needs for each in chosen)
    plan = Plan(tuple(each for each in chosen if not each.whole), inputs, tuple(extra))
    kept = (
        [each.name for each in plan.quantities]
        if "clusters" in inputs
        else [*sorted(headlines), auxiliary.LOGGED.name]
    )
    return replace(plan, kept=tuple(kept))
