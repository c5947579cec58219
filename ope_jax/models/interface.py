"""What every model can do. Nothing outside this folder knows which model it holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from ope_jax.candidates.batch import Batch
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Finding
from ope_jax.inference.model_estimate import ModelValues

OTHER_CANDIDATES = "The given Q was fitted for other candidates. Refit it with ope.fit_q."


@dataclass(frozen=True)
class Task:
    """What a `Learner` is asked for.

    Args:
        gamma: the discount.
        continuing: values run on past the time limit, so Q must give V after each episode's last step.
        seed: for folds, and for any other randomness.
        progress: show a progress bar.
        marginal: some estimator will read marginal ratios.
        reused: the model will be kept, and may be shown other candidates.

    >>> ope.Task(gamma=0.99).continuing
    False
    """

    gamma: float
    continuing: bool = False
    seed: int = 0
    progress: bool = False
    marginal: bool = True
    reused: bool = False

    def require_discount(self) -> None:
        if self.continuing and self.gamma == 1:
            raise InputError("gamma is 1: the continuing value needs a discount below 1.")


class Remarks(NamedTuple):
    """What a report should make of a fitted model."""

    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    details: Mapping[str, Any] = {}  # for the report's "models"
    headlines: Mapping[int, str] = {}  # candidates that should lead with another estimator than the usual
    whole_histories: bool = (
        False  # its marginal ratios are products of all past ratios, and so assume nothing
    )
    weight_error: float = 0.0  # in standard errors: what its propensities may leave in any estimate
    counted: bool = False  # a table of counts, which is exact if the observation is the whole state
    values: Mapping[str, ModelValues] = {}  # for the estimate `model`, by the kind of model

    def merge(self, later: "Remarks") -> "Remarks":
        return Remarks(
            self.findings + later.findings,
            self.notes + later.notes,
            {**self.details, **later.details},
            {**self.headlines, **later.headlines},
            self.whole_histories or later.whole_histories,
            self.weight_error + later.weight_error,
            self.counted or later.counted,
            {**self.values, **later.values},
        )


class Fitted(Protocol):
    """A fitted model, as `Learner.fit` returns it: any object with an `annotate` method.

    >>> class Uniform(ope.Fitted):
    ...     def annotate(self, batch):
    ...         return batch.with_propensities(np.full(len(batch.steps.rewards), -np.log(batch.scoring.choices)))
    """

    @property
    def remarks(self) -> Remarks:
        return Remarks()

    def annotate(self, batch: Batch) -> Batch:
        """Add predictions, by `batch.with_values` or `batch.with_propensities`.

        Args:
            batch: any whole episodes. A step's prediction must not read that step's reward, or anything later.
        """
        ...


@runtime_checkable
class Learner(Protocol):
    """A way to fit a model, for `evaluate`'s `q` or `behavior`: any object with a `fit` method.

    It is cross-fitted: fitted on each half of the episodes in turn, to annotate the other.

    >>> class MeanReward(ope.Learner):  # for logs of one step
    ...     def fit(self, batch, task):
    ...         mean = batch.steps.rewards.mean()
    ...         class Constant(ope.Fitted):
    ...             def annotate(self, batch):
    ...                 values = np.full(len(batch.steps.rewards), mean)
    ...                 return batch.with_values(q=values, v=values)
    ...         return Constant()
    """

    def fit(self, batch: Batch, task: Task) -> Fitted | None:
        """A new model, or None if this learner cannot fit such a log.

        Args:
            batch: the episodes to learn from, with the candidates.
            task: the discount, the seed, and what is wanted.
        """
        ...


class CrossFitting(ABC):
    """A `Learner` that keeps its own folds: its model annotates each episode by a fit that did not see it."""

    @abstractmethod
    def fit(self, batch: Batch, task: Task) -> Fitted | None: ...


@dataclass(frozen=True)
class Annotator:
    """A model given as a function."""

    function: Callable[[Batch], Batch]
    remarks: Remarks = Remarks()

    def annotate(self, batch: Batch) -> Batch:
        return self.function(batch)


def remarked(model: Fitted, remarks: Remarks) -> Fitted:
    """With more to say of it."""
    return Annotator(model.annotate, model.remarks.merge(remarks))


@dataclass(frozen=True)
class FirstOf(CrossFitting):
    """The first of some learners that can fit the log."""

    learners: tuple[CrossFitting, ...]

    def fit(self, batch: Batch, task: Task) -> Fitted | None:
        return next(filter(None, (learner.fit(batch, task) for learner in self.learners)), None)
