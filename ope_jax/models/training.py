"""The user's settings for fitted networks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.errors import InputError

if TYPE_CHECKING:
    import flax.linen
    import optax


@dataclass(frozen=True)
class Training:
    """How to fit a model of Q or of the logging policy.

    Args:
        network: a flax linen module, or a pair `(init, apply)`, from standardised inputs [B, D] to hidden
            features [B, W]. Linear heads are added to it. None: two layers of 64.
        optimizer: an optax optimiser. Its updates are scaled down to 0 at the end. None: Adam.
        max_updates: stop here, converged or not.

    >>> import optax
    >>> training = ope.Training(optimizer=optax.adamw(1e-3), max_updates=100_000)
    """

    network: "flax.linen.Module | tuple[Callable[..., PyTree], Callable[..., Array]] | None" = None
    optimizer: "optax.GradientTransformation | None" = None
    max_updates: int = 30_000

    def __post_init__(self) -> None:
        if (
            isinstance(self.max_updates, bool)
            or not isinstance(self.max_updates, int)
            or self.max_updates < 1
        ):
            raise InputError(f"max_updates is {self.max_updates!r}: it is a whole number, at least 1.")
        pair = isinstance(self.network, tuple) and len(self.network) == 2 and all(map(callable, self.network))
        if not (self.network is None or pair or hasattr(self.network, "init")):
            raise InputError("network must be a flax linen module or a pair of functions (init, apply).")
        if not (self.optimizer is None or hasattr(self.optimizer, "update")):
            raise InputError("optimizer must be an optax optimiser, such as optax.adam(1e-3).")
