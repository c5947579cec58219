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
    """A sum of weighted means. Intervals, verdicts, streaming and gradients follow from that.

    Args:
        name: for results and reports.
        parts: the `WeightedMean`s to add up.
        needs: which of "behavior_logp", "q" and "log_marginal" its weights and terms read.
        unbiased: whether it tends to the true value as the log grows, whatever the Q-model. If not, its interval
            takes in that of an estimator that does, and its verdict is at best `caution`.
        blend, mean_weight, whole: for built-in estimators.

    >>> halved = ope.Weights("halved", lambda view: view.log_weight / 2, per_step=True)
    >>> reward = ope.Term("reward", lambda view: view.rewards)
    >>> tempered = ope.Estimator("tempered", (ope.WeightedMean(halved, reward, normalised=True),))
    """

    name: str
    parts: tuple[WeightedMean, ...] = ()
    needs: tuple[str, ...] = ("behavior_logp",)
    unbiased: bool = False
    blend: Blend | None = None  # in place of parts
    mean_weight: "Estimator | None" = (
        None  # of the weights that it rests on, if they are not products of ratios
    )
    whole: bool = False  # needs all episodes at once, and of each only the last weight and the return

    @property
    def components(self) -> tuple["Estimator", ...]:
        return self.blend.components if self.blend else (self,)


def statistic(name: str, part: WeightedMean) -> Estimator:
    """A quantity that is no value, but goes through the same reduction and so gets a standard error."""
    return Estimator(name, (part,), needs=(), unbiased=True)
