"""The user's regressor as Q, and classifier as the logging policy: anything with scikit-learn's methods."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.candidates.batch import Batch
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps, take_actions
from ope_jax.models.actions import action_basis
from ope_jax.models.calibration import Forecast, calibration_remarks, calibration_sample
from ope_jax.models.cross_fitting import fitting_rows, fold_steps, require_folds
from ope_jax.models.features import MAX_CATEGORIES, input_width
from ope_jax.models.interface import Annotator, CrossFitting, Fitted, Remarks, Task
from ope_jax.models.returns import episodic_discounts

LEAST_ROWS = 10  # at a step that fewer episodes reach, Q is their mean
PRIOR = 0.5  # rows of each action, since a forest may give the logged one no chance at all

Predict = Callable[[np.ndarray], np.ndarray]


@runtime_checkable
class Predictor(Protocol):
    def fit(self, X: Any, y: Any) -> Any: ...
    def predict(self, X: Any) -> Any: ...


@dataclass(frozen=True)
class Inputs:
    """The observation's own numbers, side by side. Integer states are one-hot."""

    states: np.ndarray | None

    @classmethod
    def fit(cls, steps: Steps) -> "Inputs":
        seen = steps.observations
        labels = (
            np.unique(seen)
            if isinstance(seen, np.ndarray) and seen.ndim == 1 and seen.dtype.kind in "iu"
            else None
        )
        return cls(labels if labels is not None and len(labels) <= MAX_CATEGORIES else None)

    def __call__(self, steps: Steps) -> np.ndarray:
        if self.states is not None:
            return 1.0 * (steps.observations[:, None] == self.states)
        return np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(steps.observations)], dtype=float)


