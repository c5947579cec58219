"""Power sums of influence terms: all that intervals and verdicts need, and they merge."""

from typing import NamedTuple

from ope_jax.core.arrays import Array, constant, namespace


class Moments(NamedTuple):
    """Sums of powers of influence / `unit`. The unit is the largest size, so no power overflows."""

    unit: Array
    second: Array
    third: Array
    fourth: Array


def moments(influence: Array) -> Moments:
    """Along the last axis."""
    xp = namespace(influence)
    unit = constant(xp.maximum(xp.abs(influence).max(-1), 1e-30))
    scaled = influence * (1 / unit)[..., None]
    square = scaled * scaled
    return Moments(unit, square.sum(-1), (square * scaled).sum(-1), (square * square).sum(-1))


def merge_moments(left: Moments, right: Moments) -> Moments:
    unit = namespace(left, right).maximum(left.unit, right.unit)
    a, b = left.unit / unit, right.unit / unit
    return Moments(
        unit,
        *(a**power * x + b**power * y for power, x, y in zip((2, 3, 4), left[1:], right[1:], strict=True)),
    )
