"""What the rules that choose among estimators share.

A blend lists its components from the most biased to the least, then any mean weights. Those get no
share, but tell how far the standard error of a component that uses those weights can be believed.
"""

from ope_jax.core.arrays import Array, divide, namespace

COLLAPSE = 8.0  # the effective sample size at which a standard error is taken to be half the true one
MIN_SIZE = 1e-3


def variance_inflation(mean_weight: Array, variance: Array) -> Array:
    """A factor, at least 1, for a variance measured under these weights.

    An episode that holds most of a normalised weight is its own mean and shows no spread, so the standard
    error shrinks just where the error is largest. mean^2 / variance is about the effective sample size.
    """
    xp = namespace(mean_weight)
    inverse_size = xp.minimum(divide(variance, mean_weight**2), 1 / MIN_SIZE)
    return (1 + COLLAPSE * xp.where(mean_weight**2 > 0, inverse_size, 1 / MIN_SIZE)) ** 2


def gap_variances(covariance: Array) -> Array:
    """[R, R] the variance of the difference between each two components."""
    xp = namespace(covariance)
    own = xp.diagonal(covariance)
    return xp.maximum(own[:, None] + own - 2 * covariance, 0)


def only(index: Array, like: Array) -> Array:
    """Shares that give everything to one component."""
    return (namespace(like).arange(len(like)) == index).astype(like.dtype)
