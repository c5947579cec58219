"""The log as the kernel's jobs: checked, scored and tiled, as many times as there are passes."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from ope_jax.candidates.scores import Scores, map_logged
from ope_jax.core.arrays import PyTree, device_float
from ope_jax.core.checks import check_steps, is_discrete, require, require_log_probabilities, step_place
from ope_jax.core.errors import InputError
from ope_jax.evaluation import tiles
from ope_jax.evaluation.batches import Batch, Source
from ope_jax.evaluation.census import Census, Sampler, count_batch
from ope_jax.evaluation.dispatch import Job
from ope_jax.evaluation.fit_models import count_candidates, fit_scorer, needs_fit
from ope_jax.evaluation.hosts import merge_hosts
from ope_jax.models.training import ModelOptions

T = TypeVar("T")

SCORED_CELLS = 2**23  # candidates x steps scored at once
CACHED_BYTES = 2**29  # scores up to this size are kept between passes; larger ones are worked out again
CPU_TILE_CELLS = (
    1_150_000  # the kernel's scratch stays under 32 MB, above which it is mapped afresh each call
)
ACCELERATOR_TILE_CELLS = 2**24
PER_EPISODE_CELLS = 2**23  # candidates x episodes in a tile, which bounds what the last pass returns
COMPILE_JOB_CELLS = 2**22  # NumPy finishes a smaller job before XLA would have compiled it
COMPILE_TILE_CELLS = 2**17
MAX_CLUSTER_CELLS = 5 * 10**7  # candidates x clusters


class ScoredLog:
    def __init__(
        self,
        source: Source,
        options: ModelOptions,
        compile: bool | None,
        reward_bounds: tuple[float, float] | None,
    ) -> None:
        self._source, self.options, self._compile, self._reward_bounds = (
            source,
            options,
            compile,
            reward_bounds,
        )
        self._first = first = next(iter(source))
        self._fields = _given_fields(first)
        self._cache: list[Batch] | None = None
        self._surveyed = False
        self.census = Census()
        self.gamma = np.float64(options.gamma)
        self.count = count_candidates(first.candidates)
        self.names, self.width, self.origin = first.names, first.width, first.origin
        self.notes = dict.fromkeys(first.notes)
        self.weighted_rows, self.clustered = "weights" in self._fields, "clusters" in self._fields
        self.logged_propensities = self.exact_weights = bool(
            {"behavior_logp", "behavior_probs"} & self._fields
        )

    def prepare(self, survey_first: bool) -> None:
        """Check the log and fit the models."""
        sample, source = self._first, self._source
        del self._first
        fit = needs_fit(sample.steps, sample.candidates, self.options)
        if fit:
            source.key_episodes()
            sample = next(iter(source)) if source.in_memory else sample
        # A stream is surveyed during its first pass, unless that pass needs the survey's results.
        if (
            survey_first
            or fit
            or source.in_memory
            or source.all_hosts
            or {"terminated", "clusters"} & self._fields
        ):
            sampler = Sampler(self.options.seed) if fit and not source.in_memory else None
            for batch in self._with_progress(self._surveying(), "checking"):
                if sampler:
                    sampler.add(batch)
            sample = sampler.sample() if sampler else sample
            self.census = self.merge_hosts(self.census, Census.merge)
        if self.clustered and self.count * self.census.units > MAX_CLUSTER_CELLS:
            raise InputError(
                f"{self.count:,} candidates x {self.census.units:,} clusters is more than the {MAX_CLUSTER_CELLS:,} "
                "whose sums fit in memory. Evaluate fewer candidates at a time."
            )
        self.scorer = fit_scorer(sample.steps, sample.candidates, self.options)
        self.sample = sample

    def merge_hosts(self, summary: T, merge: Callable[[T, T], T]) -> T:
        return merge_hosts(summary, merge) if self._source.all_hosts else summary

    def jobs(
        self, label: str, most_rows: int = 2**31, shared: Callable[[tiles.Tile], PyTree] | None = None
    ) -> Iterator[Job]:
        """One pass over the log."""
        most_cells = CPU_TILE_CELLS if jax.default_backend() == "cpu" else ACCELERATOR_TILE_CELLS
        most_rows = min(most_rows, max(PER_EPISODE_CELLS // self.count, 2**10))
        device_type = device_float()
        for batch in self._with_progress(self.batches(), label):
            censor = self.census if self.census.censored and batch.candidates.v_end is None else None
            for tile in tiles.cut(batch.steps, censor, most_cells, most_rows, self._compile_from(batch)):
                rows = tile.rows(
                    self.options.gamma, device_type if tile.compiled else np.dtype(np.float64), censor
                )
                yield Job(tile, rows, batch.candidates, shared(tile) if shared else None)

    def is_whole(self, job: Job) -> bool:
        """Whether this one tile holds the whole log."""
        return (
            self._surveyed and not self._source.all_hosts and len(job.tile.episodes) == self.census.episodes
        )

    def batches(self) -> Iterator[Batch]:
        """With `Scores` as their candidates."""
        if self._cache is not None:
            yield from self._cache
            return
        cache: list[Batch] | None = [] if self._source.in_memory else None
        size = 0
        for whole in self._source if self._surveyed else self._surveying():
            given = isinstance(whole.candidates, Scores)
            for batch in [whole] if given else whole.split(max(1, SCORED_CELLS // self.count)):
                steps, scores = self.scorer(batch.steps, batch.candidates)
                if (
                    batch.steps.behavior_logp is not None
                    and steps.behavior_logp is not batch.steps.behavior_logp
                ):
                    self.exact_weights = False
                # Gathering from a strided array would copy all of it for every tile.
                scores = map_logged(scores, lambda x: np.ascontiguousarray(x) if x.ndim == 2 else x)
                scored = replace(batch, steps=steps, candidates=scores)
                size += 0 if given else sum(leaf.nbytes for leaf in jax.tree.leaves(scores))
                cache = [*cache, scored] if cache is not None and size <= CACHED_BYTES else None
                yield scored
        self._cache = cache

    def check_scores(self, suspects: np.ndarray, names: list[str]) -> None:
        """Refuse NaN in the user's own `Scores`. A scan costs as much as the kernel, so it waits for a NaN result."""
        if len(suspects) and "logp" in self._fields:
            for batch in self._source:
                for k in suspects:
                    _check_candidate(replace(batch, names=tuple(names)), int(k))

    def _surveying(self) -> Iterator[Batch]:
        for batch in self._source:
            if _given_fields(batch) != self._fields or count_candidates(batch.candidates) != self.count:
                raise InputError(
                    f"The batch that starts at episode {self.census.episodes} differs from the first in its "
                    f"candidates or fields: {sorted(_given_fields(batch))} against {sorted(self._fields)}."
                )
            check_steps(batch.steps, batch.ids)
            _check_probabilities(batch)
            if self._reward_bounds:
                _check_rewards(batch, self._reward_bounds)
            self.census = self.census.merge(count_batch(batch))
            self.notes.update(dict.fromkeys(batch.notes))
            yield batch
        self._surveyed = True

    def _compile_from(self, batch: Batch) -> float:
        if self._compile is not None and not self._compile:
            return np.inf
        cells = self.count * max(self.census.steps, len(batch.steps.rewards))
        if self._compile:
            return 0
        return COMPILE_TILE_CELLS / self.count if cells >= COMPILE_JOB_CELLS else np.inf

    def _with_progress(self, batches: Iterator[Batch], label: str) -> Iterator[Batch]:
        if not self.options.progress:
            yield from batches
            return
        from tqdm import tqdm

        total = self.census.steps if self._surveyed else None
        with tqdm(
            total=total, desc=label, unit=" steps", unit_scale=True, leave=False, delay=0.5, file=sys.stderr
        ) as bar:
            for batch in batches:
                yield batch
                bar.update(len(batch.steps.rewards))


