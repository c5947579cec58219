"""What an estimator is made of."""

from collections.abc import Callable
from dataclasses import dataclass

from ope_jax.core.arrays import Array
from ope_jax.estimators.reduction import WeightedMean


@dataclass(frozen=True, eq=False)
class Blend:
    """A mixture of estimators, chosen for each candidate from the log."""

    components: tuple["Estimator", ...]  # made of normalised parts only, so that none can overflow
    choose: Callable[[Array, Array], Array]  # values [R] and their covariance [R, R] -> shares [R]


@dataclass(frozen=True, eq=False)
class Estimator:
    """A sum of parts, or a blend of such sums."""

    name: str
    parts: tuple[WeightedMean, ...] = ()
    blend: Blend | None = None
    needs: tuple[str, ...] = ()  # of "behavior_logp", "q", "log_marginal"
    check: "Estimator | None" = None  # the mean of the weights that it rests on, which should be 1
    anchor: "Estimator | None" = None  # if it may be biased: the unbiased one whose interval it takes in
    whole: bool = False  # needs all episodes at once, and of each only the last weight and the return

    @property
    def components(self) -> tuple["Estimator", ...]:
        return self.blend.components if self.blend else (self,)
