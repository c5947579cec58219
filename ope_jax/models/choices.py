"""What candidates do at flat logged steps, worked out in blocks of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ope_jax.candidates.bare_arrays import refuse_ambiguous
from ope_jax.candidates.outputs import (
    Kind,
    Situations,
    block_size,
    describe,
    distribution,
    kernel_bandwidth,
    uncovered_mass,
)
from ope_jax.candidates.policies import Policies, Policy, map_policies
from ope_jax.candidates.score import action_probs, check_candidate_shapes, chosen_probs, uncovered_probs
from ope_jax.candidates.scores import ActionProbs, Scores, Tabular, map_logged
from ope_jax.core.arrays import Array, log
from ope_jax.core.checks import ROUNDING, require, require_distributions, require_indices, step_place
from ope_jax.core.steps import Steps
from ope_jax.models.features import ActionBasis
from ope_jax.models.logged import count_choices, take_actions, take_rows

DOUBLE_CELLS = 2**22  # more scores than this are held in the device's precision, to halve their memory


class Choices(NamedTuple):
    """K candidates at B steps."""

    logp: Array  # [K, B] of the logged action
    uncovered: Array | None  # [K, B]
    expected: Array | None  # [K, B, F] mean features of the candidate's action


class Gathered:
    """Blocks of `Choices`, put back in the order of the steps."""

    def __init__(self, steps: Steps, count: int) -> None:
        self.starts = steps.starts
        shape = (count, len(steps.rewards))
        small = count * len(steps.rewards) <= DOUBLE_CELLS
        self.logp = np.empty(shape, float if small else jax.dtypes.canonicalize_dtype(float))
        self.missed: np.ndarray | None = None

    def add(self, at: np.ndarray, choices: Choices) -> None:
        self.logp[:, at] = choices.logp[:, : len(at)]
        if choices.uncovered is not None:
            self.missed = np.empty_like(self.logp) if self.missed is None else self.missed
            self.missed[:, at] = choices.uncovered[:, : len(at)]

    def scores(self) -> Scores:
        if self.missed is None:
            return Scores(self.logp)
        return Scores(self.logp, uncovered=1 - np.multiply.reduceat(1 - self.missed, self.starts, 1))


@dataclass(frozen=True)
class Chooser:
    """What is settled once about the candidates, so that every batch is scored alike."""

    kinds: list[Kind]
    choices: int | None  # None: continuous actions
    bandwidth: np.ndarray | None = None
    seed: int = 0

    @classmethod
    def of(cls, steps: Steps, candidates: Any, seed: int) -> "Chooser":
        if not isinstance(candidates, Policies):
            check_candidate_shapes(steps, candidates)
            count, choices = len(candidates.probs), candidates.probs.shape[-1]
            return cls([Kind(choices, True, False)] * count, choices)
        kinds = describe(steps, candidates)
        told = max(kind.choices or 0 for kind in kinds)
        return cls(kinds, (told or count_choices(steps)) if kinds[0].discrete else None, seed=seed)

    @property
    def smoothed(self) -> list[int]:
        return [index for index, kind in enumerate(self.kinds) if kind.smoothed]

    @property
    def sampled(self) -> bool:
        return any(kind.sampled for kind in self.kinds)

    def with_bandwidth(self, steps: Steps) -> "Chooser":
        if not self.smoothed:
            return self
        real = np.ones(len(steps.rewards), bool)
        width = kernel_bandwidth(np.asarray(steps.actions), steps.behavior_logp, real, len(steps.lengths))
        return replace(self, bandwidth=width)

    def check(self, steps: Steps, candidates: Any) -> None:
        """Refuse values that cannot be right."""
        place, actions = step_place(steps), np.asarray(steps.actions)
        if self.choices is not None:
            told = any(kind.choices for kind in self.kinds)
            require_indices(actions, self.choices if told else 2**31, "actions", place)
        if steps.action_mask is not None:
            require_indices(actions, steps.action_mask.shape[-1], "actions", place)
            allowed = take_actions(steps.action_mask, actions) != 0
            require(allowed, actions.reshape(allowed.shape), "actions", place, "action_mask rules it out")
        if isinstance(candidates, Policies):
            return
        check_candidate_shapes(steps, candidates)
        if isinstance(candidates, Tabular):
            require_indices(steps.observations, candidates.probs.shape[1], "observations", place)
            place = "state {}".format
        for index, probs in enumerate(np.asarray(candidates.probs)):
            require_distributions(probs, f"candidate {index}'s probability", place)

    def blocks(
        self, steps: Steps, candidates: Any, at: np.ndarray, basis: ActionBasis | None
    ) -> Iterator[tuple[np.ndarray, Choices]]:
        """The choices at the positions `at`, a block at a time. The last block's are padded to full size."""
        rows = Situations.of(steps)
        size = block_size(rows, len(self.kinds) * (basis.size if basis else self.choices or 1))
        candidates = jax.device_put(candidates) if isinstance(candidates, Policies) else candidates
        for start in range(0, len(at), size):
            some = at[start : start + size]
            padded = np.resize(some, size)
            block = take_rows(rows, padded)
            if isinstance(candidates, Policies):
                key = np.array([self.seed % 2**32, some[0]], np.uint32)
                choices = jax.device_get(_run(candidates, block, self.bandwidth, basis, key))
                if np.isnan(choices.logp).any():
                    refuse_ambiguous(candidates, block.observations)
                yield some, choices
            else:
                probs = jax.tree.map(np.asarray, candidates)
                logged = Steps(padded, padded, **block._asdict())
                yield some, read_probs(logged, map_logged(probs, lambda x: x[:, padded]), basis)  # noqa: B023

    def scores(self, steps: Steps, candidates: Any) -> Scores:
        """Flat scores with no model."""
        gathered = Gathered(steps, len(self.kinds))
        if isinstance(candidates, Policies):
            for at, choices in self.blocks(steps, candidates, np.arange(len(steps.rewards)), None):
                gathered.add(at, choices)
        else:
            gathered.logp, gathered.missed, _ = read_probs(steps, jax.tree.map(np.asarray, candidates), None)
        return gathered.scores()

    def everywhere(self, steps: Steps, candidates: Any, basis: ActionBasis) -> tuple[np.ndarray, np.ndarray]:
        """logp [T, K] and the mean action features [T, K, F]."""
        shape = (len(steps.rewards), len(self.kinds))
        logp, expected = np.empty(shape, np.float32), np.empty((*shape, basis.size), np.float32)
        for at, choices in self.blocks(steps, candidates, np.arange(shape[0]), basis):
            assert choices.expected is not None
            logp[at], expected[at] = choices.logp.T[: len(at)], choices.expected.swapaxes(0, 1)[: len(at)]
        return logp, expected


