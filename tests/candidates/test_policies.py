from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.candidates.score import kernel_bandwidth
from ope_jax.core import budgets
from ope_jax.core.steps import Steps
from tests.fitting import annotated

N, H, A = 6, 4, 3
LENGTHS = np.array([4, 1, 3, 2, 4, 1])
REAL = np.arange(H) < LENGTHS[:, None]


def linear(weights, seen):
    return seen @ weights


def logged(seed=0, actions=None, **fields):
    """A log whose padding is NaN, and two candidates' weights."""
    rng = np.random.default_rng(seed)
    seen = np.where(REAL[..., None], rng.normal(size=(N, H, 2)), np.nan)
    actions = np.where(REAL, rng.integers(A, size=(N, H)), -7) if actions is None else actions
    numbers = np.where(REAL, -1.0, np.nan)
    return ope.Episodes(numbers, LENGTHS, numbers, actions, seen, **fields), rng.normal(size=(2, 2, A))


def softmax(logits):
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def probs_of(episodes, weights):
    return softmax(np.einsum("nhs,ksa->knha", episodes.observations, weights))


def flat_scores(episodes, candidates):
    batch, remarks = annotated(episodes, candidates, q=None)
    return batch.scores, remarks


@given(st.integers(0, 1000))
def test_policies_score_like_their_probabilities_under_a_mask(seed):
    episodes, weights = logged(seed)
    rng = np.random.default_rng(seed)
    taken = episodes.actions[..., None] == np.arange(A)
    mask = (taken | (rng.random((N, H, A)) < 0.7)) & REAL[..., None]
    behavior = softmax(np.where(taken | (rng.random((N, H, A)) < 0.7) | ~REAL[..., None], 0, -np.inf))
    episodes = replace(episodes, action_mask=mask, behavior_probs=behavior, behavior_logp=None)
    probs = probs_of(episodes, weights) * mask
    expected = ope.score(episodes, ope.ActionProbs(probs / probs.sum(-1, keepdims=True)))
    found = ope.score(episodes, ope.Policies(linear, weights))
    flat = flat_scores(episodes, ope.Policies(linear, weights))[0]
    np.testing.assert_allclose(found.logp, expected.logp, atol=1e-5)
    np.testing.assert_allclose(flat.logp, expected.logp[:, REAL], atol=1e-5)
    np.testing.assert_allclose([found.uncovered, flat.uncovered], [expected.uncovered] * 2, atol=1e-5)


def test_gradients_under_scan_match_differences_despite_nan_padding_and_masks():
    episodes, weights = logged()
    mask = (episodes.actions[..., None] != (np.arange(A) + 1) % A) & REAL[..., None]
    episodes = replace(episodes, action_mask=mask)

    def on_the_sphere(weights, seen):  # has no gradient at a zero observation
        return seen / jnp.linalg.norm(seen, axis=-1, keepdims=True) @ weights

    def total(weights):
        return jnp.exp(ope.score(episodes, ope.Policies(on_the_sphere, weights)).logp).sum()

    def step(weights, _):
        return weights, jax.grad(total)(weights)

    gradient = jax.jit(lambda w: jax.lax.scan(step, w, length=2)[1][1])(weights)
    nudge = 0.01 * np.random.default_rng(1).normal(size=weights.shape)
    change = (total(weights + nudge) - total(weights - nudge)) / 2
    assert float((gradient * nudge).sum()) == pytest.approx(float(change), rel=0.01)


def test_new_parameters_are_not_traced_again():
    episodes, weights = logged()
    calls = []

    def counted(weights, seen):
        calls.append(1)
        return seen @ weights

    ope.score(episodes, ope.Policies(counted, weights))
    before = len(calls)
    ope.score(episodes, ope.Policies(counted, weights + 1))
    assert len(calls) == before


def test_a_network_never_sees_more_than_a_block():
    rng, sizes = np.random.default_rng(0), []
    shape = (701, 7)
    seen, actions = rng.normal(size=(*shape, 2)), rng.integers(A, size=shape)
    episodes = ope.Episodes(np.zeros(shape), np.full(701, 7), np.zeros(shape), actions, seen)
    weights = rng.normal(size=(2, 2, A))
    policies = ope.Policies(lambda w, x: sizes.append(len(x)) or x @ w, weights)
    expected = ope.score(episodes, ope.ActionProbs(probs_of(episodes, weights))).logp
    np.testing.assert_allclose(ope.score(episodes, policies).logp, expected, atol=1e-5)
    np.testing.assert_allclose(flat_scores(episodes, policies)[0].logp, expected.reshape(2, -1), atol=1e-5)
    assert max(sizes) <= budgets.CPU.block_steps or jax.default_backend() != "cpu"


@dataclass
class Theirs:
    """Shaped like a distrax distribution."""

    logits: jax.Array

    def log_prob(self, actions):
        return (jax.nn.one_hot(actions, A) * jax.nn.log_softmax(self.logits)).sum(-1)


