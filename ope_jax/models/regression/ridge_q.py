"""Q for logs of one step, where it is the mean reward and serves all candidates: kernel ridge regression.

It is solved in closed form on NumPy, so nothing is compiled. Six models are added in turn, from a line for all
actions to a curve for each. Each takes its penalty by marginal likelihood, and stays only if it helps held-out rows.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.candidates.batch import Batch
from ope_jax.candidates.scores import broken_finding, is_broken
from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.blockwise import blockwise, take_rows
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Finding
from ope_jax.core.steps import Steps
from ope_jax.models.cross_fitting import can_fold, fitting_rows
from ope_jax.models.features import StateCoder, input_width
from ope_jax.models.interface import CrossFitting, Fitted, Remarks, Task
from ope_jax.models.regression.expansion import Expansion

FOLDS = 5
CURVES, ROWS_A_CURVE = (48, 256), 16  # features beyond the linear ones
PENALTIES = np.logspace(-3, 5, 25)
RARITY, RAREST = (
    0.5,
    5.0,
)  # a power of the propensity, and the log of the most that it may fall below the usual
FAVOUR = 2.0
MOST_INPUTS = 1500


class Stage(NamedTuple):
    width: int  # it uses so many of the first features
    pooled: bool  # one model for all actions


@dataclass(frozen=True)
class Design:
    """All of a fit that does not depend on the rewards."""

    coder: StateCoder
    expansion: Expansion
    rows: np.ndarray  # by fold and action
    cuts: np.ndarray  # where each pair begins and ends
    features: np.ndarray  # [rows, M] times the root of the row's weight
    roots: np.ndarray  # [rows]
    broken: tuple[Finding, ...]  # of the candidates that gave no number

    @classmethod
    def of(cls, batch: Batch, choices: int, extra: int, seed: int) -> "Design":
        steps = batch.steps
        rows = fitting_rows(steps, 2 * (input_width(steps.observations) + extra) + batch.count, seed)
        coder = StateCoder.fit(take_rows(steps.observations, rows), np.zeros((1, 0), np.float32))
        inputs = coder(take_rows(steps.observations, rows), 0 * rows)
        expansion = Expansion.fit(inputs, extra)
        cell = steps.folds(FOLDS, seed)[rows] * choices + np.asarray(steps.actions, int)[rows]
        order = np.argsort(cell, kind="stable")
        roots = np.sqrt(_importance(steps)[rows[order]], dtype=np.float32)
        logp = np.asarray(batch.take(rows).scores.logp)
        broken = [
            broken_finding(steps.take(rows), k, bad) for k, bad in enumerate(is_broken(logp)) if bad.any()
        ]
        features = np.column_stack(
            [_favour(np.exp(logp))[order], expansion(inputs[order]) @ expansion.mixing]
        )
        features *= roots[:, None]
        cuts = np.searchsorted(cell[order], np.arange(FOLDS * choices + 1))
        return cls(coder, expansion, rows[order], cuts, features, roots, tuple(broken))

    def products(self, right: np.ndarray) -> np.ndarray:
        """[folds, A, M, ...] of the features with `right`."""
        spans = map(slice, self.cuts[:-1], self.cuts[1:])
        found = np.array([self.features[at].T @ right[at] for at in spans], float)
        return found.reshape(FOLDS, -1, *found.shape[1:])

    @cached_property
    def grams(self) -> np.ndarray:
        return self.products(self.features)

    @cached_property
    def others(self) -> np.ndarray:
        return _others(self.grams)

    @cached_property
    def spectra(self) -> dict[Stage, Any]:
        linear, whole = 2 + self.coder.width, self.features.shape[1]
        stages = (Stage(width, pooled) for width in (2, linear, whole) for pooled in (True, False))
        return {each: np.linalg.eigh(_part(self.others[-1:], each)[0]) for each in stages}


def _favour(probs: Array) -> np.ndarray:
    """The candidates' mean probability of an action, as a feature: they often come of models that know the rewards."""
    return FAVOUR * np.nan_to_num(np.asarray(probs, np.float32)).mean(0)


def _importance(steps: Steps) -> np.ndarray:
    """[T] with mean 1. An error counts for more where the action was rare, since the estimate weights it up there."""
    logp = np.zeros(len(steps.rewards)) if steps.behavior_logp is None else steps.behavior_logp
    weights = steps.step_weights * np.exp(-RARITY * logp.clip(np.median(logp) - RAREST, 0))
    return weights / weights.mean()


def _others(held: np.ndarray) -> np.ndarray:
    """[folds + 1, ...] sums over all but each fold, and then over all."""
    total = held.sum(0, keepdims=True)
    return np.concatenate([total - held, total])


def _part(sums: np.ndarray, stage: Stage) -> np.ndarray:
    own = sums[:, :, : stage.width, : stage.width]
    return own.sum(1, keepdims=True) if stage.pooled else own


