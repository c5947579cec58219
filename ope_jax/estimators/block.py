"""A block of episodes made ready for the kernel, and one candidate's view of it."""

from functools import cached_property, partial
from typing import NamedTuple, cast

from ope_jax.candidates.scores import Scores
from ope_jax.core.arrays import Array, log, namespace
from ope_jax.core.errors import InputError
from ope_jax.estimators.log_weights import INFINITE, ZERO, log_discounts, prefix_sum
from ope_jax.estimators.memory_layout import along, by_step, lay


class PaddedLog(NamedTuple):
    """What the kernel needs of N episodes, in one float type. Padding may hold anything."""

    rewards: Array  # [N, H]
    behavior_logp: Array | None  # [N, H]
    lengths: Array  # [N]; 0 marks a row that is not there
    weights: Array  # [N]
    gamma: Array
    censored: Array | None = None  # [N] see `core.endings`
    logging_rate: Array | None = None  # [H]
    clusters: Array | None = None  # [N] in [0, N)


class Block:
    """The work that all candidates share. Made outside the loop over them, so that it is done once."""

    def __init__(self, rows: PaddedLog) -> None:
        xp = self.xp = namespace(rows)
        self.rows = rows
        self.width = rows.rewards.shape[1]
        self.steps = xp.arange(self.width, dtype="int32")
        self.lay = partial(lay, flipped=by_step(rows.rewards))
        self.laid_rewards = xp.where(self.laid_real(), self.lay(rows.rewards), 0)
        self.discounts = xp.exp(log_discounts(rows.gamma, self.width))
        self.returns = along(self.rewards, self.discounts) if self.width > 1 else self.rewards[:, 0]
        self.row_weights = xp.where(rows.lengths > 0, rows.weights, 0)
        self.log_row_weights = xp.maximum(log(self.row_weights), ZERO)
        if rows.behavior_logp is not None:
            # All of a step's log ratio but log pi, in one array: each costs a pass for every candidate.
            behavior = xp.where(self.real, xp.maximum(rows.behavior_logp, -INFINITE), 0)
            self.laid_offset = self.lay(self.log_ratio_of_log() - behavior)

    @property
    def real(self) -> Array:
        """[N, H]. Not stored: a comparison fused into each use is cheaper than reading a mask."""
        return self.steps < self.rows.lengths[:, None]

    @property
    def rewards(self) -> Array:
        """[N, H], 0 on padding."""
        return self.lay(self.laid_rewards)

    def laid_real(self, ahead: int = 0) -> Array:
        """Whether the step so many `ahead` is real."""
        return self.lay(self.steps[None] + ahead) < self.lay(self.rows.lengths[:, None])

    def total(self, values: Array) -> Array:
        """[..., N] summed over the rows, by their weights."""
        return self.xp.where(self.rows.lengths > 0, values, 0) @ self.row_weights

    def log_ratio_of_log(self) -> Array:
        """[N, H] the part of each step's log ratio that is the log's doing: row weights and censoring."""
        xp, rows = self.xp, self.rows
        part = xp.where(self.steps == 0, self.log_row_weights[:, None], 0)
        if rows.censored is None:
            return part
        cut = rows.censored[:, None] & (self.steps == rows.lengths[:, None])
        return part + xp.where(self.real, -xp.log(rows.logging_rate), xp.where(cut, ZERO, 0))

    @property
    def log_logged_weights(self) -> Array:
        """[N] the last log weight of the logging policy itself."""
        return self.log_row_weights if self.rows.censored is None else self.log_ratio_of_log().sum(1)


class View:
    """One candidate on one block: the [N, H] quantities from which estimators are made.

    `xp` is NumPy or `jax.numpy`, whichever the arrays are; use it for all arithmetic.
    """

    def __init__(self, block: Block, scores: Scores) -> None:
        self.block, self.scores, self.xp = block, scores, block.xp

    @property
    def log_ratio(self) -> Array:
        """log(pi / mu), 0 on padding; about ZERO where pi = 0, and INFINITE where only mu = 0."""
        xp, logp = self.xp, self.scores.logp
        difference = xp.where(logp <= ZERO, ZERO, xp.maximum(logp, ZERO) - self.block.rows.behavior_logp)
        return xp.minimum(xp.where(self.block.real, difference, 0), INFINITE)

    @cached_property
    def log_weight(self) -> Array:
        """[N, >= H] log w_t, row weight included. An ended episode keeps its last weight."""
        xp, block = self.xp, self.block
        logp = xp.where(block.laid_real(), block.lay(self.scores.logp), 0)
        return prefix_sum(block.lay(xp.maximum(logp + block.laid_offset, ZERO)))

    @cached_property
    def rewards(self) -> Array:
        """r_t, with the value of what follows added to the last step for the continuing value."""
        block, after = self.block, self.scores.v_end
        if after is None:
            return block.rewards
        last = block.steps + 1 == block.rows.lengths[:, None]
        return block.rewards + self.xp.where(last, block.rows.gamma * after[:, None], 0)

    @cached_property
    def returns(self) -> Array:
        """[N] G."""
        return self.block.returns if self.scores.v_end is None else along(self.rewards, self.block.discounts)

    @property
    def start_values(self) -> Array:
        """[N] V(s_0)."""
        return self.xp.where(self.block.rows.lengths > 0, self._values[:, 0], 0)

    @property
    def _values(self) -> Array:
        if self.scores.v is None:
            raise InputError('An estimator that reads the Q-model needs one: add "q" to its needs.')
        return self.scores.v

    @cached_property
    def residuals(self) -> Array:
        """r_t + gamma V(s_t+1) - Q(s_t, a_t), with V = 0 after the end."""
        xp, block, rows = self.xp, self.block, self.block.rows
        lay, following = block.lay, xp.pad(self._values[:, 1:], ((0, 0), (0, 1)))
        v_next = xp.where(block.laid_real(1), lay(following), 0)
        if rows.logging_rate is not None:
            # A censored episode shows no next state, so the others stand in for it.
            v_next = v_next / lay(xp.roll(rows.logging_rate, -1)[None])
        return lay(
            lay(self.rewards)
            + rows.gamma * v_next
            - xp.where(block.laid_real(), lay(cast(Array, self.scores.q)), 0)
        )
