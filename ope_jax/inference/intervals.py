"""The default interval: Student's t on the influence terms, with room for outcomes not yet seen."""

import math
from statistics import NormalDist
from typing import NamedTuple

import chex

from ope_jax.core.arrays import Array, constant, divide, namespace, sqrt
from ope_jax.estimators.moments import Moments


class Measured(NamedTuple):
    """An estimate, with all that its interval needs."""

    value: Array
    stderr: Array
    df: Array  # about how many episodes the standard error itself rests on
    skew: Array  # of the estimate, not of one episode: in [-1, 1], and shrinking as 1 / sqrt(episodes)
    below: Array  # how far one unseen episode could lower the value; see `unseen`
    above: Array

    def take(self, index: Array | int) -> "Measured":
        return Measured(*(x[index] for x in self))


def measure(value: Array, moments: Moments, units: chex.Numeric) -> Measured:
    """From the influence terms of `units` independent episodes or clusters; at least 2 for it to hold."""
    stderr = moments.unit * sqrt(moments.second * divide(units, units - 1))
    skew, none = constant(divide(moments.third, moments.second**1.5)), namespace(stderr).zeros_like(stderr)
    return Measured(value, stderr, degrees_of_freedom(moments), skew, none, none)


def degrees_of_freedom(moments: Moments) -> Array:
    """(sum phi^2)^2 / sum phi^4."""
    return constant(divide(moments.second**2, moments.fourth))


def t_quantile(z: float, df: Array) -> Array:
    """Student's t at the level of the normal quantile `z` (Abramowitz & Stegun 26.7.5).

    At 95% it is within 0.1% from df = 3, and 11% low at df = 1, where nothing is called usable.
    """
    s = z * z
    terms = (
        (s + 1) / 4,
        ((5 * s + 16) * s + 3) / 96,
        (((3 * s + 19) * s + 17) * s - 15) / 384,
        ((((79 * s + 776) * s + 1482) * s - 1920) * s - 945) / 92160,
    )
    df = namespace(df).maximum(df, 1)
    return z * (1 + (terms[0] + (terms[1] + (terms[2] + terms[3] / df) / df) / df) / df)


def normal_quantile(confidence: float) -> float:
    """The two-sided one."""
    return NormalDist().inv_cdf(0.5 + confidence / 2)


def interval(measured: Measured, z: float) -> tuple[Array, Array]:
    """Lower and upper ends at the level of the normal quantile `z`, for finite standard errors.

    Where influence is skewed, a log that lacks the rare large terms has both a low estimate and a low
    standard error. The side of the long tail is lengthened by the Cornish-Fisher term for that, doubled
    because such a log understates its skew too.
    """
    xp, (value, stderr, df, skew, below, above) = namespace(measured), measured
    t, lean = t_quantile(z, df), 2 * skew * (2 * z * z + 1) / 6
    # A kind of episode can be absent by chance though this many were to be expected: 3.7 at 95%.
    missable = -math.log(math.erfc(z / math.sqrt(2)) / 2)
    return (
        value - _hypot((t + xp.maximum(-lean, 0)) * stderr, missable * below),
        value + _hypot((t + xp.maximum(lean, 0)) * stderr, missable * above),
    )


def _hypot(a: Array, b: Array) -> Array:
    """With no overflow, and a finite gradient at 0."""
    unit = constant(a + b)
    return unit * sqrt(divide(a, unit) ** 2 + divide(b, unit) ** 2)
