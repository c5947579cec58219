"""How good estimates were, for those who know the true values."""

import numpy as np
from numpy.typing import ArrayLike

from ope_jax.core.errors import InputError


def accuracy(
    values: ArrayLike, truth: ArrayLike, *, top: int = 3, baseline: float | None = None
) -> dict[str, float]:
    """Error, ranking and the risk of deploying the `top` candidates by `values`.

    Candidates whose value is NaN are never picked and are left out of the errors, but can still be the true
    best.

    Args:
        values, truth: [K] the estimates, and the true values.
        top: how many are deployed.
        baseline: the logging policy's true value. It adds the share of the top that are worse than that, and their
            Sharpe ratio: (best of the top - baseline) / their standard deviation.

    >>> ope.accuracy([1.0, 3.0, 2.0], [1.0, 2.0, 2.5], top=1)["regret"]
    0.5
    """
    values, truth = np.asarray(values, float), np.asarray(truth, float)
    if values.ndim != 1 or values.shape != truth.shape:
        raise InputError(f"values and truth have shapes {values.shape} and {truth.shape}; expected [K] each.")
    known = np.isfinite(values)
    if top < 1 or not known.any() or not np.isfinite(truth).all():
        raise InputError("accuracy needs top >= 1, finite true values, and at least one finite estimate.")
    best, values, truth = truth.max(), values[known], truth[known]
    picked = truth[np.argsort(-values, kind="stable")[:top]]
    ranks = _centred_ranks(values), _centred_ranks(truth)
    with np.errstate(invalid="ignore", divide="ignore"):
        found = {
            "rmse": np.sqrt(np.mean((values - truth) ** 2)),
            "bias": np.mean(values - truth),
            "rank_correlation": ranks[0] @ ranks[1] / np.linalg.norm(ranks[0]) / np.linalg.norm(ranks[1]),
            "regret": best - picked[0],
            "top_regret": best - picked.max(),
            "top_mean": picked.mean(),
            "top_worst": picked.min(),
            "top_std": picked.std(),
        }
        if baseline is not None:
            found["top_unsafe"] = np.mean(picked < baseline)
            found["top_sharpe"] = (picked.max() - baseline) / picked.std()
    return {name: float(value) for name, value in found.items()}


def _centred_ranks(x: np.ndarray) -> np.ndarray:
    """Ties share their mean rank, as in Spearman's correlation."""
    ordered = np.sort(x)
    return (np.searchsorted(ordered, x) + np.searchsorted(ordered, x, "right") - len(x)) / 2
