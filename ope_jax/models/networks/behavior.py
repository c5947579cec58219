"""The logging policy as a network, for logs that did not record it."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.distributions import Categorical
from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.blockwise import block_size, blockwise, take_rows
from ope_jax.core.compiling import quick_jit
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Finding, Verdict
from ope_jax.core.steps import Steps
from ope_jax.models.calibration import BINS, Forecast, calibration_remarks, calibration_sample
from ope_jax.models.cross_fitting import fitting_rows, fold_steps, require_folds
from ope_jax.models.features import StateCoder, input_width, time_features
from ope_jax.models.interface import Annotator, Fitted, Remarks, Task
from ope_jax.models.networks.ridge import fit_linear
from ope_jax.models.networks.trainer import History, Objective, least_rounds, levelled, train
from ope_jax.models.networks.trunk import Arrays, Network, as_network, forward, initial_params
from ope_jax.models.returns import relative_weights
from ope_jax.models.training import Training

CENTRES = np.array([-0.9, -0.3, 0.3, 0.9], np.float32)  # where the parts of a mixture start
LEAST_STD = 1e-3  # of the spread of the logged actions
TOLERANCE = 1e-3  # nats a step
PRIOR = 2.0
LINEAR_BLOCKS, INTERCEPT_PENALTY = 32, 0.1
RIGID = 0.02  # a spread of actions, given the state, this far below their overall spread

UNSETTLED = Finding(
    "The model of the logging policy has not converged. Raise max_updates in behavior=ope.Training(...).",
    Verdict.UNRELIABLE,
    "weights",
)
DETERMINISTIC = Finding(
    "The logged actions follow from the observations with almost no noise, so they have no density to weight "
    "by and say little of other actions. Log with some exploration.",
    Verdict.UNRELIABLE,
)


def _choice(outputs: Array, example: Arrays) -> Categorical:
    logits = outputs.reshape(example["available"].shape)
    return Categorical(jnp.where(example["available"], logits, -jnp.inf))


def _mixture(outputs: Array, example: Arrays) -> tuple[Array, Array, Array]:
    """For Gaussians that share a movable centre: log shares [B, M]; z and log std [B, M, D] of the action."""
    size, flat = example["actions"].shape[1], outputs[:, 0]
    parts = flat[:, len(CENTRES) :].reshape(len(flat), len(CENTRES) + 1, 2, size)
    common, own = parts[:, :1], parts[:, 1:]
    spread = jnp.exp(common[:, :, 1]) + LEAST_STD
    std = spread * (0.7 * jnp.exp(own[:, :, 1]) + LEAST_STD)
    mean = common[:, :, 0] + spread * (CENTRES[:, None] + own[:, :, 0])
    return (
        jax.nn.log_softmax(flat[:, : len(CENTRES)]),
        (example["actions"][:, None] - mean) / std,
        jnp.log(std),
    )


def _log_likelihood(outputs: Array, example: Arrays) -> Array:
    if "available" in example:
        return _choice(outputs, example).log_prob(example["actions"])
    shares, z, log_std = _mixture(outputs, example)
    return jax.nn.logsumexp(shares - (z**2 / 2 + log_std + float(np.log(2 * np.pi)) / 2).sum(-1), -1)


def _loss(outputs: Array, example: Arrays) -> Array:
    return -(example["weight"] * _log_likelihood(outputs, example))[:, None]


def _examples(outputs: Array, window: Arrays) -> tuple[Arrays, Arrays]:
    examples = {name: x[:-1] for name, x in window.items()}
    return examples, {"loss": jax.vmap(_loss)(outputs[:-1], examples).mean(0)}


CLONING = Objective(_examples, _loss, PRIOR)


@quick_jit(0)
def _forecast(network: Network | None, params: PyTree, example: Arrays) -> tuple[Array, Array]:
    """The action's log-likelihood; and all probabilities [B, D, A], or else the action's quantile [B, D]."""
    outputs = forward(network, params, example)
    if "available" in example:
        told = jnp.exp(_choice(outputs, example).log_probs())
    else:
        shares, z, _ = _mixture(outputs, example)
        told = (jnp.exp(shares)[..., None] * (1 + jax.lax.erf(z / np.sqrt(2))) / 2).sum(1)
    return _log_likelihood(outputs, example), told


@dataclass(frozen=True)
class Cloning:
    """How steps become examples."""

    coder: StateCoder
    choices: int | None
    mean: np.ndarray  # [D] of the logged actions
    std: np.ndarray

    def __call__(self, steps: Steps, at: np.ndarray) -> dict[str, np.ndarray]:
        actions = np.asarray(steps.actions)[at].reshape(len(at), -1)
        inputs = self.coder(take_rows(steps.observations, at), steps.step[at])
        if self.choices is None:
            return {"inputs": inputs, "actions": ((actions - self.mean) / self.std).astype(np.float32)}
        shape = (*actions.shape, self.choices)
        mask = (
            np.ones(shape, bool) if steps.action_mask is None else steps.action_mask[at].reshape(shape) != 0
        )
        return {"inputs": inputs, "actions": actions.astype(np.int32), "available": mask}

    @property
    def outputs(self) -> int:
        size = len(self.mean)
        return size * self.choices if self.choices else len(CENTRES) + (len(CENTRES) + 1) * 2 * size


@dataclass(frozen=True)
class NetworkBehavior:
    network: Network | None  # None: a linear model did better
    params: list[PyTree]
    cloning: Cloning
    seed: int

    def annotate(self, batch: Batch) -> Batch:
        return batch.with_propensities(self.predict(batch.steps, whole=False)[0])

    def predict(self, steps: Steps, whole: bool) -> tuple[np.ndarray, Forecast | None]:
        """[T] the logged actions' log-likelihoods and, if asked, the `whole` forecasts."""
        cloning = self.cloning

        def in_block(fold: int, at: np.ndarray) -> PyTree:
            found = _forecast(self.network, self.params[fold], cloning(steps, at))
            return [np.asarray(x)[None] for x in found[: 1 + whole]]

        size = block_size(steps.observations, cloning.outputs)
        logp, *told = (
            x[0] for x in blockwise(in_block, fold_steps(steps, self.seed), size, len(steps.rewards))
        )
        if not np.isfinite(logp).all():
            raise InputError(
                "Training of the logging policy's model diverged. "
                "Pass behavior=ope.Training(optimizer=...) with a lower learning rate."
            )
        return logp - (0 if cloning.choices else np.log(cloning.std).sum()), self._forecast(
            steps, *told
        ) if whole else None

    def _forecast(self, steps: Steps, told: np.ndarray) -> Forecast:
        if self.cloning.choices is not None:
            return Forecast(told, np.asarray(steps.actions).reshape(told.shape[:2]).astype(int))
        # Under a right model, the action falls in each tenth of its distribution one time in ten.
        return Forecast(np.full((*told.shape, BINS), 1 / BINS), np.minimum(told * BINS, BINS - 1).astype(int))


