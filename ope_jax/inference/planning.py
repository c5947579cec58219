"""About how many more episodes would settle a question, where the log can honestly say."""

import numpy as np

from ope_jax.inference.intervals import normal_quantile
from ope_jax.inference.rules import CAUTION_DF, RELIABLE_DF

POWER_QUANTILE = 0.8416  # an 80% chance of success


def episodes_to_reliable(episodes: int, df: float) -> int | None:
    """Degrees of freedom grow at most in proportion to the log, so this is a least figure.

    None for an unreliable estimate: its tail is unseen, and more data mostly brings larger weights.
    """
    return _round(episodes * (RELIABLE_DF / df - 1)) if CAUTION_DF <= df < RELIABLE_DF else None


def episodes_to_separate(episodes: int, difference: float, stderr: float, confidence: float) -> int | None:
    """If the difference is as large as it looks. None when it is within a standard error of nothing."""
    z = normal_quantile(confidence)
    if not abs(difference) > stderr:
        return None
    return _round(max(1, episodes * (((z + POWER_QUANTILE) * stderr / difference) ** 2 - 1)))


def _round(count: float) -> int:
    """Up, to two figures."""
    unit = 10 ** max(0, int(np.log10(max(count, 1))) - 1)
    return int(np.ceil(count / unit)) * unit