def _trained(model: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray, seed: int) -> Any:
    """A fitted copy. Its random state follows `seed`, unless it has its own."""
    model = model.__sklearn_clone__() if hasattr(model, "__sklearn_clone__") else copy.deepcopy(model)
    if hasattr(model, "get_params") and hasattr(model, "set_params"):
        unset = [
            name
            for name, value in model.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        model.set_params(**dict.fromkeys(unset, seed % 2**32))
    weighted = np.ptp(weights) > 0 and "sample_weight" in inspect.signature(model.fit).parameters
    _call(model, "fit", x, y, **({"sample_weight": weights} if weighted else {}))
    return model


def _call(model: Any, method: str, x: np.ndarray, *more: Any, **named: Any) -> Any:
    try:
        return getattr(model, method)(x, *more, **named)
    except Exception as error:
        raise InputError(
            f"{type(model).__name__}.{method} failed on a NumPy array of shape {x.shape}: {error} (The columns come "
            "encoded as numbers, with no names or empty cells, so a pipeline needs no step for that.)"
        ) from error


def _means(model: Any, x: np.ndarray) -> np.ndarray:
    """A classifier's are its classes, weighted by their probabilities."""
    classes = hasattr(model, "predict_proba") and hasattr(model, "classes_")
    found = (
        _call(model, "predict_proba", x) @ model.classes_ if classes else np.ravel(_call(model, "predict", x))
    )
    if found.shape != (len(x),) or not np.isfinite(found).all():
        raise InputError(f"{type(model).__name__} must predict one finite number for each row.")
    return found


@dataclass(frozen=True)
class RegressorLearner:
    """Fitted Q by backward induction: a model for each step and candidate, but one for all at the last step."""

    regressor: Predictor

    def fit(self, batch: Batch, task: Task) -> Fitted:
        if task.continuing:
            raise InputError("A regressor as q cannot give the continuing value. Use q='auto'.")
        steps = batch.steps
        model = RegressorQ(Inputs.fit(steps), action_basis(batch), {})
        states, taken, own = model.situations(batch)
        discounts, v = episodic_discounts(steps, task.gamma), np.zeros((batch.count, len(taken) + 1))
        for step in reversed(range(steps.lengths.max())):
            at = np.flatnonzero(steps.step == step)
            # A classifier needs the rewards as they are, and one model then serves all candidates.
            targets = (
                steps.rewards[at] + discounts[at] * v[:, at + 1]
                if discounts[at].any()
                else steps.rewards[None, at]
            )
            x, weights = np.hstack([states[at], taken[at]]), steps.step_weights[at]
            model.by_step[step] = [self._regress(x, y, weights, task.seed) for y in np.nan_to_num(targets)]
            if step:
                v[:, at] = model.values(step, states[at], own[:, at])
        return model

    def _regress(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, seed: int) -> Predict:
        if len(y) < LEAST_ROWS or np.ptp(y) == 0:
            return lambda x: np.full(len(x), y.mean())
        return partial(_means, _trained(self.regressor, x, y, weights, seed))


@dataclass(frozen=True)
class RegressorQ(Fitted):
    inputs: Inputs
    basis: ActionBasis
    by_step: dict[int, list[Predict]]

    def situations(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The states, the logged actions, and the candidates' probabilities [K, T, A] or draws [K, T, n, D]."""
        taken = np.asarray(self.basis.of_actions(np.asarray(batch.steps.actions)))
        if self.basis.choices:
            return self.inputs(batch.steps), taken[:, 1:], batch.action_probs()
        return self.inputs(batch.steps), taken, np.nan_to_num(np.asarray(batch.choices(self.basis).expected))

    def values(self, step: int, states: np.ndarray, own: np.ndarray) -> np.ndarray:
        """[K, B] V."""

        def each(predict: Predict, actions: np.ndarray) -> np.ndarray:
            """[B, n] for actions [n, ...]."""
            return np.stack(
                [
                    predict(np.hstack([states, np.broadcast_to(a, (len(states), a.shape[-1]))]))
                    for a in actions
                ],
                1,
            )

        models = self.by_step[step]
        if self.basis.choices:
            return (own * np.stack([each(predict, np.eye(self.basis.choices)) for predict in models])).sum(-1)
        return np.stack([each(models[k % len(models)], x.swapaxes(0, 1)).mean(1) for k, x in enumerate(own)])

    def annotate(self, batch: Batch) -> Batch:
        states, taken, own = self.situations(batch)
        q, v = np.zeros((2, batch.count, len(taken)))
        for step, models in self.by_step.items():
            if len(at := np.flatnonzero(batch.steps.step == step)):
                q[:, at] = [predict(np.hstack([states[at], taken[at]])) for predict in models]
                v[:, at] = self.values(step, states[at], own[:, at])
        return batch.with_values(q, v)


@dataclass(frozen=True)
class ClassifierLearner(CrossFitting):
    classifier: Predictor

    def fit(self, batch: Batch, task: Task) -> Fitted:
        name, choices, steps = type(self.classifier).__name__, batch.scoring.choices, batch.steps
        if not choices or np.asarray(steps.actions).ndim > 1 or steps.observations is None:
            raise InputError(f"{name} as behavior needs observations, and one discrete action a step.")
        require_folds(steps, task.seed, "the logging policy")
        steps = steps.take(fitting_rows(steps, input_width(steps.observations), task.seed))
        inputs, timed, actions = Inputs.fit(steps), steps.lengths.max() > 1, np.asarray(steps.actions, int)

        def x_of(steps: Steps) -> np.ndarray:
            return np.column_stack([inputs(steps), steps.step]) if timed else inputs(steps)

        x, others = x_of(steps), fold_steps(steps, task.seed)[::-1]
        models = [
            _trained(self.classifier, x[at], actions[at], steps.step_weights[at], task.seed) for at in others
        ]

        def forecast(steps: Steps) -> np.ndarray:
            x, probs = x_of(steps), np.zeros((len(steps.rewards), choices))
            for model, at, fitted in zip(models, fold_steps(steps, task.seed), others, strict=True):
                if len(at):
                    classes = getattr(model, "classes_", np.unique(actions[fitted]))
                    probs[np.ix_(at, classes)] = len(fitted) * _call(model, "predict_proba", x[at])
            probs = (probs + PRIOR) * (1 if steps.action_mask is None else steps.action_mask != 0)
            return probs / probs.sum(1, keepdims=True)

        def annotate(batch: Batch) -> Batch:
            taken = take_actions(forecast(batch.steps), np.asarray(batch.steps.actions))
            return batch.with_propensities(np.log(taken[:, 0]))

        some = calibration_sample(batch, task.seed)
        checked = calibration_remarks(
            name, some, Forecast(forecast(some)[:, None], np.asarray(some.actions, int)[:, None])
        )
        return Annotator(annotate, Remarks(weight_error=1.0).merge(checked))
