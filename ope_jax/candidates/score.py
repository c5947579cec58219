"""The pure layer's scoring."""

from functools import partial

import jax
import numpy as np

from ope_jax.candidates.interface import Candidates, Query, Situations
from ope_jax.candidates.scores import Scores
from ope_jax.candidates.step_distributions import CandidatesLike, as_candidates
from ope_jax.core.arrays import Array, constant, namespace
from ope_jax.core.compiling import Compiled
from ope_jax.core.episodes import Episodes, Fields, check_shapes, real_steps
from ope_jax.core.errors import InputError
from ope_jax.core.sharding import explicit_mesh, leading_axis, left_to_compiler


def score(episodes: Episodes, candidates: CandidatesLike) -> Scores:
    """Each candidate's log-probability of each logged action. Pure; checks shapes only.

    An action or state out of range scores NaN, and so makes that candidate's estimates NaN.

    Args:
        episodes: the log.
        candidates: `ActionProbs`, `Tabular`, `Policies` or a distribution at each step; `Scores` pass through.

    >>> episodes = ope.Episodes(np.zeros((1, 2)), np.array([2]), actions=np.array([[0, 1]]))
    >>> np.exp(ope.score(episodes, ope.ActionProbs(np.tile([0.9, 0.1], (1, 1, 2, 1)))).logp)
    array([[[0.9, 0.1]]])
    """
    check_shapes(episodes)
    candidates = as_candidates(candidates)
    smoothed = any(kind.smoothed for kind in candidates.describe(episodes))
    if isinstance(candidates, Scores):
        return candidates
    scores = (_compiled_score if candidates.compiled or explicit_mesh(episodes, candidates) else _score)(
        episodes, candidates, smoothed
    )
    if not isinstance(scores.logp, jax.core.Tracer):
        candidates.raise_failures(scores)
    return scores


def require_scores(episodes: Episodes, scores: object) -> None:
    """Refuse what the estimators cannot take. Safe under `jit`."""
    check_shapes(episodes)
    if not isinstance(scores, Scores):
        raise InputError(f"Expected ope.Scores, got {type(scores).__name__}: call ope.score first.")
    scores.describe(episodes)


def _score(episodes: Episodes, candidates: Candidates, smoothed: bool) -> Scores:
    real = real_steps(episodes)
    bandwidth = constant(kernel_bandwidth(episodes, real)) if smoothed else None
    logp, missed, _ = candidates.choose(Situations.of(episodes, real), Query(bandwidth))
    return Scores(logp, uncovered=None if missed is None else 1 - (1 - missed).prod(-1))


@partial(Compiled, static=(2,))
def _compiled_score(episodes: Episodes, candidates: Candidates, smoothed: bool) -> Scores:
    axes = leading_axis(candidates), leading_axis(episodes)
    return left_to_compiler(
        partial(_score, smoothed=smoothed), (episodes, candidates), *axes[: 1 + (axes[0] != axes[1])]
    )


def kernel_bandwidth(log: Fields, real: Array) -> Array:
    """A kernel's width for each part of the action, from the steps that are `real`.

    It is the logging policy's own spread, narrowed at the usual rate n^(-1/(d + 4)) for smoothing in d
    dimensions, where d counts all the actions of an episode since their kernels multiply.
    """
    xp, count, episodes = namespace(log, real), real.sum(), (log.lengths > 0).sum()
    actions, counted = xp.reshape(log.actions, (real.size, -1)), real.reshape(-1, 1)
    actions = actions.astype(xp.promote_types(actions.dtype, np.float32))
    centre = xp.where(counted, actions, 0).sum(0) / count
    spread = xp.sqrt((xp.where(counted, actions - centre, 0) ** 2).sum(0) / count)
    spread = xp.where(spread > 0, spread, 1)
    if log.behavior_logp is not None:
        # Part of that spread follows the state. The mean log-density, an entropy, tells what is left.
        entropy = -xp.where(real & xp.isfinite(log.behavior_logp), log.behavior_logp, 0).sum() / count
        left = entropy / len(spread) - 0.5 * float(np.log(2 * np.pi * np.e)) - xp.log(spread).mean()
        spread = spread * xp.exp(xp.minimum(left, 0))
    return spread * episodes ** (-1 / (4 + len(spread) * count / episodes))
