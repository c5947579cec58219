"""Everything that one run of the kernel computes."""

from collections.abc import Collection
from dataclasses import dataclass

from ope_jax.core.arrays import Array, namespace
from ope_jax.core.candidates import Scores
from ope_jax.core.reduction import Part, Totals, scaled_value
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import MEAN_WEIGHT


@dataclass(frozen=True)
class Plan:
    """Static, so each plan is compiled once for each shape."""

    estimators: tuple[Estimator, ...]
    weighted: bool  # whether there are propensities, and so weights to diagnose
    probes: tuple[Estimator, ...] = ()
    squared: tuple[str, ...] = ("last",)  # the weights whose effective sample size is wanted
    kept: tuple[str, ...] = ()  # the quantities whose influence terms are returned, episode by episode

    @property
    def quantities(self) -> tuple[Estimator, ...]:
        """Everything that gets a value and a standard error, in the order of the kernel's results."""
        checks = [rung.check for estimator in self.estimators for rung in estimator.rungs if rung.check]
        return tuple(dict.fromkeys([*self.estimators, *self.probes, *checks, *[MEAN_WEIGHT] * self.weighted]))

    @property
    def blends(self) -> tuple[Estimator, ...]:
        return tuple(estimator for estimator in self.estimators if estimator.blend)

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for quantity in self.quantities for rung in quantity.rungs for part in rung.parts)


def given_inputs(behavior_logp: Array | None, scores: Scores) -> Collection[str]:
    """Which of the things that estimators need are at hand."""
    inputs = {"behavior_logp": behavior_logp, "q": scores.q, "log_marginal": scores.log_marginal}
    return [name for name, array in inputs.items() if array is not None]


def rung_values(estimator: Estimator, totals: Totals, gamma: Array) -> Array:
    """[..., R] the value of each rung of a blend."""
    return namespace(totals).stack(
        [scaled_value(rung.parts, totals, gamma)[0] for rung in estimator.rungs], -1
    )


def scaled_value_of(
    estimator: Estimator, totals: Totals, shares: dict[str, Array], gamma: Array
) -> tuple[Array, Array]:
    """[...] the value in units of exp(log scale), and that log scale."""
    if not estimator.blend:
        return scaled_value(estimator.parts, totals, gamma)
    value = (rung_values(estimator, totals, gamma) * shares[estimator.name]).sum(-1)
    return value, namespace(value).zeros_like(value)
