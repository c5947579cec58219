"""What a policy may return for a batch of B observations, besides plain logits."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypeVar, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

from ope_jax.core.arrays import Array, log, namespace
from ope_jax.core.episodes import require_shape
from ope_jax.core.errors import InputError

T = TypeVar("T")

TANH_EDGE = 1 - 1e-6  # float32 rounds a saturated tanh to 1, where the inverse is infinite


def _pytree(cls: type[T]) -> type[T]:
    """Its fields are its leaves. It is rebuilt without `__init__`, which may check or convert them."""
    names = [each.name for each in fields(cast(Any, cls))]

    def rebuild(_: None, leaves: Sequence[Any]) -> T:
        made = object.__new__(cls)
        vars(made).update(zip(names, leaves, strict=True))
        return made

    jax.tree_util.register_pytree_node(cls, lambda x: ([getattr(x, name) for name in names], None), rebuild)
    return cls


@_pytree
@dataclass(frozen=True, init=False)
class Categorical:
    """Discrete actions. Give one of the two arguments.

    Args:
        logits: [B, A], or [B, D, A] for D independent choices a step; a list of D arrays [B, A_d] serves choices
            of unequal size. A logit of -inf rules its action out.
        probs: the same, as probabilities. Each row is divided by its sum.

    >>> print(np.exp(ope.Categorical(probs=np.array([[1.0, 3.0]])).log_prob(np.array([1]))).round(3))
    [0.75]
    """

    logits: Array | Sequence[Array]

    def __init__(
        self, logits: Array | Sequence[Array] | None = None, *, probs: Array | Sequence[Array] | None = None
    ) -> None:
        if (logits is None) == (probs is None):
            raise InputError("Categorical takes either logits or probs.")
        logits = (
            jax.tree.map(lambda x: log(x * namespace(x).ones((), np.float32)), probs)
            if logits is None
            else logits
        )
        object.__setattr__(self, "logits", logits)

    def log_probs(self) -> Array:
        return jax.nn.log_softmax(stacked_logits(self.logits))

    def log_prob(self, actions: Array) -> Array:
        table = self.log_probs()
        actions = actions.reshape(table.shape[:-1])
        chosen = jnp.take_along_axis(table, actions[..., None].astype(jnp.int32), -1, mode="clip")[..., 0]
        return per_step(jnp.where((actions >= 0) & (actions < table.shape[-1]), chosen, jnp.nan))

    def sample(self, *, seed: Array) -> Array:
        return jax.random.categorical(seed, stacked_logits(self.logits))


@_pytree
@dataclass(frozen=True)
class Greedy:
    """The available action with the highest value, as in DQN. The first wins a tie.

    Args:
        values: [B, A].

    >>> policies = ope.Policies(lambda w, observations: ope.Greedy(observations @ w), np.ones((3, 4, 2)))
    """

    values: Array


@_pytree
@dataclass(frozen=True)
class Gaussian:
    """Independent normal actions.

    Args:
        mean: [B, ...].
        std: broadcasts to it.

    >>> round(float(ope.Gaussian(np.zeros((1, 2)), 1.0).log_prob(np.zeros((1, 2)))[0]), 2)
    -1.84
    """

    mean: Array
    std: chex.Numeric

    def log_prob(self, actions: Array) -> Array:
        return per_step(self._log_density(actions.reshape(self.mean.shape)))

    def _log_density(self, x: Array) -> Array:
        std = floats(self.std)
        return -0.5 * ((x - floats(self.mean)) / std) ** 2 - jnp.log(std) - 0.5 * float(np.log(2 * np.pi))

    def _log_tail(self, edge: Array, upper: Array) -> Array:
        """The chance of a draw above `edge` where `upper` holds, and elsewhere of one below it."""
        z = (edge - floats(self.mean)) / floats(self.std)
        return jnp.where(floats(self.std) > 0, log_ndtr(jnp.where(upper, -z, z)), np.nan)

    def sample(self, *, seed: Array) -> Array:
        return self.from_noise(jax.random.normal(seed, self.mean.shape))

    def from_noise(self, noise: Array) -> Array:
        return self.mean + self.std * noise


@_pytree
@dataclass(frozen=True)
class ClippedGaussian(Gaussian):
    """A `Gaussian` whose actions are clipped, as in PPO. One logged on a bound has the chance of that whole tail.

    Args:
        mean, std: before the clip.
        low, high: the range of the action. One logged outside it was not yet clipped, and has its density.

    >>> print(np.exp(ope.ClippedGaussian(np.ones((1, 1)), 1.0).log_prob(np.ones((1, 1)))).round(2))
    [0.5]
    """

    low: chex.Numeric = -1.0
    high: chex.Numeric = 1.0

    def log_prob(self, actions: Array) -> Array:
        x = floats(actions).reshape(self.mean.shape)
        top, bottom = x == floats(self.high), x == floats(self.low)
        return per_step(jnp.where(top | bottom, self._log_tail(x, top), self._log_density(x)))

    def from_noise(self, noise: Array) -> Array:
        return jnp.clip(super().from_noise(noise), floats(self.low), floats(self.high))


@_pytree
@dataclass(frozen=True)
class TanhGaussian(Gaussian):
    """A `Gaussian` squashed by tanh, as in SAC. An action that has saturated has the chance of that whole tail.

    Args:
        mean, std: before the squash.
        low, high: the range of the action.

    >>> print(ope.TanhGaussian(np.zeros((1, 1)), 1.0, low=0, high=2).log_prob(np.array([[3.0]])))
    [-inf]
    """

    low: chex.Numeric = -1.0
    high: chex.Numeric = 1.0

    def log_prob(self, actions: Array) -> Array:
        half = (floats(self.high) - floats(self.low)) / 2
        unit = (actions.reshape(self.mean.shape) - floats(self.low)) / half - 1
        inside = jnp.clip(unit, -TANH_EDGE, TANH_EDGE)
        stretch = jnp.log(half) + jnp.log1p(inside) + jnp.log1p(-inside)
        before = jnp.arctanh(inside)
        logp = jnp.where(
            jnp.abs(unit) < TANH_EDGE, self._log_density(before) - stretch, self._log_tail(before, unit > 0)
        )
        return per_step(jnp.where(jnp.abs(unit) > 2 - TANH_EDGE, -jnp.inf, logp))

    def from_noise(self, noise: Array) -> Array:
        low, high = floats(self.low), floats(self.high)
        return low + (high - low) * (jnp.tanh(super().from_noise(noise)) + 1) / 2


@_pytree
@dataclass(frozen=True)
class Deterministic:
    """Exactly one action.

    Args:
        action: [B, ...] integers for discrete actions, floats for continuous ones.
        bandwidth: a continuous action has no density, so its weights come from a Gaussian kernel around it, of
            this standard deviation. None: chosen from the log.

    >>> print(ope.Deterministic(np.array([0, 1])).log_prob(np.array([0, 0])))
    [  0. -inf]
    """

    action: Array
    bandwidth: chex.Numeric | None = None

    @property
    def smoothed(self) -> bool:
        return bool(jnp.issubdtype(self.action.dtype, jnp.floating))

    def log_prob(self, actions: Array) -> Array:
        if self.smoothed:
            return Gaussian(self.action, cast(Array, self.bandwidth)).log_prob(actions)
        return per_step(jnp.where(actions.reshape(self.action.shape) == self.action, 0.0, -jnp.inf))

    def sample(self, *, seed: Array) -> Array:
        return self.action


@dataclass(frozen=True)
class Foreign:
    """Another library's distribution, with distrax's `log_prob(actions)` and `sample(seed=key)`."""

    inner: Any

    def log_prob(self, actions: Array) -> Array:
        if hasattr(self.inner, "batch_shape") and hasattr(self.inner, "event_shape"):
            # Any other shape would be broadcast, and each step scored against all the others' actions.
            shape = (*self.inner.batch_shape, *self.inner.event_shape)
            if shape[:1] == actions.shape[:1] and math.prod(shape) == actions.size:
                actions = actions.reshape(shape)
            elif math.prod(shape) * len(actions) != actions.size:
                raise InputError(
                    f"its distribution is over shape {shape}, but the logged actions have {actions.shape}."
                )
            else:
                actions = actions.reshape(len(actions), *shape)
        logp = self.inner.log_prob(actions)
        if jnp.shape(logp) not in (actions.shape[:1], actions.shape):
            raise InputError(
                f"its log_prob has shape {jnp.shape(logp)} for actions of shape {actions.shape}."
            )
        return per_step(floats(logp))

    def sample(self, *, seed: Array) -> Array:
        try:
            named = (
                "key" if "key" in inspect.signature(self.inner.sample).parameters else "seed"
            )  # as in NumPyro
            return self.inner.sample(**{named: seed})
        except (AttributeError, TypeError) as error:
            name = type(self.inner).__name__
            raise InputError(f"Fitting Q needs {name}.sample(seed=key); or pass q=None. {error}") from error


Distribution: TypeAlias = Categorical | Greedy | Gaussian | Deterministic


def stacked_logits(logits: Array | Sequence[Array]) -> Array:
    """One array, in at least single precision, with unequal choices padded by impossible actions."""
    if not isinstance(logits, Sequence):
        return floats(logits)
    size = max(part.shape[-1] for part in logits)
    padded = [jnp.pad(floats(x), ((0, 0), (0, size - x.shape[-1])), constant_values=-np.inf) for x in logits]
    return jnp.stack(padded, 1)


def floats(x: chex.Numeric) -> Array:
    x = jnp.asarray(x)
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def per_step(logp: Array) -> Array:
    """[B, ...] to [B]: the parts of an action are independent."""
    return logp.reshape(len(logp), -1).sum(1)


def in_full(output: Any, lead: tuple[int | None, ...]) -> Any:
    """With arrays that all start with the axes `lead`. Settings, such as `std`, are broadcast."""

    def checked(x: Any) -> Array:
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        require_shape(
            "its array", x, (*lead, ...), f"[{', '.join(str(n or 'candidates') for n in lead)}, ...]"
        )
        return x

    if not isinstance(output, Gaussian | Deterministic):
        return jax.tree.map(checked, output)
    (name, first), *settings = vars(output).items()
    full: dict[str, Any] = {name: (first := checked(first))}
    for name, x in settings:
        try:
            full[name] = x if x is None else namespace(x).broadcast_to(x, first.shape)
        except ValueError:
            raise InputError(
                f"its {name} has shape {np.shape(x)}, which does not broadcast to {first.shape}."
            ) from None
    return type(output)(**full)
