"""Everything that one run of the kernel computes."""

from dataclasses import dataclass
from functools import cached_property

from ope_jax.candidates.scores import Scores
from ope_jax.core.arrays import Array, namespace
from ope_jax.estimators.auxiliary import LOGGED, MODEL_GAP, RESIDUAL_SUM, UNLOGGED_SHARE
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import MEAN_WEIGHT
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
        anchors = [
            component.anchor
            for component in components
            if component.anchor and set(component.anchor.needs) <= self.inputs
        ]
        support = [component.check for component in (*components, *anchors) if component.check]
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


def given_inputs(behavior_logp: Array | None, scores: Scores, clustered: bool) -> frozenset[str]:
    """Which of the things that estimators and their intervals need are at hand."""
    inputs = {
        "behavior_logp": behavior_logp,
        **{name: getattr(scores, name) for name in ("q", "log_marginal", "v_end")},
    }
    return frozenset([name for name, array in inputs.items() if array is not None] + ["clusters"] * clustered)


def component_values(estimator: Estimator, totals: Totals, gamma: Array) -> Array:
    """[..., R] the value of each component of a blend."""
    return namespace(totals).stack(
        [scaled_value(component.parts, totals, gamma)[0] for component in estimator.components], -1
    )


def scaled_value_of(
    estimator: Estimator, totals: Totals, shares: dict[str, Array], gamma: Array
) -> tuple[Array, Array]:
    """[...] the value in units of exp(log scale), and that log scale."""
    if not estimator.blend:
        return scaled_value(estimator.parts, totals, gamma)
    value = (component_values(estimator, totals, gamma) * shares[estimator.name]).sum(-1)
    return value, namespace(value).zeros_like(value)
