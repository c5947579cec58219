"""Candidates as functions of the observation."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.candidates.bare_arrays import Policy, Settled, is_ambiguous
from ope_jax.candidates.host import HostFunction
from ope_jax.candidates.interface import Candidates, Choices, Kind, Query, Reach, Situations
from ope_jax.candidates.outputs import distribution_of, kind_of, require_one_space, uncovered_mass
from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree, namespace
from ope_jax.core.blockwise import block_size
from ope_jax.core.candidate_loop import across_devices, map_candidates
from ope_jax.core.checks import Place, require
from ope_jax.core.compiling import Compiled, quick_jit
from ope_jax.core.episodes import Fields
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps

STACK_HINT = "If they are not stacked yet, use ope.Policies.from_checkpoints(apply, [params, ...])."
HOST_HINT = "If it is not written in JAX, use ope.Policies.from_host."
TRIAL_BATCH = 101  # an unusual size, so that no other axis passes for the batch


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Policies(Candidates):
    """K policies, as one function and K sets of parameters.

    Args:
        apply: `apply(params_k, batch of observations)` returns logits, one of this package's distributions, or any
            object with `log_prob(actions)` and `sample(seed=key)`. It must be traceable by JAX and treat the rows
            of a batch separately.
        params: any pytree, stacked on a leading K axis.

    >>> weights = [np.zeros((4, 2)), np.ones((4, 2))]
    >>> ope.Policies.from_checkpoints(lambda w, observations: observations @ w, weights).count
    2
    """

    apply: Callable[..., Any] | tuple[Policy, ...] = field(
        metadata={"static": True}
    )  # a tuple: `from_functions`
    params: PyTree

    reach = Reach.ANY_STATE
    compiled = True

    @classmethod
    def from_checkpoints(cls, apply: Callable[..., Any], checkpoints: Sequence[PyTree]) -> "Policies":
        """One network, and a list of parameter trees for it."""
        if isinstance(checkpoints, Mapping):
            raise InputError(
                "checkpoints is a dict: pass a list, as [params] for one or list(by_name.values())."
            )
        checkpoints = list(checkpoints)
        if any(isinstance(leaf, (str, bytes, PathLike)) for leaf in jax.tree.leaves(checkpoints)):
            raise InputError(
                "A checkpoint holds text or bytes, not arrays. Load a file first, as with "
                "flax.serialization.msgpack_restore(path.read_bytes())."
            )
        if not checkpoints:
            raise InputError("There are no candidates: the list of checkpoints is empty.")
        for index, checkpoint in enumerate(checkpoints[1:], 1):
            _require_alike(checkpoints[0], checkpoint, index)
        return cls(apply, jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *checkpoints))

    @classmethod
    def from_modules(cls, modules: Sequence[Any]) -> "Policies":
        """Models of one architecture that are pytrees of arrays and are called on observations, as in nnx."""
        return cls.from_checkpoints(_call, modules)

    @classmethod
    def from_functions(cls, functions: Sequence[Policy]) -> "Policies":
        """Unrelated functions of a batch of observations. Each is compiled by itself."""
        return cls(tuple(functions), None)

    @classmethod
    def from_host(cls, functions: Sequence[Policy]) -> "Policies":
        """Functions that JAX cannot trace, as with PyTorch or ONNX.

        Each takes a batch of NumPy observations, and returns logits or one of this package's distributions.
        """
        if callable(functions) or isinstance(functions, Mapping):
            raise InputError("from_host takes a list of functions, one for each candidate.")
        return cls.from_functions([HostFunction(function, k) for k, function in enumerate(functions)])

    @property
    def count(self) -> int:
        """Refuses parameters that are not stacked."""
        if isinstance(self.apply, tuple):
            sizes = {(len(self.apply),)}
        elif callable(self.apply):
            sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(self.params)}
        else:
            raise InputError(f"Policies.apply must be a function, not {type(self.apply).__name__}.")
        if sizes <= {(0,)}:
            raise InputError(
                "There are no candidates: Policies needs stacked parameters or a list of functions."
            )
        if len(sizes) > 1 or sizes == {()}:
            found = ", ".join(str(size[0]) if size else "none" for size in sorted(sizes))
            raise InputError(
                f"Policies.params must be stacked on one axis of candidates; its leading axes are {found}. "
                + STACK_HINT
            )
        return sizes.pop()[0]

    def describe(self, log: Fields) -> list[Kind]:
        count = self.count
        if log.observations is None or log.actions is None:
            raise InputError("Policies need the log's observations and actions.")
        kinds = _kinds.shapes(self, trial_situations(log))
        require_one_space(kinds)
        return kinds * (count // len(kinds))

    def check(self, steps: Steps, place: Place, labels: Sequence[str], suspects: Sequence[int] = ()) -> None:
        rule = "JAX would cut it to 32 bits. Number the states from 0, or enable jax_enable_x64"
        for leaf in jax.tree.leaves(steps.observations):
            if leaf.dtype.kind in "iu" and (held := jax.dtypes.canonicalize_dtype(leaf.dtype)) != leaf.dtype:
                require(leaf.astype(held) == leaf, leaf, "observations", place, rule)

    def for_steps(self, steps: Steps) -> "Policies":
        return jax.device_put(self)

    def choose(self, situations: Situations, query: Query) -> Choices:
        asked = situations, query.bandwidth, query.basis, query.key
        if not query.checked:
            return _choose(self, *asked)
        self.raise_failures(choices := _quick_choose(self, *asked))
        failed = ((logp := budgets.at_hand(choices.logp)) != logp).any()
        if not (failed and np.asarray(_ambiguous(self, situations.observations)).any()):
            return choices
        # A few rows of logits may look like probabilities by chance, so the log at large has most of the say.
        seen = situations.observations
        if query.typical is not None:
            seen = jax.tree.map(lambda x, y: np.concatenate([x, y[: 1 + len(x) // 8]]), query.typical, seen)
        if (ambiguous := np.asarray(_ambiguous(self, seen))).any():
            raise InputError(
                f"Candidate {ambiguous.argmax()} returns rows that are not negative and sum to about 1, so they "
                "could be probabilities or logits. Return ope.Categorical(probs=...) or ope.Categorical(logits=...)."
            )
        self.raise_failures(choices := _quick_choose(self._settled(), *asked))
        return choices

    def _settled(self) -> "Policies":
        apply = self.apply
        return Policies(
            tuple(map(Settled, apply)) if isinstance(apply, tuple) else Settled(apply), self.params
        )

    def raise_failures(self, results: PyTree) -> None:
        for function in self.apply if isinstance(self.apply, tuple) else ():
            if isinstance(function, HostFunction):
                jax.block_until_ready(results)
                if function.failures:
                    raise function.failures.pop()

    def act(self, situations: Situations, key: Array) -> Array:
        def draw(policy: Policy, observations: PyTree) -> Array:
            chosen = distribution_of(policy, situations._replace(observations=observations), None)
            return chosen.sample(seed=key).reshape(len(situations.actions), -1).astype(jnp.float32)

        return _map_policies(draw, self._settled(), len(situations.actions), situations.observations)


def trial_situations(log: Fields) -> Situations:
    """The shapes and types of a batch of the log's steps."""

    def like(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (TRIAL_BATCH, *x.shape[np.ndim(log.rewards) :]), jax.dtypes.canonicalize_dtype(x.dtype)
        )

    return jax.tree.map(like, Situations.of(log))


