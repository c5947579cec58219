"""Which estimates to work out, and which of them each candidate may lead with."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ope_jax.core.errors import InputError
from ope_jax.core.findings import MODEL
from ope_jax.estimators.auxiliary import EXCESS_RATIO, LOGGED, MODEL_GAP
from ope_jax.estimators.doubly_robust import WDR
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import WPDIS
from ope_jax.estimators.plan import Plan
from ope_jax.estimators.registry import ESTIMATORS, HEADLINES, NEEDS, choose_estimators, require_inputs
from ope_jax.evaluation.scoring import ScoredLog


class Agenda(NamedTuple):
    estimators: tuple[Estimator, ...]  # all that the report gives
    plan: Plan  # for those that go through the main passes
    preferred: list[str]  # [K] each candidate's headline, if the log bears it out
    by_weights: str | None  # the estimator that needs a model least
    possible: set[str]  # all that could become a headline

    @property
    def first_headlines(self) -> list[str]:
        """As if there were no Q-model; `settle_headlines` goes on from there."""
        return [self.by_weights] * len(self.preferred) if self.by_weights else self.preferred


def wanted_estimators(
    given: Iterable[str | Estimator] | None,
) -> tuple[tuple[Estimator, ...] | None, list[str] | None]:
    """Those that go through the kernel, which `model` does not; and the names of all."""
    if given is None:
        return None, None
    listed = [given] if isinstance(given, str | Estimator) else list(given)
    wanted = choose_estimators(
        [WDR] if listed == [MODEL] else [each for each in listed if each != MODEL], NEEDS
    )
    return wanted, [each.name for each in wanted] + [MODEL] * (MODEL in listed)


def wants_marginal(wanted: tuple[Estimator, ...] | None) -> bool:
    return any("log_marginal" in each.needs for each in wanted or map(ESTIMATORS.__getitem__, HEADLINES))


def plan_estimates(log: ScoredLog) -> Agenda:
    chosen = _estimators(log.request.estimators, log.inputs)
    _require_own_weights(chosen, log)
    names, census = [each.name for each in chosen if not each.whole], log.census
    # Where only the last step pays, normalising step by step loses the weight of episodes that drop out.
    final = "wis" in names and not census.early_rewards and census.endings.episodes[:-1].any()
    order = ("wis",) if final and "wpdis" in names else ("wpdis", "wis", "pdis", "is", "wdr", "dr")
    by_weights = next((name for name in order if name in names), None)
    usual = next(name for name in (*HEADLINES, *names) if name in names)
    asked = (log.models.remarks.headlines.get(k) for k in range(log.count))
    preferred = [name if name in names else usual for name in asked]
    preferred = [by_weights or name if name == "wpdis" else name for name in preferred]
    possible = {*preferred, *({by_weights, "wdr"}.intersection(names) if by_weights else ())}
    return Agenda(chosen, _plan(chosen, possible, log.inputs), preferred, by_weights, possible)


def _require_own_weights(chosen: tuple[Estimator, ...], log: ScoredLog) -> None:
    whole = next((each.name for each in chosen if each.whole), None)
    if whole and log.inputs & {"v_end", "clusters"}:
        raise InputError(
            f"{whole!r} needs every episode's own weight and return: no clusters, no continuing value."
        )


def _estimators(wanted: tuple[Estimator, ...] | None, inputs: frozenset[str]) -> tuple[Estimator, ...]:
    if wanted is None:
        leading = [ESTIMATORS[name] for name in HEADLINES if set(ESTIMATORS[name].needs) <= inputs]
        return tuple(dict.fromkeys([*choose_estimators(None, inputs), *leading]))
    require_inputs(wanted, inputs)
    # Selection needs influence terms from the main passes, in which `whole` estimators take no part.
    return (*wanted, WPDIS) if all(each.whole for each in wanted) else wanted


def _plan(chosen: tuple[Estimator, ...], headlines: set[str], inputs: frozenset[str]) -> Plan:
    extra = [LOGGED]
    if "behavior_logp" in inputs:
        extra += [EXCESS_RATIO, WPDIS]  # the latter brings the per-step weights, for their ESS
        extra += [MODEL_GAP] * any("q" in each.needs for each in chosen)
    plan = Plan(tuple(each for each in chosen if not each.whole), inputs, tuple(extra))
    kept = (
        [each.name for each in plan.quantities] if "clusters" in inputs else [*sorted(headlines), LOGGED.name]
    )
    return replace(plan, kept=tuple(kept))