def _given_fields(batch: Batch) -> set[str]:
    names = [
        "behavior_logp",
        "behavior_probs",
        "actions",
        "observations",
        "weights",
        "terminated",
        "clusters",
    ]
    given = {name for name in names if getattr(batch.steps, name) is not None}
    if isinstance(batch.candidates, Scores):
        given |= {name for name, leaf in vars(batch.candidates).items() if leaf is not None}
    return given


def _check_probabilities(batch: Batch) -> None:
    """A positive log-probability leaves no trace in the results, so it is looked for up front."""
    scores: Any = batch.candidates
    if isinstance(scores, Scores) and is_discrete(batch.steps.actions):
        used = scores.logp[..., : batch.steps.lengths.max()] if scores.logp.ndim == 3 else scores.logp
        for k in np.flatnonzero(np.fmax.reduce(used, axis=tuple(range(1, used.ndim))) > 0):
            _check_candidate(batch, int(k))


def _check_candidate(batch: Batch, k: int) -> None:
    place = step_place(batch.steps, batch.ids)
    label = f"{batch.names[k] if batch.names else f'candidate {k}'}'s"
    for name in ("logp", "q", "v"):
        array = getattr(batch.candidates, name)
        if array is None:
            continue
        values = batch.flat(array[k : k + 1])[0]
        if name == "logp":
            require_log_probabilities(values, f"{label} logp", place, is_discrete(batch.steps.actions))
        else:
            require(np.isfinite(values), values, f"{label} {name}", place, "it must be finite")


def _check_rewards(batch: Batch, limits: tuple[float, float]) -> None:
    rewards, slack = batch.steps.rewards, 1e-6 * np.abs(batch.steps.rewards)
    inside = (rewards >= limits[0] - slack) & (rewards <= limits[1] + slack)
    rule = f"reward_bounds promise [{limits[0]:g}, {limits[1]:g}]"
    require(inside, rewards, "the reward", step_place(batch.steps, batch.ids), rule)
