"""Stage 2: refusing values that cannot be right, counting the log, and sampling it for the models."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ope_jax.candidates.batch import Batch, join_batches
from ope_jax.core import budgets
from ope_jax.core.arrays import log
from ope_jax.core.checks import check_steps, require_within
from ope_jax.core.errors import InputError
from ope_jax.core.steps import take_actions
from ope_jax.evaluation.batches import Batches
from ope_jax.evaluation.census import Census
from ope_jax.evaluation.progress import with_progress
from ope_jax.evaluation.request import Request
from ope_jax.evaluation.sampling import RandomSample, add_to_sample

MAX_CLUSTER_CELLS = 5 * 10**7  # candidates x clusters
_OPTIONAL = "behavior_logp", "behavior_probs", "actions", "observations", "weights", "terminated", "clusters"


@dataclass(frozen=True)
class CheckedLog:
    """A stream that needs no first look is checked and counted during its first pass. Until then `size` is None."""

    batches: Batches
    request: Request
    sample: Batch  # the log, a random part of it, or its first batch
    census: Census  # of the first batch, until there is a `size`
    size: tuple[int, int] | None  # this host's episodes and steps

    def __iter__(self) -> Iterator[tuple[Batch, Census]]:
        """Each batch, with the census so far."""
        if self.size is None:
            yield from _counting(self.batches, self.request)
            return
        episodes = steps = 0
        for batch in self.batches:
            episodes, steps = episodes + len(batch.steps.lengths), steps + len(batch.steps.rewards)
            yield (
                (self.sample if self.batches.stream is None else with_logged_propensities(batch)),
                self.census,
            )
        if self.size != (episodes, steps):
            raise InputError(
                f"The log changed between passes: first (episodes, steps) = {self.size}, then {(episodes, steps)}."
            )

    def counted(self, census: Census) -> "CheckedLog":
        """After a whole pass, which ended with `census`."""
        return self if self.size else replace(self, census=census, size=(census.episodes, census.steps))


def check_and_count(batches: Batches, request: Request, fitting: bool) -> CheckedLog:
    """For `fitting`, the sample is large and random."""
    steps, in_memory = batches.first.steps, batches.stream is None
    needed = fitting or any(request.bounds) or request.all_hosts
    if not (needed or in_memory or steps.terminated is not None or steps.clusters is not None):
        return CheckedLog(batches, request, *next(_counting(replace(batches, stream=None), request)), None)
    batches = batches.with_keys() if fitting else batches
    sample = None
    for batch, so_far in with_progress(_counting(batches, request), "checking", None, request.task.progress):
        census = so_far
        if fitting and not in_memory:
            sample = add_to_sample(sample or RandomSample(), batch, request.task.seed)
        sample = sample or RandomSample((batch,))
    assert sample is not None
    size = census.episodes, census.steps
    census = request.merge_hosts(census._replace(notes=()), Census.merge)._replace(notes=census.notes)
    if census.clusters is not None and batches.first.count * census.units > MAX_CLUSTER_CELLS:
        raise InputError(
            f"{batches.first.count:,} candidates x {census.units:,} clusters is more than the {MAX_CLUSTER_CELLS:,} "
            "whose sums fit in memory. Evaluate fewer candidates at a time."
        )
    return CheckedLog(batches, request, join_batches(sample.parts), census, size)


def checked(batch: Batch) -> Batch:
    check_steps(batch.steps, batch.ids)
    batch.check()
    return with_logged_propensities(batch)


def with_logged_propensities(batch: Batch) -> Batch:
    """With `behavior_logp` read off `behavior_probs`, if only those were logged."""
    steps = batch.steps
    if steps.behavior_logp is not None or steps.behavior_probs is None:
        return batch
    logp = log(take_actions(steps.behavior_probs, np.asarray(steps.actions))).sum(1)
    return replace(batch, steps=replace(steps, behavior_logp=logp))


def _counting(batches: Batches, request: Request) -> Iterator[tuple[Batch, Census]]:
    census, expected = None, _contents(batches.first)
    whole = next((each.name for each in request.estimators or () if each.whole), None)
    for batch in batches:
        if _contents(batch) != expected or batch.count != batches.first.count:
            raise InputError(
                f"The batch that starts at episode {census.episodes if census else 0} differs from the first in its "
                f"candidates or fields: {_contents(batch)} against {expected}."
            )
        if request.one_step and (longest := batch.steps.lengths.max()) > 1:
            raise InputError(
                f"The discount is required, since an episode has {longest:,} steps: give gamma (--gamma), such as "
                "0.99, or 1 for none."
            )
        batch = checked(batch)
        if request.bounds.rewards:
            require_within(
                batch.steps.rewards, request.bounds.rewards, "the reward", batch.place, "reward_bounds"
            )
        census = census.merge(Census.of(batch)) if census else Census.of(batch)
        if whole and batch.count * census.episodes > budgets.KEPT_EPISODE_CELLS:
            raise InputError(
                f"{whole!r} needs every episode's own weight and return, for at most {budgets.KEPT_EPISODE_CELLS:,} "
                "candidates x episodes. Evaluate fewer candidates at a time."
            )
        yield batch, census


def _contents(batch: Batch) -> list[str]:
    return sorted([name for name in _OPTIONAL if getattr(batch.steps, name) is not None] + list(batch.given))