def _call(module: Policy, observations: PyTree) -> Any:
    return module(observations)


def _require_alike(first: PyTree, other: PyTree, index: int) -> None:
    expected, found = (
        {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (first, other)
    )
    hint = "For unlike networks, use ope.Policies.from_functions."
    for name in expected | found:
        if expected.get(name) != found.get(name):
            raise InputError(
                f"Parameter {name} of candidate {index} is {found.get(name, 'missing')}, "
                f"but that of candidate 0 is {expected.get(name, 'missing')}. {hint}"
            )
    if len({jax.tree.structure(first), jax.tree.structure(other)}) > 1:
        raise InputError(f"The parameter trees of candidate {index} and candidate 0 differ in kind. {hint}")


@Compiled
def _kinds(policies: Policies, trial: Situations) -> list[Kind]:
    """One for each piece of code: all the functions, or the first of the stacked candidates."""
    apply, kinds = policies.apply, []
    distinct = (
        apply if isinstance(apply, tuple) else [partial(apply, jax.tree.map(lambda x: x[0], policies.params))]
    )
    try:
        for policy in distinct:
            kinds.append(kind_of(distribution_of(policy, trial, None), trial))
    except Exception as error:
        if isinstance(distinct[len(kinds)], HostFunction) and error.__cause__:
            raise  # it has named itself
        who = f"candidate {len(kinds)}" if isinstance(apply, tuple) else "the candidates"
        hint = "" if isinstance(error, InputError) else f"\n{_call_made(policies, trial)}"
        raise InputError(
            f"Cannot run {who} on a trial batch of {TRIAL_BATCH} steps: {error}{hint}"
        ) from error
    return kinds


def _call_made(policies: Policies, trial: Situations) -> str:
    """What the user's function was given, which its own error rarely says."""
    seen = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", trial.observations)
    if isinstance(policies.apply, tuple):
        return f"It was called as function(observations), with no parameters, on {seen}. {HOST_HINT}"
    keys = f", whose keys are {list(policies.params)[:5]}," if isinstance(policies.params, dict) else ""
    return f"It was called with one candidate's parameters{keys} and observations {seen}. {STACK_HINT}"


def _map_policies(job: Callable[..., PyTree], policies: Policies, rows: int, *own: PyTree) -> PyTree:
    """`job(policy, *its part of own)` for each candidate, stacked. Only a few hold activations for `rows` at once."""
    with jax.default_matmul_precision("highest"):  # TF32 is too coarse for a narrow Gaussian's log-density
        if isinstance(apply := policies.apply, tuple):
            found = (job(policy, *jax.tree.map(itemgetter(k), own)) for k, policy in enumerate(apply))
            return jax.tree.map(lambda *results: jnp.stack(results), *found)
        group = across_devices(max(budgets.device().network_steps // rows, 1), policies.count, None)
        return map_candidates(lambda one: job(partial(apply, one[0]), *one[1]), (policies.params, own), group)


@Compiled
def _ambiguous(policies: Policies, observations: PyTree) -> Array:
    return _map_policies(
        lambda policy: is_ambiguous(policy, observations), policies, len(jax.tree.leaves(observations)[0])
    )


def _choose_each(
    policies: Policies,
    situations: Situations,
    bandwidth: Array | None,
    basis: ActionBasis | None,
    key: jax.Array,
) -> Choices:
    def in_block(policy: Policy, block: Situations) -> Choices:
        chosen = distribution_of(policy, block, bandwidth)
        expected = (
            basis.of_distribution(chosen, jax.random.wrap_key_data(key, impl="threefry2x32"))
            if basis
            else None
        )
        return Choices(chosen.log_prob(block.actions), uncovered_mass(chosen, block), expected)

    if (real := situations.real) is None:
        return _map_policies(lambda policy: in_block(policy, situations), policies, len(situations.actions))
    runs = math.gcd(len(real), jax.device_count())  # episodes that are split over devices stay where they are
    blocks = _blocks(situations._replace(real=None), real.reshape(-1), runs)

    def unblocked(x: Array) -> Array:
        flat = x.reshape(len(x), runs, -1).swapaxes(0, 1).reshape(runs, -1)
        return jnp.where(real, flat[:, : real.size // runs].reshape(real.shape), 0)

    def in_blocks(policy: Policy) -> Choices:
        return jax.tree.map(unblocked, jax.lax.map(jax.checkpoint(partial(in_block, policy)), blocks))

    return _map_policies(in_blocks, policies, blocks.actions.shape[1])


_choose, _quick_choose = Compiled(_choose_each), quick_jit()(_choose_each)


def _blocks(padded: Situations, real: Array, runs: int) -> Situations:
    """[N, H, ...] to [blocks, B, ...], with a real step in place of all padding: zeros too can make a gradient NaN.

    A block takes as many steps from each of some equal `runs` of episodes.
    """
    flat = jax.tree.map(lambda x: x.reshape(len(real), *x.shape[2:]), padded)
    count, first = -(-len(real) // block_size(flat)), jnp.where(real, jnp.arange(len(real)), len(real)).min()

    def blocked(x: jax.Array) -> Array:
        rest, spare = x.shape[1:], -(len(x) // runs) % count
        # Indexing would gather all of `x`.
        at_first = (jnp.arange(len(x)) == first).reshape(-1, *[1] * len(rest))
        stand_in = jnp.where(real.any(), jnp.where(at_first, x, 0).sum(0), 1).astype(x.dtype)
        x = jnp.where(real.reshape(-1, *[1] * len(rest)), x, stand_in).reshape(runs, -1, *rest)
        x = jnp.concatenate([x, jnp.broadcast_to(stand_in, (runs, spare, *rest))], 1)
        return x.reshape(runs, count, -1, *rest).swapaxes(0, 1).reshape(count, -1, *rest)

    return jax.tree.map(blocked, flat)
