"""The estimators by name, and which of them the inputs allow."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from ope_jax.core.arrays import Array
from ope_jax.core.episodes import require_shape
from ope_jax.core.errors import InputError, suggest
from ope_jax.core.findings import MODEL
from ope_jax.estimators.auto import AUTO
from ope_jax.estimators.auxiliary import AUXILIARY
from ope_jax.estimators.block import View
from ope_jax.estimators.doubly_robust import DM, DR, WDR
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import IS, PDIS, WIS, WPDIS
from ope_jax.estimators.magic import MAGIC
from ope_jax.estimators.marginal import MDR, MIS
from ope_jax.estimators.pareto import PSIS
from ope_jax.estimators.reduction import Term, WeightedMean, Weights
from ope_jax.estimators.weight_control import CLIP, SHRINK, SWITCH

STANDARD = (IS, WIS, PDIS, WPDIS, DM, DR, WDR)
ESTIMATORS = {
    estimator.name: estimator for estimator in (*STANDARD, CLIP, SWITCH, SHRINK, PSIS, MAGIC, MIS, MDR, AUTO)
}

# A report leads with the first of these that it has.
HEADLINES = ("auto", "wdr", "wpdis", "dm")

NEEDS = {
    "behavior_logp": "the logged propensities (Episodes.behavior_logp)",
    "q": "a Q-model (Scores.q and Scores.v, or candidates and observations for evaluate to fit one on)",
    "log_marginal": "marginal ratios (Scores.log_marginal, or inputs for evaluate to fit them on)",
}


def choose_estimators(
    wanted: Iterable[str | Estimator] | None, inputs: Collection[str]
) -> tuple[Estimator, ...]:
    """Those that are `wanted`, or else every standard one whose needs are among the `inputs`."""
    if wanted is None:
        allowed = tuple(estimator for estimator in STANDARD if set(estimator.needs) <= set(inputs))
        if not allowed:
            raise InputError(f"Nothing can be estimated without {NEEDS['behavior_logp']} or {NEEDS['q']}.")
        return allowed
    chosen = tuple(dict.fromkeys(map(_resolve, [wanted] if isinstance(wanted, str | Estimator) else wanted)))
    if not chosen:
        raise InputError("estimators is empty: name at least one, or leave it out.")
    if len({each.name for each in chosen}) < len(chosen):
        raise InputError("Two different estimators have the same name.")
    require_inputs(chosen, inputs)
    return chosen


def require_inputs(estimators: Iterable[Estimator], inputs: Collection[str]) -> None:
    for estimator in estimators:
        if missing := [NEEDS[need] for need in estimator.needs if need not in inputs]:
            raise InputError(f"The estimator {estimator.name!r} needs {' and '.join(missing)}.")


def _resolve(wanted: str | Estimator) -> Estimator:
    if isinstance(wanted, Estimator):
        return wanted if wanted in ESTIMATORS.values() else _adopt(wanted)
    if not isinstance(wanted, str) or wanted not in ESTIMATORS:
        raise InputError(f"Unknown estimator {wanted!r}: {suggest(str(wanted), ESTIMATORS)}")
    return ESTIMATORS[wanted]


@lru_cache(256)  # the same object each time, so that it is compiled once
def _adopt(own: Estimator) -> Estimator:
    """The user's, with names for its weights and terms that nothing else has: sums are kept by name."""
    if own.name in (*ESTIMATORS, MODEL, *(each.name for each in AUXILIARY)):
        raise InputError(f"The name {own.name!r} is taken: give your estimator another.")
    parts = own.parts if isinstance(own.parts, Sequence) else ()
    if not parts or not all(isinstance(part, WeightedMean) for part in parts):
        raise InputError(f"The parts of {own.name!r} must be a tuple of ope.WeightedMean.")
    if isinstance(own.needs, str) or not own.needs or not set(own.needs) <= NEEDS.keys():
        raise InputError(
            f"The needs of {own.name!r} must be a tuple of some of {', '.join(map(repr, NEEDS))}."
        )

    adopted = (_adopted_part(part, f" of {own.name}[{i}]") for i, part in enumerate(parts))
    return replace(own, parts=tuple(adopted))


def _adopted_part(part: WeightedMean, suffix: str) -> WeightedMean:
    (name, log, per_step), term = part.weights, part.term

    def checked(function: Callable[[View], Array], what: str, wider: bool, view: View) -> Array:
        found, (count, width) = function(view), view.block.rewards.shape
        shape = (count, None if wider else width) if per_step else (count,)
        require_shape(
            what,
            found,
            shape,
            f"{'[episodes, steps]' if per_step else '[episodes]'} as per_step is {per_step}",
        )
        return found

    weights = Weights(name + suffix, partial(checked, log, f"The weights {name!r}", True), per_step)
    return part._replace(
        weights=weights,
        term=Term(term.name + suffix, partial(checked, term.values, f"The term {term.name!r}", False)),
    )
