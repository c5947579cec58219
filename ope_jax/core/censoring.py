"""Episodes that the logger left unfinished.

Dropping them favours short episodes, and counting them as finished loses reward. Instead the logger is
treated as part of the behaviour policy: before each step it stops with some chance, and a candidate never
does. That is one more factor in the importance ratio (Kaplan-Meier weighting), so every estimator still
estimates the value of whole episodes, provided the logger stops regardless of what happens in them.
"""

from ope_jax.core.arrays import Array, divide, namespace, sum_by

# Any sample misses a tail as large as a few of its episodes, so that much may run past the log unseen.
UNSEEN_EPISODES = 5
UNSEEN_SHARES = 0.01, 0.25


def is_censored(lengths: Array, unfinished: Array, longest: Array) -> Array:
    """[N]. Nothing is known past the longest episode, so that length serves as the time limit."""
    return unfinished & (lengths > 0) & (lengths < longest)


def count_ends(lengths: Array, unfinished: Array, weights: Array, width: int) -> Array:
    """[2, width + 1] the weight of the episodes of each length: all of them, then the unfinished ones."""
    xp = namespace(lengths, unfinished, weights)
    weights = xp.where(lengths > 0, weights, 0)
    return xp.stack([sum_by(lengths, weights, width + 1), sum_by(lengths, weights * unfinished, width + 1)])


def logging_rate(ends: Array) -> Array:
    """[width] the chance that the logger records step t of an episode still running, from `count_ends`."""
    xp = namespace(ends)
    logged = xp.cumsum(ends[0, :0:-1])[::-1]
    return xp.where(logged > 0, divide(logged, logged + ends[1, :-1]), 1)


def outrunning(ends: Array) -> tuple[Array, Array]:
    """The share of all episodes that would run past the longest logged one, and its length."""
    xp = namespace(ends)
    longest = xp.where(ends[0] > 0, xp.arange(ends.shape[1]), 0).max()
    return divide(ends[1, longest], xp.prod(logging_rate(ends)) * ends[0].sum()), longest


def too_many_unseen(share: Array, episodes: Array) -> Array:
    return share > namespace(share, episodes).clip(UNSEEN_EPISODES / episodes, *UNSEEN_SHARES)
