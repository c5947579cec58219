"""Standard errors in one pass, for one candidate.

An episode's influence on an estimate is linear in its row of weights and weighted terms, with slopes that
depend on the final totals. So the Gram matrix of those rows gives the sum of squared influences, whatever the
totals turn out to be. Rows are centred on the totals so far, or float32 would lose the spread under the mean.
For weights w, an episode's own weight n and each term, a row holds

    w - n mean(w),    w (term - the weighted mean of term),    and lastly n.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.core.arrays import Array, constant, divide, sqrt
from ope_jax.estimators.moments import Moments, merge_moments, moments
from ope_jax.estimators.plan import Plan
from ope_jax.estimators.reduction import ROWS, Reducer, Sums, Totals, merge_totals, scaled_value

TINY = 1e-30
# Changing each influence by a share e moves the sum of fourth powers by about 4 e / sqrt(df), either way.
MARGIN = 4.0


class Summary(NamedTuple):
    """Some episodes, reduced for Q quantities with rows of D numbers."""

    totals: Totals
    gram: Array  # [D, D]
    slopes: Array  # [Q, D] from a row to its influence, in the unit of `moments`
    moments: Moments  # [Q]; the second is exact, the others approximate


def add_batch(plan: Plan, gamma: chex.Numeric, summary: Summary, reducer: Reducer) -> Summary:
    totals = merge_totals(summary.totals, reducer.totals(plan.parts, plan.squared))
    slopes, rows = _slopes(plan, gamma, totals), _rows(plan, reducer, totals)
    gram, earlier = _carry_over(summary, totals, slopes)
    return _summary(totals, gram + rows.T @ rows, slopes, merge_moments(earlier, moments(slopes @ rows.T)))


def merge_summaries(plan: Plan, gamma: chex.Numeric, left: Summary, right: Summary) -> Summary:
    totals = merge_totals(left.totals, right.totals)
    slopes = _slopes(plan, gamma, totals)
    grams, spreads = zip(*(_carry_over(side, totals, slopes) for side in (left, right)), strict=True)
    return _summary(totals, grams[0] + grams[1], slopes, merge_moments(*spreads))


def _summary(totals: Totals, gram: Array, slopes: Array, spread: Moments) -> Summary:
    return Summary(
        totals, gram, jnp.where(spread.second[:, None] > 0, slopes / spread.unit[:, None], 0), spread
    )


def _layout(totals: Totals) -> Iterator[tuple[str, Sums, list[str]]]:
    """The order of a row: each kind of weight, followed by its terms."""
    return ((name, totals[name], sorted(totals[name].terms)) for name in sorted(totals))


def _mean_weight(totals: Totals, name: str) -> Array:
    return divide(totals[name].weight, totals[ROWS.name].weight)


def _mean_term(sums: Sums, term: str) -> Array:
    return divide(sums.terms[term], sums.weight)


def _rows(plan: Plan, reducer: Reducer, totals: Totals) -> Array:
    """[N, D]."""
    kinds = {ROWS.name: ROWS} | {part.weights.name: part.weights for part in plan.parts}
    terms = {part.term.name: part.term for part in plan.parts}

    def weights(name: str) -> Array:
        shift, weight = reducer.weights(kinds[name])
        return weight[:, : len(shift)] * jnp.exp(shift - totals[name].shift)

    own, pieces = weights(ROWS.name), []
    for name, sums, names in _layout(totals):
        weight = weights(name)
        pieces.append(weight - own * _mean_weight(totals, name))
        for term in names:
            values = terms[term].values(reducer.view).reshape(weight.shape)
            pieces.append(weight * (values - _mean_term(sums, term)))
    return jnp.concatenate([*pieces, own], -1)


def _recentring(old: Totals, new: Totals) -> Callable[[Array], Array]:
    """The linear map from rows [..., D] made under the totals `old` to those under `new`."""
    own_scale = jnp.exp(old[ROWS.name].shift - new[ROWS.name].shift)
    weight_at: list[int] = []
    pieces = []  # each cell's multiples of itself, of its column's weight, and of n
    for name, sums, names in _layout(old):
        scale, mean = jnp.exp(sums.shift - new[name].shift), _mean_weight(old, name)
        pieces.append((scale, 0 * scale, scale * mean - own_scale * _mean_weight(new, name)))
        for term in names:
            moved = scale * (_mean_term(sums, term) - _mean_term(new[name], term))
            pieces.append((scale, moved, moved * mean))
        weight_at += list(range(len(weight_at), len(weight_at) + len(scale))) * (1 + len(names))
    pieces.append((own_scale, 0 * own_scale, 0 * own_scale))
    itself, weight, own = (jnp.concatenate(each) for each in zip(*pieces, strict=True))
    index = np.array([*weight_at, 0])
    return lambda rows: itself * rows + weight * rows[..., index] + own * rows[..., -1:]


def _slopes(plan: Plan, gamma: chex.Numeric, totals: Totals) -> Array:
    """[Q, D] in the units of `scaled_value`."""

    def slopes_of(parts: tuple) -> Array:
        by_sum = jax.grad(lambda sums: scaled_value(parts, sums, gamma)[0])(totals)
        plain = {(part.weights.name, part.term.name) for part in parts if not part.normalised}
        pieces = []
        for name, sums, names in _layout(totals):
            # A self-normalised part is blind to how much weight an average term has; a plain mean is not.
            by_weight = (by_sum[name].terms[x] * _mean_term(sums, x) for x in names if (name, x) in plain)
            pieces += [sum(by_weight, jnp.zeros_like(sums.weight)), *(by_sum[name].terms[x] for x in names)]
        return jnp.pad(jnp.concatenate(pieces), (0, 1))

    return jnp.stack([slopes_of(quantity.parts) for quantity in plan.quantities])


def _carry_over(summary: Summary, totals: Totals, slopes: Array) -> tuple[Array, Moments]:
    """The Gram matrix of earlier episodes, and the moments of their influence, under new totals.

    Higher moments would need the episodes themselves. The part of the new influence that is in proportion
    to the old keeps its shape; the rest is put on a single episode, with a margin, so that `df` errs low.
    """
    recentre = _recentring(summary.totals, totals)
    mixed = recentre(summary.gram)  # old rows against new rows
    gram = recentre(mixed.T)
    largest = constant(jnp.maximum(jnp.abs(slopes).max(-1), TINY))  # squares of tiny slopes would vanish
    slopes = slopes * (1 / largest)[:, None]
    size = sqrt(((slopes @ gram) * slopes).sum(-1))
    old = jax.tree.map(constant, summary.moments)
    overlap = ((summary.slopes @ mixed) * slopes).sum(-1)
    correlation = constant(jnp.clip(divide(overlap, size * jnp.sqrt(old.second)), -1, 1))
    third = divide(old.third, old.second**1.5) * correlation**3
    concentration, rest = divide(jnp.sqrt(old.fourth), old.second), 1 - correlation**2
    margin = 1 + MARGIN * concentration * jnp.sqrt(rest)
    fourth = jnp.minimum((concentration * correlation**2 + rest) ** 2 * margin, 1)
    unit = constant(jnp.maximum(size * largest, TINY))
    share = size * (largest / unit)  # 1, or 0 with no spread; it carries the gradient
    return gram, Moments(unit, share**2, third * share**3, fourth * share**4)
