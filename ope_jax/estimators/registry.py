"""The estimators by name, and which of them the inputs allow."""

from collections.abc import Collection, Iterable

from ope_jax.core.errors import InputError, suggest
from ope_jax.estimators.auto import AUTO
from ope_jax.estimators.doubly_robust import DM, DR, WDR
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import IS, PDIS, WIS, WPDIS
from ope_jax.estimators.magic import MAGIC
from ope_jax.estimators.marginal import MDR, MIS
from ope_jax.estimators.pareto import PSIS
from ope_jax.estimators.weight_control import CLIP, SHRINK, SWITCH

STANDARD = (IS, WIS, PDIS, WPDIS, DM, DR, WDR)
ESTIMATORS = {
    estimator.name: estimator for estimator in (*STANDARD, CLIP, SWITCH, SHRINK, PSIS, MAGIC, MIS, MDR, AUTO)
}

# A report leads with the first of these that it has.
HEADLINES = ("auto", "wdr", "wpdis", "dm")

_SOURCES = {
    "behavior_logp": "the logged propensities (Episodes.behavior_logp)",
    "q": "a Q-model (Scores.q and Scores.v, or candidates and observations for evaluate to fit one on)",
    "log_marginal": "marginal ratios (Scores.log_marginal, or inputs for evaluate to fit them on)",
}


def choose_estimators(names: Iterable[str] | None, given: Collection[str]) -> tuple[Estimator, ...]:
    """The named estimators, or else every standard one whose needs are among `given`."""
    if names is None:
        allowed = tuple(estimator for estimator in STANDARD if set(estimator.needs) <= set(given))
        if not allowed:
            raise InputError(
                f"Nothing can be estimated without {_SOURCES['behavior_logp']} or {_SOURCES['q']}."
            )
        return allowed
    names = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
    if not names:
        raise InputError("estimators is empty: name at least one, or leave it out.")
    for name in names:
        if name not in ESTIMATORS:
            raise InputError(f"Unknown estimator {name!r}: {suggest(name, ESTIMATORS)}")
        missing = [_SOURCES[need] for need in ESTIMATORS[name].needs if need not in given]
        if missing:
            raise InputError(f"The estimator {name!r} needs {' and '.join(missing)}.")
    return tuple(ESTIMATORS[name] for name in names)
