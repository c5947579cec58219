"""The one weighted reduction behind every estimator.

An estimator is a sum of `WeightedMean`s, each a discounted sum over columns of a weighted mean of terms. The first
pass takes `Sums` down each column; they merge across blocks, devices and hosts, and give the value. The
second pass, given the merged sums, takes each episode's influence on that value (the delta method).
"""

from collections.abc import Callable, Collection, Iterable
from functools import reduce
from operator import add, mul
from typing import NamedTuple, TypeAlias

import chex
import jax
import numpy as np

from ope_jax.core.arrays import Array, constant, divide, namespace
from ope_jax.estimators.block import View
from ope_jax.estimators.log_weights import ZERO, log_discounts
from ope_jax.estimators.memory_layout import along, as_held, down


class Weights(NamedTuple):
    """How a `WeightedMean` weights the episodes.

    Args:
        name: for messages.
        log: from one candidate's `View` to the log weights, row weights included.
        per_step: they are [N, at least H], and an ended episode keeps its last weight; otherwise [N].

    >>> last = ope.Weights("last", lambda view: view.log_weight[:, -1])
    """

    name: str
    log: Callable[[View], Array]
    per_step: bool = False


class Term(NamedTuple):
    """What a `WeightedMean` averages.

    Args:
        name: for messages.
        values: from one candidate's `View` to [N, H] or [N], as its weights; finite, and 0 after an episode's end.

    >>> gains = ope.Term("gains", lambda view: view.xp.maximum(view.rewards, 0))
    """

    name: str
    values: Callable[[View], Array]


class WeightedMean(NamedTuple):
    """sum_t gamma^t sum_i w_it x_it / z_t: a part of an `Estimator`.

    Args:
        weights: w.
        term: x.
        normalised: z_t is the sum of the weights; otherwise it is the number of episodes.
        steps: only the first so many count.

    >>> last = ope.Weights("last", lambda view: view.log_weight[:, -1])
    >>> wis = ope.WeightedMean(last, ope.Term("return", lambda view: view.returns), normalised=True)
    """

    weights: Weights
    term: Term
    normalised: bool
    steps: int | None = None


class Sums(NamedTuple):
    """Sums down each column [..., C], of weights divided by exp(shift)."""

    shift: Array
    weight: Array
    terms: dict[str, Array]  # of weight * term
    square: Array | None = None  # of weight^2


Totals: TypeAlias = dict[str, Sums]  # by the name of the weights

ROWS = Weights("rows", lambda view: view.block.log_row_weights)


class Reducer:
    """One candidate's shifted weights and weighted terms on one block, each computed once."""

    def __init__(self, view: View, shifts: dict[str, Array] | None = None) -> None:
        self.view, self.xp = view, view.xp
        self._shifts = shifts or {}
        self._weights: dict[str, tuple[Array, Array]] = {}
        self._products: dict[tuple[str, str], Array] = {}
        self._influences: dict[tuple, tuple[Totals, Array]] = {}

    def weights(self, weights: Weights) -> tuple[Array, Array]:
        """The shift [C], and the weights [N, >= C] with each column's largest at 1."""
        if weights.name not in self._weights:
            log = weights.log(self.view)
            log = log if weights.per_step else log[:, None]
            # The floor keeps a column of zero weights at zero.
            shift = self._shifts.setdefault(
                weights.name, constant(self.xp.maximum(down(log, "max"), ZERO / 10))
            )
            self._weights[weights.name] = (
                shift[: self.view.block.width],
                as_held(lambda x, top: self.xp.exp(x - top), log, shift[None]),
            )
        return self._weights[weights.name]

    def for_next_pass(self) -> "Reducer":
        """A GPU works the weights out again sooner than it could store and load them. The barrier makes it do so."""
        if self.xp is np or jax.default_backend() == "cpu":
            return self
        return Reducer(self.view, jax.lax.optimization_barrier(self._shifts))

    def product(self, part: WeightedMean) -> Array:
        """[N, C] weight * term."""
        key = part.weights.name, part.term.name
        if key not in self._products:
            shift, weight = self.weights(part.weights)
            term = part.term.values(self.view)
            term = term if part.weights.per_step else term[:, None]
            self._products[key] = as_held(mul, weight[:, : len(shift)], term)
        return self._products[key]

    def totals(
        self, parts: Iterable[WeightedMean], squared: Iterable[str] = (), counts: Array | None = None
    ) -> Totals:
        """The first pass. With `counts` [B, N], of B resamples at once."""

        def summed(x: Array) -> Array:
            return down(x) if counts is None else counts @ x

        totals: Totals = {}

        def sums_of(weights: Weights) -> Sums:
            if weights.name not in totals:
                shift, weight = self.weights(weights)
                square = summed(self._squared(weight))[..., : len(shift)] if weights.name in squared else None
                totals[weights.name] = Sums(shift, summed(weight)[..., : len(shift)], {}, square)
            return totals[weights.name]

        sums_of(ROWS)
        for part in parts:
            terms = sums_of(part.weights).terms
            if part.term.name not in terms:
                terms[part.term.name] = summed(self.product(part))
        return totals

    def _squared(self, weight: Array) -> Array:
        xp = self.xp
        if xp is np:
            return weight * weight
        # Neither step changes a value. The minimum stops XLA from turning exp(x) * exp(x) into a second exp, and
        # the choice from fusing the product into a slow kind of sum.
        return as_held(lambda w: xp.where(w == 0, 0, w * xp.minimum(w, 2)), weight)

    def influence(self, parts: Iterable[WeightedMean], totals: Totals) -> Array:
        """The second pass: [N] each episode's influence on the value, in units of exp(`log_scale`)."""
        parts = tuple(parts)
        if parts not in self._influences or self._influences[parts][0] is not totals:
            scale = log_scale(parts, totals, self.view.block.rows.gamma)
            self._influences[parts] = (
                totals,
                reduce(add, (self._influence(part, totals, scale) for part in parts)),
            )
        return self._influences[parts][1]

    def _influence(self, part: WeightedMean, totals: Totals, scale: Array) -> Array:
        xp, block, sums = self.xp, self.view.block, totals[part.weights.name]
        shift, weight = self.weights(part.weights)
        width, whole = len(shift), len(sums.shift)
        factor = _factor(part, totals, block.rows.gamma, scale)
        # The log may run on past this block's last column, where its episodes keep their last weight.
        # Nothing is concatenated here: XLA fails to compile that for a GPU.
        columns = np.arange(whole).clip(max=width - 1)
        local = factor * xp.exp((shift if whole == width else shift[columns]) - sums.shift)
        own = along(self.product(part), local[:width])
        if not part.normalised:
            value = (factor * sums.terms[part.term.name]).sum()
            return own - block.row_weights * divide(value, episode_count(totals))
        expected = local * divide(sums.terms[part.term.name], sums.weight)
        if whole > width:
            expected = expected[:width] + (np.arange(width) == width - 1) * expected[width:].sum()
        spare = weight.shape[1] - width
        return own - along(weight, xp.pad(expected, (0, spare)) if spare else expected)


