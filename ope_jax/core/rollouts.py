"""Step-major rollouts with auto-reset, and ring buffers of them, cut into episodes.

Whether an episode is kept depends only on what happened before it began, never on how it went. That is why
neither the window nor the cap on rows favours short or long episodes.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.core.arrays import Array, PyTree, namespace
from ope_jax.core.checks import check_count
from ope_jax.core.endings import Endings
from ope_jax.core.episodes import PER_STEP, Episodes, Fields, require_leading
from ope_jax.core.errors import InputError, suggest
from ope_jax.core.resets import AUTORESETS, TracedEpisodes, repeats_its_start, spends_a_step

FIELDS = (*PER_STEP, "done", "terminated", "next_observations")
MAX_CELLS = 2**30


class Cut(NamedTuple):
    episodes: Episodes
    left_out: Array  # episodes that began in the window after `max_episodes` rows were taken


class BufferState(Protocol):
    experience: PyTree
    current_index: Array
    is_full: Array


class Window(NamedTuple):
    """Where the logged steps lie in arrays of [steps, envs, ...] or, in a buffer, [envs, steps, ...]."""

    oldest: chex.Numeric
    filled: chex.Numeric
    starts_at_reset: chex.Numeric
    step_major: bool
    autoreset: str | None


def from_rollout(
    *,
    rewards: Array,
    done: Array,
    behavior_logp: Array | None = None,
    actions: Array | None = None,
    observations: PyTree = None,
    behavior_probs: Array | None = None,
    action_mask: Array | None = None,
    terminated: Array | None = None,
    next_observations: PyTree = None,
    starts_at_reset: bool | Array = False,
    horizon: int | None = None,
    max_episodes: int | None = None,
    autoreset: Literal["same_step", "next_step"] | None = None,
) -> Cut:
    """The episodes that begin in a rollout of [steps, envs, ...] arrays, and how many did not fit.

    An episode cut by the end of the rollout is marked unfinished, which the estimators correct for. If more
    than a few outlast all that is seen, their value is unknown: that is an `InputError` or, under `jit`, NaN.

    Args:
        rewards, behavior_logp, actions, observations, behavior_probs, action_mask: as in `Episodes`.
        done: this step ended its episode, and the next one belongs to a new episode.
        terminated: it did so in a terminal state, not at a time limit; by default, wherever `done`.
        next_observations: after each step and before any reset, to give `final_observations`.
        starts_at_reset: step 0 begins an episode; one flag, or [envs] such as the last rollout's `done[-1]`.
            Otherwise the steps up to an environment's first `done` have no known start and are not used.
        horizon: value only the first so many steps of each episode.
        max_episodes: the number of rows, needed under `jit`. The earliest episodes are kept; spare rows have
            length 0. Without it the result has a row for each episode and is as wide as the longest.
        autoreset: "next_step" if the row after a `done` is spent on the reset, as by default in Gymnasium. By default
            the rollout is looked at to tell.

    >>> done = np.array([[False], [True], [True]])
    >>> ope.from_rollout(rewards=np.ones((3, 1)), done=done, starts_at_reset=True).episodes.lengths
    array([2, 1])
    """
    fields = {
        "rewards": rewards,
        "done": done,
        "behavior_logp": behavior_logp,
        "actions": actions,
        "observations": observations,
        "behavior_probs": behavior_probs,
        "action_mask": action_mask,
        "terminated": terminated,
        "next_observations": next_observations,
    }
    steps, _ = _checked_shape(fields, "steps, envs")
    return _cut(fields, Window(0, steps, starts_at_reset, True, autoreset), horizon, max_episodes)


def from_buffer(
    state: BufferState,
    fields: Callable[[PyTree], Mapping[str, PyTree]],
    *,
    starts_at_reset: bool | Array = False,
    horizon: int | None = None,
    max_episodes: int | None = None,
    autoreset: Literal["same_step", "next_step"] | None = None,
) -> Cut:
    """`from_rollout` for the state of a flashbax trajectory or flat buffer, partly filled or wrapped.

    Args:
        state: has `experience` of [envs, steps, ...], `current_index` and `is_full`.
        fields: from `experience` to a dict of `from_rollout`'s arrays: `rewards`, `done` and any others.
        starts_at_reset: the first step ever added began an episode. It counts until the buffer is full.
        horizon, max_episodes, autoreset: as in `from_rollout`.

    >>> from types import SimpleNamespace
    >>> steps = {"rewards": np.ones((1, 4)), "done": np.array([[0, 1, 1, 0]])}
    >>> state = SimpleNamespace(experience=steps, current_index=3, is_full=False)
    >>> ope.from_buffer(state, dict, starts_at_reset=True).episodes.lengths
    array([2, 1])
    """
    if not all(hasattr(state, name) for name in ("experience", "current_index", "is_full")):
        raise InputError(
            f"Expected the state of a flashbax trajectory or flat buffer, got {type(state).__name__}. "
            "Give what is sampled from a queue to ope.from_rollout, with steps on the first axis."
        )
    chosen = fields(state.experience) if callable(fields) else None
    if not isinstance(chosen, Mapping):
        raise InputError("fields must be a function such as lambda x: dict(rewards=x.reward, done=x.done).")
    for name in chosen:
        if name not in FIELDS:
            raise InputError(f"Unknown field {name!r}: {suggest(name, FIELDS)}")
    given = {name: chosen.get(name) for name in FIELDS}
    _, steps = _checked_shape(given, "envs, steps")
    full, index = state.is_full, state.current_index
    xp = namespace(full, index, starts_at_reset)
    known_start = xp.logical_and(xp.asarray(starts_at_reset), xp.logical_not(full))
    window = Window(xp.where(full, index, 0), xp.where(full, steps, index), known_start, False, autoreset)
    return _cut(given, window, horizon, max_episodes)


def _checked_shape(fields: dict[str, PyTree], axes: str) -> tuple[int, ...]:
    for name in ("rewards", "done"):
        shape = getattr(fields[name], "shape", None)
        if shape is None or len(shape) != 2 or 0 in shape:
            found = "is not an array" if shape is None else f"has shape {shape}"
            raise InputError(f"{name} {found}; expected [{axes}], with at least one of each.")
    shape = fields["rewards"].shape
    for name, tree in fields.items():
        flat = name in ("done", "terminated", "behavior_logp")
        require_leading(name, tree, shape, f"[{axes}]" if flat else f"[{axes}, ...]")
    return shape


def _cut(fields: dict[str, PyTree], window: Window, horizon: int | None, max_episodes: int | None) -> Cut:
    for name, count in (("horizon", horizon), ("max_episodes", max_episodes)):
        if count is not None:
            check_count(name, count)
    flags = fields["done"], fields["done"] if fields["terminated"] is None else fields["terminated"]
    traced = any(isinstance(x, jax.core.Tracer) for x in (*flags, *window[:3]))
    if traced and max_episodes is None:
        raise InputError("Under jit, vmap or scan the number of rows must be fixed: pass max_episodes.")
    xp: Any = jnp if traced else np
    done, terminal = (xp.asarray(x if window.step_major else x.T) != 0 for x in flags)
    steps, envs = done.shape
    oldest, filled, at_reset = (xp.asarray(x) for x in window[:3])
    if at_reset.shape not in ((), (envs,)):
        raise InputError(f"starts_at_reset has shape {at_reset.shape}; expected one flag, or {envs}.")
    ends = xp.roll(done | terminal, -oldest, 0)
    skipped = _reset_rows(fields, window, ends, traced)
    limit = min(horizon or steps, steps)
    _require_room(max_episodes or 0, limit)
    start, env, lengths, left_out = _locate(ends, skipped, filled, at_reset != 0, max_episodes)
    lengths = xp.minimum(lengths, limit)
    width = limit if max_episodes else int(lengths.max())
    _require_room(len(lengths), width)
    last = start + xp.maximum(lengths - 1, 0)
    terminated = (lengths > 0) & terminal[(oldest + last) % steps, env]
    truncated = (lengths > 0) & ~terminated & (ends[last, env] | (lengths == (horizon or -1)))

    def take(tree: PyTree, step: Array, env: Array) -> PyTree:
        index = ((oldest + step) % steps, env)[:: 1 if window.step_major else -1]
        return jax.tree.map(lambda x: (jnp.asarray(x) if traced else x)[index], tree)

    # Padding repeats the last real step, so it never shows a buffer's unwritten cells.
    cells = xp.minimum(start[:, None] + xp.arange(width), last[:, None])
    per_step = take({name: fields[name] for name in PER_STEP}, cells, env[:, None])
    unknown = _unknown_returns(lengths, ~(terminated | truncated), width)
    if traced:
        per_step["rewards"] = jnp.where(unknown[:, None], np.nan, per_step["rewards"])
    clusters = None
    if fields["observations"] is not None:
        starts = jax.tree.map(lambda x: x[:, 0], per_step["observations"])
        repeats = repeats_its_start(starts, env, lengths > 0, envs)
        if isinstance(repeats, jax.core.Tracer) or repeats:
            clusters = namespace(repeats).where(repeats, env, xp.arange(len(env)))
    episodes = (TracedEpisodes if isinstance(clusters, jax.core.Tracer) else Episodes)(
        **per_step,
        lengths=lengths,
        terminated=terminated,
        truncated=truncated,
        clusters=clusters,
        final_observations=take(fields["next_observations"], last, env),
    )
    return Cut(episodes, left_out)


def _reset_rows(fields: dict[str, PyTree], window: Window, ends: Array, traced: bool) -> Array:
    """1 if the row after an end is the reset, and else 0."""
    if window.autoreset not in (None, *AUTORESETS):
        raise InputError(f"autoreset is {window.autoreset!r}: {suggest(str(window.autoreset), AUTORESETS)}")
    given = [fields[name] for name in ("rewards", "observations", "next_observations")]
    if window.autoreset or (
        not traced and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
    ):
        return np.array(window.autoreset == "next_step", int)
    xp: Any = jnp if traced else np
    written = xp.arange(len(ends))[:, None] < window.filled - 1

    def in_order(x: Array) -> Array:
        return (
            xp.asarray(x)
            if window.step_major
            else xp.roll(xp.asarray(x).swapaxes(0, 1), -xp.asarray(window.oldest), 0)
        )

    rewards, observations, following = jax.tree.map(in_order, given)
    return spends_a_step(
        ends & written, rewards, observations, following, xp.asarray(window.starts_at_reset) != 0
    ).astype(int)


def _require_room(rows: int, width: int) -> None:
    if rows * width > MAX_CELLS:
        raise InputError(
            f"{rows:,} episodes of up to {width:,} steps are more than {MAX_CELLS:,} cells: "
            "pass a smaller horizon or max_episodes."
        )


def _locate(
    ends: Array, skipped: Array, filled: Array, at_reset: Array, rows: int | None
) -> tuple[Array, ...]:
    """The first step, environment and logged length of the earliest `rows` episodes, and how many more."""
    xp = namespace(ends)
    steps, envs = ends.shape
    step = xp.arange(steps)[:, None]
    begins = xp.concatenate([xp.broadcast_to(at_reset, (1, envs)), ends[:-1]])
    # A reset's row follows an end, so the one at step 0 is known only from a flag for each environment.
    late = xp.pad(begins & ((step > 0) | (at_reset.ndim > 0)), ((1, 0), (0, 0)))[:steps]
    begins = xp.where(skipped, late | (begins & (step == 0) & (at_reset.ndim == 0)), begins) & (step < filled)
    stops = xp.minimum(xp.where(ends, step + 1, steps), filled)
    count = begins.sum()
    first: Array
    stop: Array
    if xp is jnp:
        first, stop = jnp.flatnonzero(begins, size=rows), jax.lax.cummin(stops, 0, reverse=True)
    else:
        if rows is None and not count:
            raise InputError(
                f"No episode begins in these {int(filled):,} steps: none follows a done flag. "
                "Log more steps, or pass starts_at_reset=True if the first step follows a reset."
            )
        first, stop = np.flatnonzero(begins)[:rows], np.minimum.accumulate(stops[::-1])[::-1]
        first = np.pad(first, (0, (rows or count) - len(first)))
    start, env = first // envs, first % envs
    lengths = xp.where(xp.arange(len(first)) < count, stop[start, env] - start, 0)
    return start, env, lengths, xp.maximum(count - len(first), 0)


def _unknown_returns(lengths: Array, unfinished: Array, width: int) -> Array:
    """[N] the unfinished episodes that no longer one can stand in for, if they are too many to overlook."""
    share = Endings.of(Fields(lengths, lengths, terminated=~unfinished), width).outrunning()
    if namespace(lengths) is np and share:
        raise InputError(
            f"About {share:.1%} of episodes outlast the {lengths.max():,} steps seen of the longest, so the "
            f"value of whole episodes is unknown. Log a longer window, or pass horizon={lengths.max()} or "
            "less for the value of that many steps."
        )
    return unfinished & (lengths > 0) & (lengths == lengths.max()) & (share > 0)
