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


def is_censored(lengths: Array, stopped: Array, longest: Array) -> Array:
    """[N]. A time limit has one length, so any episode that was stopped short of the longest was cut."""
    return stopped & (lengths > 0) & (lengths < longest)


def count_ends(lengths: Array, stopped: Array, unfinished: Array, weights: Array, width: int) -> Array:
    """[3, width + 1] the weight of the episodes of each length: all, the stopped, and the unfinished."""
    xp = namespace(lengths, stopped, weights)
    weights = xp.where(lengths > 0, weights, 0)
    return xp.stack(
        [sum_by(lengths, x, width + 1) for x in (weights, weights * stopped, weights * unfinished)]
    )


def logging_rate(ends: Array) -> Array:
    """[width] the chance that the logger records step t of an episode still running, from `count_ends`."""
    xp = namespace(ends)
    logged = xp.cumsum(ends[0, :0:-1])[::-1]
    return xp.where(logged > 0, divide(logged, logged + ends[1, :-1]), 1)


def outrunning(ends: Array) -> tuple[Array, Array]:
    """The share of all episodes that would run past the longest logged one, and its length."""
    xp = namespace(ends)
    longest = xp.where(ends[0] > 0, xp.arange(ends.shape[1]), 0).max()
    return divide(ends[2, longest], xp.prod(logging_rate(ends)) * ends[0].sum()), longest


def cut_short(ends: Array, gamma: Array, episodes: Array) -> tuple[Array, Array]:
    """`outrunning`, with a share of 0 if, after discounting, it is small enough to overlook."""
    share, longest = outrunning(ends)
    return share * too_many_unseen(share * gamma**longest, episodes), longest


def too_many_unseen(share: Array, episodes: Array) -> Array:
    return share > namespace(share, episodes).clip(UNSEEN_EPISODES / episodes, *UNSEEN_SHARES)