def normalised(candidates: ActionProbs | Tabular) -> ActionProbs | Tabular:
    """Rounded probabilities would leak or gain value at every step."""
    probs = np.asarray(candidates.probs)
    totals = probs @ np.ones(probs.shape[-1], np.float32)
    return type(candidates)(probs / totals[..., None] if np.abs(totals - 1).max() > ROUNDING else probs)


def read_probs(logged: Steps, candidates: ActionProbs | Tabular, basis: ActionBasis | None) -> Choices:
    candidates = normalised(candidates)
    uncovered = None if logged.behavior_probs is None else uncovered_probs(logged, candidates)
    expected = None
    if basis is not None:
        probs = action_probs(logged, candidates)
        expected = basis.of_probs(probs.reshape(-1, probs.shape[-1])).reshape(*probs.shape[:2], -1)
    return Choices(log(chosen_probs(logged, candidates)), uncovered, expected)


@jax.jit
def _run(
    policies: Policies, rows: Situations, bandwidth: Array, basis: ActionBasis | None, key: Array
) -> Choices:
    def job(policy: Policy) -> Choices:
        chosen = distribution(policy, rows, bandwidth)
        expected = basis and basis.of_distribution(chosen, jax.random.wrap_key_data(key, impl="threefry2x32"))
        return Choices(chosen.log_prob(rows.actions), uncovered_mass(chosen, rows), expected)

    return map_policies(job, policies)