def episode_count(totals: Totals) -> Array:
    """[...] the sum of the row weights."""
    rows = totals[ROWS.name]
    return (rows.weight * namespace(rows).exp(rows.shift))[..., 0]


def log_scale(parts: Iterable[WeightedMean], totals: Totals, gamma: chex.Numeric) -> Array:
    """[...] the log of a unit in which unnormalised sums cannot overflow."""
    xp = namespace(totals)
    scale = xp.zeros_like(totals[ROWS.name].shift[..., 0])
    for part in parts:
        if not part.normalised:
            shift = totals[part.weights.name].shift
            scale = xp.maximum(scale, (shift + _log_discounts(part, gamma, shift.shape[-1])).max(-1))
    return constant(scale)


def scaled_value(parts: Iterable[WeightedMean], totals: Totals, gamma: chex.Numeric) -> tuple[Array, Array]:
    """[...] the estimate in units of exp(`log_scale`), and that log."""
    parts = tuple(parts)
    scale = log_scale(parts, totals, gamma)
    each = (
        _factor(part, totals, gamma, scale) * totals[part.weights.name].terms[part.term.name]
        for part in parts
    )
    return reduce(add, (columns.sum(-1) for columns in each)), scale


def _log_discounts(part: WeightedMean, gamma: chex.Numeric, width: int) -> Array:
    logs = log_discounts(gamma, width)
    return logs if part.steps is None else namespace(logs).where(np.arange(width) < part.steps, logs, ZERO)


def _factor(part: WeightedMean, totals: Totals, gamma: chex.Numeric, scale: Array) -> Array:
    """[..., C] what each column's sum is multiplied by; 0 under a zero denominator."""
    xp, sums = namespace(totals), totals[part.weights.name]
    discounts = _log_discounts(part, gamma, sums.shift.shape[-1])
    if part.normalised:
        return divide(xp.exp(discounts - scale[..., None]), sums.weight)
    return divide(xp.exp(sums.shift + discounts - scale[..., None]), episode_count(totals)[..., None])


def merge_totals(left: Totals, right: Totals) -> Totals:
    """The sums of two sets of episodes together, whatever their horizons."""
    return {name: _merge(left[name], right[name]) for name in left}


def widen_totals(totals: Totals, width: int, per_step: Collection[str]) -> Totals:
    """With at least `width` columns under the weights named in `per_step`. No value changes."""
    return {name: _widen(sums, width) if name in per_step else sums for name, sums in totals.items()}


def _merge(left: Sums, right: Sums) -> Sums:
    xp = namespace(left, right)
    width = max(left.shift.shape[-1], right.shift.shape[-1])
    left, right = _widen(left, width), _widen(right, width)
    shift = xp.maximum(left.shift, right.shift)
    a, b = xp.exp(left.shift - shift), xp.exp(right.shift - shift)
    return Sums(
        shift,
        a * left.weight + b * right.weight,
        {name: a * left.terms[name] + b * right.terms[name] for name in left.terms},
        None if left.square is None else a * a * left.square + b * b * right.square,
    )


def _widen(sums: Sums, width: int) -> Sums:
    """Later columns, in which these episodes have ended: weights stay, terms are 0."""
    extra = width - sums.shift.shape[-1]
    if extra <= 0:
        return sums

    def pad(x: Array, mode: str) -> Array:
        return namespace(x).pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)], mode=mode)

    return Sums(
        pad(sums.shift, "edge"),
        pad(sums.weight, "edge"),
        {name: pad(x, "constant") for name, x in sums.terms.items()},
        None if sums.square is None else pad(sums.square, "edge"),
    )