def fit_network_behavior(batch: Batch, task: Task, settings: Training) -> Fitted:
    """A classifier for each part of a discrete action, or a mixture of Gaussians for a continuous one."""
    model, settled = _fit(batch.steps, batch.scoring.choices, task, settings)
    some, std = calibration_sample(batch, task.seed), model.cloning.std
    logp, forecast = model.predict(some, whole=True)
    assert forecast is not None
    entropy = (-logp.mean() - np.log(std).sum()) / len(std)
    rigid = batch.scoring.choices is None and entropy < np.log(RIGID * np.sqrt(2 * np.pi * np.e))
    # Even times that of Q, a network's error shrinks no faster than a standard error does.
    remarks = Remarks(
        (UNSETTLED,) * (not settled) + (DETERMINISTIC,) * bool(rigid), weight_error=float(bool(model.network))
    )
    name = "a network" if model.network else "a ridge model"
    return Annotator(model.annotate, remarks.merge(calibration_remarks(name, some, forecast)))


def _fit(steps: Steps, choices: int | None, task: Task, settings: Training) -> tuple[NetworkBehavior, bool]:
    """And whether it converged."""
    require_folds(steps, task.seed, "a model of the logging policy")
    times = time_features(int(steps.lengths.max()), task.gamma)
    size = np.asarray(steps.actions)[0].size
    steps = steps.take(
        fitting_rows(steps, input_width(steps.observations) + size * (choices or 1), task.seed)
    )
    actions = np.asarray(steps.actions, float).reshape(-1, size)
    spread = np.where(np.ptp(actions, 0) > 0, actions.std(0), 1)
    cloning = Cloning(StateCoder.fit(steps.observations, times), choices, actions.mean(0), spread)
    data = cloning(steps, np.arange(len(actions))) | {"weight": relative_weights(steps).astype(np.float32)}
    network = as_network(settings.network)
    params = initial_params(network, cloning.coder.width, 1, cloning.outputs, task.seed)
    label = "Fitting the logging policy" if task.progress else None
    rule = partial(_settled, least_rounds(steps))
    params, history = train(CLONING, data, steps, params, rule, settings, task.seed, label)
    folds = fold_steps(steps, task.seed)
    linear = fit_linear(
        CLONING, data, folds, network, params, blocks=LINEAR_BLOCKS, intercept_penalty=INTERCEPT_PENALTY
    )
    if linear.better.all():
        return NetworkBehavior(None, linear.weights, cloning, task.seed), True
    return NetworkBehavior(network, params, cloning, task.seed), bool(history.settled.all())


def _settled(least: int, history: History) -> np.ndarray:
    loss = history.held_out["loss"]
    overfitting = loss[-len(loss) // 3 :].min(0) > loss.min(0)
    return (len(loss) >= least) & (levelled(loss, TOLERANCE) | overfitting)