def test_every_way_to_give_the_same_policies_agrees():
    episodes, weights = logged()
    expected = ope.score(episodes, ope.ActionProbs(probs_of(episodes, weights))).logp
    checkpoints = [{"params": {"kernel": w}} for w in weights]
    functions = [lambda x: x @ weights[0], lambda x: Theirs(x @ weights[1])]
    linen = ope.Policies.from_checkpoints(nn.Dense(A, use_bias=False).apply, checkpoints)
    for policies in (linen, ope.Policies.from_functions(functions)):
        np.testing.assert_allclose(ope.score(episodes, policies).logp, expected, atol=1e-5)
    nested = replace(episodes, observations={"a": (episodes.observations,), "b": np.zeros((N, H), int)})
    found = ope.score(nested, ope.Policies(lambda w, x: x["a"][0] @ w + x["b"][:, None], weights))
    np.testing.assert_allclose(found.logp, expected, atol=1e-5)


def test_nnx_modules():
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)
    episodes, _ = logged()
    modules = [nnx.Linear(2, A, rngs=nnx.Rngs(seed)) for seed in range(2)]
    probs = probs_of(episodes, np.stack([module.kernel[...] for module in modules]))
    found = ope.score(episodes, ope.Policies.from_modules(modules))
    np.testing.assert_allclose(found.logp, ope.score(episodes, ope.ActionProbs(probs)).logp, atol=1e-5)


def test_deterministic_discrete_candidates_give_exact_zeros():
    episodes, weights = logged()
    best = np.nan_to_num(episodes.observations @ weights[0]).argmax(-1)
    functions = [
        lambda x: ope.Greedy(x @ weights[0]),
        lambda x: ope.Deterministic((x @ weights[0]).argmax(-1)),
    ]
    logp = np.asarray(ope.score(episodes, ope.Policies.from_functions(functions)).logp)
    assert (np.exp(logp[:, REAL]) == (best == episodes.actions)[REAL]).all()


def test_multi_discrete_actions_of_unequal_sizes():
    parts = [np.log([[0.25, 0.75]]), np.log([[0.2, 0.3, 0.5]])]
    assert np.exp(ope.Categorical(parts).log_prob(np.array([[1, 2]]))) == pytest.approx(0.375)
    assert np.exp(ope.Categorical(parts).log_prob(np.array([[2, 2]]))) == 0


@pytest.mark.parametrize("kind", [ope.Gaussian, lambda *args: ope.TanhGaussian(*args, low=-2.0, high=5.0)])
def test_densities_integrate_to_one_and_match_their_draws(kind):
    grid, width = np.linspace(-8, 8, 8000, retstep=True)
    chosen = kind(jnp.full(len(grid), 0.4), 0.7)
    mass = np.exp(chosen.log_prob(grid)) * width
    draws = np.asarray(chosen.sample(seed=jax.random.key(0)))
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert [mass @ grid, mass @ grid**2] == pytest.approx([draws.mean(), (draws**2).mean()], rel=0.06)
    assert np.isfinite(kind(jnp.zeros(2), 1.0).log_prob(np.array([-2.0, 5.0]))).all()


def test_the_bandwidth_follows_the_loggers_own_noise_and_shrinks_with_data():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=4096)
    actions, logp = (
        10 * rng.normal(size=4096) + 0.5 * noise,
        -0.5 * noise**2 - np.log(0.5 * np.sqrt(2 * np.pi)),
    )
    widths = [
        kernel_bandwidth(Steps(logp[:n], np.ones(n), logp[:n], actions[:n]), np.ones(n, bool))[0]
        for n in (128, 4096)
    ]
    assert widths == pytest.approx([0.5 * 128**-0.2, 0.5 * 4096**-0.2], rel=0.1)


def test_a_deterministic_continuous_candidate_is_smoothed_alike_in_both_layers_and_told_so():
    episodes, weights = logged(actions=np.random.default_rng(1).normal(size=(N, H, A)))
    functions = [lambda x: ope.Gaussian(x @ weights[0], 1.0), lambda x: ope.Deterministic(x @ weights[1])]
    policies = ope.Policies.from_functions(functions)
    flat, remarks = flat_scores(episodes, policies)
    np.testing.assert_allclose(flat.logp, np.asarray(ope.score(episodes, policies).logp)[:, REAL], rtol=1e-4)
    assert [(f.candidate, "kernel" in f.reason) for f in remarks.findings] == [(1, True)]


def test_nan_logits_spoil_one_candidate_only():
    episodes, weights = logged()
    clean = flat_scores(episodes, ope.Policies(linear, weights))[0]
    weights[1, 0, 2] = np.nan
    scores, remarks = flat_scores(episodes, ope.Policies(linear, weights))
    assert (scores.logp[0] == clean.logp[0]).all() and np.isnan(scores.logp[1]).all()
    assert [(f.candidate, "episode 0, step 0" in f.reason) for f in remarks.findings] == [(1, True)]


