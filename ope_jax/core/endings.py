"""How episodes end: in a terminal state, at a time limit, or because the logger stopped.

Dropping unfinished episodes favours short ones, and counting them as finished loses reward. Instead the logger is
treated as part of the behaviour policy: before each step it stops with some chance, and a candidate never
does. That is one more factor in the importance ratio (Kaplan-Meier weighting), so every estimator still
estimates the value of whole episodes, provided the logger stops regardless of what happens in them.
"""

from typing import NamedTuple

import chex
import jax
import numpy as np

from ope_jax.core.arrays import Array, constant, divide, namespace, sum_by
from ope_jax.core.episodes import Fields

# Any sample misses a tail as large as a few of its episodes, so that much may run past the log unseen.
UNSEEN_EPISODES = 5
UNSEEN_SHARES = 0.01, 0.25
TIED_EPISODES, TIED_BY_CHANCE = 10, 1e-3  # either marks the greatest length as a time limit


class Endings(NamedTuple):
    """[W + 1] each: the episodes of each length. All but the first are sums of row weights."""

    episodes: Array
    weight: Array
    stopped: Array  # those that could have gone on
    unfinished: Array  # those that were not at a time limit either

    @classmethod
    def of(cls, log: Fields, width: int) -> "Endings":
        """For lengths in [0, `width`]; a row of length 0 is not there."""
        xp, present = namespace(log.lengths, log.stopped, log.weights), log.lengths > 0
        weights = xp.where(present, 1.0 if log.weights is None else constant(log.weights), 0)
        flagged = [
            xp.zeros_like(weights) if x is None else weights * x for x in (log.stopped, log.unfinished)
        ]
        return cls(*(sum_by(log.lengths, x, width + 1) for x in (present.astype(int), weights, *flagged)))

    def merge(self, other: "Endings") -> "Endings":
        xp, size = namespace(self, other), max(len(self.weight), len(other.weight))
        return jax.tree.map(lambda *both: sum(xp.pad(x, (0, size - len(x))) for x in both), self, other)

    @property
    def longest(self) -> Array:
        xp = namespace(self)
        return xp.where(self.episodes > 0, xp.arange(len(self.episodes)), 0).max()

    @property
    def censored_share(self) -> Array:
        """A time limit has one length, so any episode that was stopped short of the longest was cut."""
        short = namespace(self).arange(len(self.stopped)) < self.longest
        return divide((self.stopped * short).sum(), self.weight.sum())

    @property
    def logging_rate(self) -> Array:
        """[W] the chance that the logger records step t of an episode still running."""
        xp = namespace(self)
        logged = xp.cumsum(self.weight[:0:-1])[::-1]
        return xp.where(logged > 0, divide(logged, logged + self.stopped[:-1]), 1)

    def uncensored(self) -> "Endings":
        """With the weight of the censored episodes handed on to those that were stopped at the greatest length."""
        xp = namespace(self)
        factor = (xp.arange(len(self.weight)) == self.longest) / xp.prod(self.logging_rate)
        return self._replace(stopped=self.stopped * factor, unfinished=self.unfinished * factor)

    def outrunning(self, gamma: chex.Numeric = 1.0) -> Array:
        """The share of episodes that run past the longest logged; 0 if, after discounting, too few to matter."""
        share = divide(self.uncensored().unfinished.sum(), self.weight.sum())
        unseen = namespace(self).clip(divide(UNSEEN_EPISODES, self.episodes.sum()), *UNSEEN_SHARES)
        return share * (share * gamma**self.longest > unseen)

    def shows_time_limit(self) -> bool:
        """Whether the longest episodes were stopped: flagged so, or too many end together to be chance."""
        tied, count = self.episodes[self.longest], self.episodes.sum()
        hazard = (count - tied) / max(self.episodes @ np.arange(len(self.episodes)) - tied, 1)
        by_ties = tied >= min(TIED_EPISODES, count) or hazard ** (tied - 1) < TIED_BY_CHANCE
        return bool(self.stopped[self.longest] or by_ties)


def is_censored(lengths: Array, stopped: Array, longest: Array | int) -> Array:
    """[N] the episodes that `Endings.censored_share` counts."""
    return stopped & (lengths > 0) & (lengths < longest)