def _solve(design: Design, rewards: np.ndarray) -> np.ndarray:
    """[folds, A, M] the weights fitted without each fold, for rewards of mean 0 and variance 1."""
    targets = (rewards * design.roots).astype(np.float32)[:, None]
    held = design.products(targets)
    fitting, weights = _others(held), np.zeros((FOLDS + 1, *held.shape[1:]))

    def gain(weights: np.ndarray, grams: np.ndarray, products: np.ndarray) -> float:
        return float((weights * (2 * products - grams @ weights)).sum())

    for stage, (values, vectors) in design.spectra.items():
        left = _part(fitting - design.others @ weights, stage)
        error = (targets**2).sum(dtype=float) - gain(weights[-1], design.others[-1], fitting[-1])
        penalty = _likeliest(values.clip(0).ravel(), (vectors.mT @ left[-1]).ravel(), error, len(targets))
        more = weights.copy()
        more[:, :, : stage.width] += np.linalg.solve(
            _part(design.others, stage) + penalty * np.eye(stage.width), left
        )
        if gain(more[:-1], design.grams, held) > gain(weights[:-1], design.grams, held):
            weights = more
    return weights[:-1, ..., 0]


def _likeliest(values: np.ndarray, products: np.ndarray, error: float, rows: int) -> float:
    """The penalty, from a Gram matrix's eigenvalues and the residuals' products with its eigenvectors."""
    left = np.maximum(error - (products**2 / (values + PENALTIES[:, None])).sum(1), 1e-6 * rows)
    return float(PENALTIES[np.argmin(rows * np.log(left) + np.log1p(values / PENALTIES[:, None]).sum(1))])


@dataclass(frozen=True)
class RidgeQLearner(CrossFitting):
    # The last design, with the observations that it is for: several metrics of one log share it.
    last: list[tuple[PyTree, Design]] = field(default_factory=list)

    def fit(self, batch: Batch, task: Task) -> Fitted | None:
        steps, choices = batch.steps, batch.scoring.choices
        single = (
            choices
            and np.asarray(steps.actions).ndim == 1
            and steps.lengths.max() == 1
            and not task.continuing
        )
        if not (choices and single and can_fold(steps, task.seed)):
            return None
        inputs, room = input_width(steps.observations), int((budgets.GRAM_CELLS / FOLDS / choices) ** 0.5)
        if inputs + CURVES[0] > min(room, MOST_INPUTS) or any(
            x.ndim > 2 for x in jax.tree.leaves(steps.observations)
        ):
            return None
        if not (self.last and self.last[0][0] is steps.observations):
            extra = min(int(np.clip(len(steps.rewards) // ROWS_A_CURVE, *CURVES)), room - inputs)
            self.last[:] = [(steps.observations, Design.of(batch, choices, extra, task.seed))]
        design = self.last[0][1]
        rewards, fold = steps.rewards[design.rows].astype(float), steps.folds(FOLDS, task.seed)[design.rows]
        mean, spread = rewards.mean(), rewards.std() or 1.0
        weights = spread * _solve(design, (rewards - mean) / spread)
        weights = np.concatenate([weights[..., :1], weights[..., 1:] @ design.expansion.mixing.T], -1)
        ranges = np.array(
            [
                (rewards.min(where=fold != f, initial=mean), rewards.max(where=fold != f, initial=mean))
                for f in range(FOLDS)
            ]
        )
        note = f"Q was fitted by kernel ridge regression, cross-fitted on {len(rewards):,} rows."
        return RidgeQ(
            design.coder,
            design.expansion,
            weights.astype(np.float32),
            mean,
            ranges,
            task.seed,
            Remarks(design.broken, (note,)),
        )


@dataclass(frozen=True, repr=False)
class RidgeQ:
    coder: StateCoder
    expansion: Expansion
    weights: np.ndarray  # [folds, A, features]
    mean: float
    ranges: np.ndarray  # [folds, 2] of the rewards that each was fitted on
    seed: int
    remarks: Remarks

    def annotate(self, batch: Batch) -> Batch:
        steps, basis = batch.steps, ActionBasis(self.weights.shape[1], np.zeros((4, 1)))
        if batch.scoring.choices != basis.choices or steps.lengths.max() > 1:
            raise InputError("Q was fitted for another action space, or for episodes of one step.")

        def in_block(fold: int, at: np.ndarray) -> PyTree:
            choices = batch.choose(at, basis)
            features = self.expansion(self.coder(take_rows(steps.observations, at), 0 * at))
            probs, weights = np.asarray(choices.expected)[..., 1:], self.weights[fold].T
            table = (self.mean + _favour(probs) * weights[0] + features @ weights[1:]).clip(
                *self.ranges[fold]
            )
            q = table[np.arange(len(at)), np.asarray(steps.actions)[at].astype(int)]
            v = np.einsum("kba,ba->kb", probs, table)
            return choices._replace(expected=None), q[None], v

        fold = steps.folds(FOLDS, self.seed)
        folds = [np.flatnonzero(fold == index) for index in range(FOLDS)]
        size = batch.block_size(basis)
        size = size if batch.candidates.compiled else min(size, max(map(len, folds)))
        choices, q, v = blockwise(in_block, folds, size, len(fold), batch.score_type)
        return replace(batch, annotated=batch.scores_of(choices)).with_values(q[0], v)