WEIGHTS = np.ones((2, A))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: ope.Policies(linear, [np.ones((2, 4)), np.ones(4)]),
            "leading axes are 2, 4.*from_checkpoints",
        ),
        (lambda: ope.Policies(linear, np.ones((2, 5, A))), "Cannot run the candidates"),
        (lambda: ope.Policies(linear, np.ones((2, 2, A - 1))), "actions is 2 at episode"),
        (lambda: ope.Policies.from_checkpoints(linear, [WEIGHTS, WEIGHTS.T]), r"candidate 1 is \(3, 2\)"),
        (lambda: ope.Policies.from_checkpoints(linear, [{"w": 1}, {"v": 1}]), "'w'.*candidate 1 is missing"),
        (lambda: ope.Policies.from_functions([]), "no candidates"),
        (
            lambda: ope.Policies.from_functions([lambda x: x @ WEIGHTS, lambda x: x[:, 0]]),
            "candidate 1.*logits",
        ),
        (
            lambda: ope.Policies.from_functions([lambda x: x @ WEIGHTS, lambda x: x]),
            "2 actions for candidate 1",
        ),
        (lambda: ope.Policies.from_functions([lambda x: (x @ WEIGHTS, x)]), "candidate 0.*returned a tuple"),
        (lambda: ope.Policies.from_functions([lambda x: ope.Gaussian(x[:, 0], 1)]), "are integers"),
        (
            lambda: ope.ActionProbs(np.full((2, N, H, A), 0.5)),
            "sum of candidate 0's probability is 1.5",
        ),
    ],
)
def test_bad_candidates_are_refused_by_name(make, message):
    with pytest.raises(ope.InputError, match=message):
        flat_scores(logged()[0], make())


def test_a_logged_action_that_the_mask_rules_out_is_refused():
    episodes, weights = logged(action_mask=np.broadcast_to(np.arange(A) > 0, (N, H, A)))
    with pytest.raises(ope.InputError, match="action_mask rules it out"):
        flat_scores(episodes, ope.Policies(linear, weights))


def test_a_policy_that_returns_probabilities_is_not_read_as_logits():
    rng = np.random.default_rng(0)
    seen, weights = rng.normal(size=(6, 3, 4)), rng.normal(size=(2, 4, 3))
    episodes = ope.Episodes(np.zeros((6, 3)), np.full(6, 3), None, rng.integers(3, size=(6, 3)), seen)
    odds = np.exp(seen @ weights[:, None])
    expected = np.log(np.take_along_axis(odds, episodes.actions[None, ..., None], -1)[..., 0] / odds.sum(-1))
    for apply in (lambda w, x: x @ w, lambda w, x: jax.nn.softmax(x @ w)):
        np.testing.assert_allclose(
            ope.score(episodes, ope.Policies(apply, weights)).logp, expected, atol=1e-5
        )


@pytest.mark.parametrize(
    ("given", "message"), [(["a.msgpack"], "Load a file first"), ({"a": np.ones(2)}, "is a dict")]
)
def test_checkpoints_that_are_not_a_list_of_arrays_are_refused(given, message):
    with pytest.raises(ope.InputError, match=message):
        ope.Policies.from_checkpoints(np.dot, given)


def test_one_row_of_logits_that_sums_to_one_is_not_taken_for_probabilities():
    seen = np.random.default_rng(0).normal(size=(700, 20, 2)).astype(np.float32)
    seen[[0, -1], 0] = 0.3, 0.7
    lengths = np.append(np.full(683, 3), np.zeros(17, int))  # one step more than a block, and mostly padding
    seen[682, 2] = 0.3, 0.7
    episodes = ope.Episodes(seen[..., 0], lengths, np.full((700, 20), -0.7), np.zeros((700, 20), int), seen)
    bare, named = (ope.Policies.from_functions([f]) for f in (lambda x: x, ope.Categorical))
    np.testing.assert_allclose(*(ope.score(episodes, x).logp for x in (bare, named)), 1e-6, equal_nan=False)
    found = (
        ope.evaluate(episodes, x, gamma=1, q=None).evidence.estimates.value["wis"] for x in (bare, named)
    )
    np.testing.assert_allclose(*found, 1e-6)


def test_bare_logits_are_judged_by_the_log_and_not_by_a_small_batch():
    rng = np.random.default_rng(0)

    def episodes(logits):
        count = len(logits)
        fields = {"actions": rng.integers(2, size=(count, 1)), "observations": np.float32(logits)[:, None]}
        return ope.Episodes(
            rng.random((count, 1)), np.ones(count, int), np.full((count, 1), np.log(0.5)), **fields
        )

    usual, odd = episodes(rng.normal(size=(200, 2))), episodes([[0.3, 0.7], [0.6, 0.4]])
    bare, named = (ope.Policies.from_functions([f]) for f in (lambda x: x, ope.Categorical))
    found = (ope.evaluate([usual, odd], x, q=None).evidence.estimates.value["wis"] for x in (bare, named))
    np.testing.assert_allclose(*found, 1e-6, equal_nan=False)
    with pytest.raises(ope.InputError, match="could be probabilities or logits"):
        ope.evaluate([episodes(np.zeros((200, 2))), odd], bare, q=None)
