"""The rules that turn numbers into a verdict, each with its reason. docs/verdicts.md gives the evidence."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ope_jax.core.arrays import Array, namespace
from ope_jax.core.findings import Verdict

RELIABLE_DF = 10.0
CAUTION_DF = 4.0
WEIGHT_SIGMAS = 3.0
WEIGHT_SLACK = 1e-4
COLLAPSED = 3**-0.5  # the mean weight's standard error, relative to it, at an effective size of about 3
UNCOVERED_CAUTION = 1e-4
UNCOVERED_UNSUPPORTED = 0.01
FLAT = 1e-6  # spread between episodes, relative to the value, that is only float32 rounding

NEARER = "Log more episodes, or log with a policy nearer to it."
RESTRICT = "Restrict it to logged actions, or log with a policy that tries them."


class Facts(NamedTuple):
    """What the rules know of an estimate. Arrays broadcast together; the defaults break no rule."""

    df: Array
    units: Array  # independent episodes or clusters
    flat: Array = np.array(False)  # every episode gives the same estimate
    finite: Array = np.array(True)
    mean_weight: Array = np.array(1, np.float32)  # of the weights that it rests on
    weight_error: Array = np.array(0, np.float32)  # that mean's standard error
    weight_slack: Array = np.array(0, np.float32)  # how far rounded probabilities could move it
    weightless: Array = np.array(False)
    infinite: Array = np.array(False)
    uncovered: Array = np.array(0, np.float32)  # the chance, in an episode, of an action that is never logged
    cut_short: Array = np.array(0, np.float32)  # the share of episodes that outrun the log, if large
    longest: Array = np.array(0, np.int32)  # the length at which they do
    stranded: Array = np.array(False)  # some batches were too short for episodes that others show
    biased: Array = np.array(False)  # its standard error leaves out a bias
    vouched: Array = np.array(False)  # its interval takes in that of a usable unbiased estimate


class Rule(NamedTuple):
    verdict: Verdict  # the best that is still possible where it holds
    holds: Callable[[Facts], Array]
    reason: Callable[[Facts], str]  # from the facts of one estimate
    advice: str = ""


def is_flat(value: Array, stderr: Array, units: Array) -> Array:
    return stderr * units**0.5 <= FLAT * namespace(value).abs(value)


def _imbalance(f: Facts) -> Array:
    """Weights have mean 1. This is by how much the log's are clearly off."""
    allowed = WEIGHT_SIGMAS * f.weight_error + WEIGHT_SLACK + f.weight_slack
    return f.mean_weight - 1 - namespace(f).clip(f.mean_weight - 1, -allowed, allowed)


def _thin(f: Facts, least: float) -> Array:
    return f.finite & (f.units > 1) & ~f.flat & ~(f.df >= least)


def _thin_reason(f: Facts) -> str:
    return (
        f"Its interval rests on only about {max(float(f.df) // 1, 1):.0f} of the episodes or clusters "
        f"({RELIABLE_DF:.0f} are needed): a few large weights or rewards dominate."
    )


def _uncovered_reason(f: Facts) -> str:
    return (
        f"In about {100 * f.uncovered:.3g}% of episodes it would take an action that the logging policy never "
        "takes there, so the log cannot show what follows."
    )


FEW_EPISODES = Rule(
    Verdict.CAUTION, lambda f: _thin(f, RELIABLE_DF) & (f.df >= CAUTION_DF), _thin_reason, NEARER
)

RULES = (
    Rule(Verdict.UNSUPPORTED, lambda f: f.uncovered > UNCOVERED_UNSUPPORTED, _uncovered_reason, RESTRICT),
    Rule(
        Verdict.UNSUPPORTED,
        lambda f: f.infinite,
        lambda f: "It takes a logged action of behaviour probability 0 (the notes say where).",
        "Check the propensities.",
    ),
    Rule(
        Verdict.NO_OVERLAP,
        lambda f: f.weightless,
        lambda f: "No logged episode follows it to the end, so there is nothing to weight.",
        "Log with a policy nearer to it.",
    ),
    Rule(
        Verdict.UNRELIABLE,
        lambda f: ~(f.finite & namespace(f).isfinite(f.mean_weight)),
        lambda f: "Its scores are not finite, or its weights overflow.",
    ),
    Rule(
        Verdict.UNRELIABLE,
        lambda f: _imbalance(f) < 0,
        lambda f: (
            f"Its weights average {f.mean_weight:.3g}, not 1: the log lacks the episodes typical of it."
        ),
        "Log with a policy nearer to it.",
    ),
    Rule(
        Verdict.UNRELIABLE,
        lambda f: _imbalance(f) > 0,
        lambda f: f"Its weights average {f.mean_weight:.3g}, not 1.",
        "Check its probabilities and the logger's, or the model that estimates those.",
    ),
    # A lone weight passes the test of the mean, since it inflates the standard error as much.
    Rule(
        Verdict.UNRELIABLE,
        lambda f: f.weight_error > COLLAPSED * f.mean_weight,
        lambda f: "Two or three episodes hold nearly all of its weight.",
        NEARER,
    ),
    Rule(
        Verdict.UNRELIABLE,
        lambda f: f.units < CAUTION_DF,
        lambda f: f"There are too few independent episodes ({f.units:.0f}) to measure their spread.",
        "Log more.",
    ),
    Rule(Verdict.UNRELIABLE, lambda f: _thin(f, CAUTION_DF), _thin_reason, NEARER),
    Rule(
        Verdict.UNRELIABLE,
        lambda f: f.biased & ~f.vouched,
        lambda f: "It may be biased, and the log gives no usable unbiased estimate to say by how much.",
    ),
    Rule(
        Verdict.UNRELIABLE,
        lambda f: f.stranded,
        lambda f: "Some batches were too short to show lengths that others reached.",
        "Use longer windows.",
    ),
    Rule(
        Verdict.CAUTION,
        lambda f: (f.uncovered > UNCOVERED_CAUTION) & (f.uncovered <= UNCOVERED_UNSUPPORTED),
        _uncovered_reason,
        RESTRICT,
    ),
    Rule(
        Verdict.CAUTION,
        lambda f: f.biased & f.vouched,
        lambda f: "It may be biased, so its interval is widened to take in that of an unbiased estimate.",
    ),
    Rule(
        Verdict.CAUTION,
        lambda f: f.cut_short > 0,
        lambda f: (
            f"About {min(float(f.cut_short), 1):.0%} of episodes run past step {f.longest}, where the log stops, so "
            "this is the value up to that step only."
        ),
        "If that is the task's time limit, mark those episodes as truncated; for the value beyond it, ask for the "
        "continuing value.",
    ),
    Rule(
        Verdict.CAUTION,
        lambda f: f.flat,
        lambda f: (
            "Every episode gives the same estimate, so its interval rests on the range of returns alone."
        ),
    ),
    FEW_EPISODES,
)


def grade(facts: Facts) -> Array:
    """The worst verdict among the rules that hold."""
    xp = namespace(facts)
    verdict = xp.zeros((), "int32")
    for rule in RULES:
        verdict = xp.maximum(verdict, xp.where(rule.holds(facts), np.int32(rule.verdict), 0))
    return verdict
