"""The rule that turns diagnostics into a verdict. docs/verdicts.md gives the evidence for it."""

from ope_jax.core.arrays import Array, namespace
from ope_jax.core.verdict import Verdict

RELIABLE_DF = 10.0
CAUTION_DF = 4.0
WEIGHT_SIGMAS = 3.0
WEIGHT_SLACK = 1e-4
COLLAPSED = 3**-0.5  # the mean weight's standard error, relative to it
UNCOVERED_CAUTION = 1e-4
UNCOVERED_UNSUPPORTED = 0.01
FLAT = 1e-6  # spread between episodes, relative to the value, that is only float32 rounding


def weights_balance(mean_weight: Array, stderr: Array) -> Array:
    """Weights have mean 1. If the log says otherwise, it lacks the episodes that matter most."""
    return abs(mean_weight - 1) <= WEIGHT_SIGMAS * stderr + WEIGHT_SLACK


def weights_collapse(mean_weight: Array, stderr: Array) -> Array:
    """Whether the effective sample size is under about 3.

    A lone weight passes the test of the mean, since it inflates the standard error as much, and an estimate
    normalised by it shows no spread.
    """
    return stderr > COLLAPSED * mean_weight


def is_flat(value: Array, stderr: Array, units: Array) -> Array:
    """Whether all episodes gave the same number, so that the standard error says nothing."""
    return stderr * units**0.5 <= FLAT * abs(value)


def spread_verdict(df: Array, flat: Array, units: Array) -> Array:
    """From how many episodes the standard error rests on."""
    xp = namespace(df)
    df = xp.where(flat, xp.minimum(units, CAUTION_DF), df)
    return grade(xp, (~(df >= CAUTION_DF), Verdict.UNRELIABLE), (df < RELIABLE_DF, Verdict.CAUTION))


def coverage_verdict(uncovered: Array) -> Array:
    """From the candidate's chance of taking, in an episode, an action that is never logged."""
    return grade(
        namespace(uncovered),
        (uncovered > UNCOVERED_UNSUPPORTED, Verdict.UNSUPPORTED),
        (uncovered > UNCOVERED_CAUTION, Verdict.CAUTION),
    )


def grade(xp: Array, *rules: tuple[Array, Array]) -> Array:
    """The worst verdict among the rules whose condition holds."""
    verdict = xp.zeros((), "int32")
    for condition, outcome in rules:
        verdict = xp.maximum(verdict, xp.where(condition, xp.asarray(outcome, "int32"), 0))
    return verdict
