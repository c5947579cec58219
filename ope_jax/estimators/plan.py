"""Everything that one run of the kernel computes."""

from dataclasses import dataclass
from functools import cached_property

import chex

from ope_jax.candidates.scores import ScoreFields
from ope_jax.core.arrays import Array, namespace
from ope_jax.estimators.auxiliary import LOGGED, MODEL_GAP, RESIDUAL_SUM, UNLOGGED_SHARE
from ope_jax.estimators.doubly_robust import WDR
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import MEAN_WEIGHT, WPDIS
from ope_jax.estimators.marginal import MDR
from ope_jax.estimators.reduction import ROWS, Totals, WeightedMean, scaled_value


@dataclass(frozen=True)
class Plan:
    """Static, so each plan is compiled once for each shape."""

    estimators: tuple[Estimator, ...]
    inputs: frozenset[str]  # from `given_inputs`
    auxiliary: tuple[Estimator, ...] = ()
    kept: tuple[str, ...] = ()  # the quantities whose influence terms are returned, episode by episode

    @property
    def weighted(self) -> bool:
        """Whether there are propensities, and so weights to diagnose."""
        return "behavior_logp" in self.inputs

    @cached_property
    def quantities(self) -> tuple[Estimator, ...]:
        """Everything that gets a value and a standard error, in the order of the kernel's results."""
        components = [
            component
            for estimator in (*self.estimators, *self.auxiliary)
            for component in estimator.components
        ]
        anchors = [each for each in map(anchor_of, components) if each and set(each.needs) <= self.inputs]
        support = list(filter(None, map(mean_weight_of, (*components, *anchors))))
        support += [LOGGED] * ("clusters" in self.inputs)
        if self.weighted:
            modelled = any("q" in component.needs for component in (*components, *anchors))
            support += [MEAN_WEIGHT, *[RESIDUAL_SUM] * modelled]
            support += [UNLOGGED_SHARE, *[MODEL_GAP] * modelled] * ("v_end" in self.inputs)
        return tuple(dict.fromkeys([*self.estimators, *self.auxiliary, *anchors, *support]))

    @property
    def squared(self) -> frozenset[str]:
        """The weights whose effective sample size is wanted."""
        return frozenset(part.weights.name for part in self.parts) - {ROWS.name}

    @property
    def per_step(self) -> frozenset[str]:
        """The weights that have a column for each step."""
        return frozenset(part.weights.name for part in self.parts if part.weights.per_step)

    @property
    def blends(self) -> tuple[Estimator, ...]:
        return tuple(estimator for estimator in self.estimators if estimator.blend)

    @property
    def parts(self) -> tuple[WeightedMean, ...]:
        return tuple(
            part
            for quantity in self.quantities
            for component in quantity.components
            for part in component.parts
        )


def anchor_of(estimator: Estimator) -> Estimator | None:
    """For one that may be biased: the unbiased estimator whose interval it takes in."""
    if estimator.unbiased:
        return None
    return WDR if "q" in estimator.needs else MDR if "log_marginal" in estimator.needs else WPDIS


def mean_weight_of(estimator: Estimator) -> Estimator | None:
    """The mean of the weights that it rests on, which should be 1."""
    return estimator.mean_weight or (MEAN_WEIGHT if "behavior_logp" in estimator.needs else None)


def given_inputs(behavior_logp: Array | None, scores: ScoreFields, clustered: bool) -> frozenset[str]:
    """Which of the things that estimators and their intervals need are at hand."""
    given = scores.given.keys() & {"q", "log_marginal", "v_end"}
    return frozenset([*given] + ["behavior_logp"] * (behavior_logp is not None) + ["clusters"] * clustered)


def component_values(estimator: Estimator, totals: Totals, gamma: chex.Numeric) -> Array:
    """[..., R] the value of each component of a blend."""
    return namespace(totals).stack(
        [scaled_value(component.parts, totals, gamma)[0] for component in estimator.components], -1
    )


def scaled_value_of(
    estimator: Estimator, totals: Totals, shares: dict[str, Array], gamma: chex.Numeric
) -> tuple[Array, Array]:
    """[...] the value in units of exp(log scale), and that log scale."""
    if not estimator.blend:
        return scaled_value(estimator.parts, totals, gamma)
    value = (component_values(estimator, totals, gamma) * shares[estimator.name]).sum(-1)
    return value, namespace(value).zeros_like(value)
