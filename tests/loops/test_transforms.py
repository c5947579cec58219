"""The pure layer inside a user's jit, vmap, scan and grad, and lowered for a GPU."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ope_jax as ope
from tests.reference import SEVEN, random_log

pytestmark = pytest.mark.usefixtures("quick_compilation")

K, N, H, A, FEATURES = 2, 16, 5, 3, 4
GAMMA = 0.9


def linear(weights, observations):
    return jnp.tanh(observations) @ weights


def masked_log(seed):
    """NaN and nonsense in all padding, an empty row, unfinished episodes, and a third of actions masked."""
    rng = np.random.default_rng(seed)
    lengths = np.append(rng.integers(1, H + 1, N - 1), 0)
    real = np.arange(H) < lengths[:, None]
    actions = rng.integers(0, A, (N, H))
    mask = (rng.random((N, H, A)) < 0.5) | (np.arange(A) == actions[..., None])
    return ope.Episodes(
        rewards=np.where(real, rng.normal(1, 1, (N, H)), np.nan),
        lengths=lengths,
        behavior_logp=np.where(real, -np.log(mask.sum(-1)), np.nan),
        actions=np.where(real, actions, -7),
        observations=np.where(real[..., None], rng.normal(size=(N, H, FEATURES)), np.nan),
        action_mask=mask & real[..., None],
        terminated=rng.random(N) < 0.8,
    )


PARAMS = 0.3 * np.random.default_rng(0).normal(size=(K, FEATURES, A))


def scored(params, episodes):
    _, model = random_log(0, N, H, K, padding=0.0)
    real = jnp.arange(H) < episodes.lengths[:, None]
    q, v = (jnp.where(real, x, np.nan) for x in (model.q, model.v))
    return replace(ope.score(episodes, ope.Policies(linear, params)), q=q, v=v)


def estimated(params, episodes, gamma=GAMMA, estimators=SEVEN):
    return ope.estimate(episodes, scored(params, episodes), gamma=gamma, estimators=estimators)


def test_jit_vmap_and_scan_trace_once_and_agree():
    traces = []

    def value(episodes, gamma):
        traces.append(1)
        found = estimated(PARAMS, episodes, gamma, ["wdr"])
        return jnp.stack([found.value["wdr"], found.stderr["wdr"]])

    logs, gammas = [masked_log(seed) for seed in range(3)], np.float32([0.5, 0.9, 1.0])
    stacked = jax.tree.map(lambda *x: np.stack(x), *logs)
    expected = np.stack(list(map(jax.jit(value), logs, gammas)))
    assert len(traces) == 1 and np.isfinite(expected).all()
    for transformed in (
        jax.vmap(value),
        lambda *x: jax.lax.scan(lambda _, one: (None, value(*one)), None, x)[1],
    ):
        traces.clear()
        traced = jax.jit(transformed).trace(stacked, gammas)
        assert len(traces) == 1 and "callback" not in str(traced.jaxpr)
        np.testing.assert_allclose(traced.lower().compile()(stacked, gammas), expected, rtol=1e-4)


def whole(params, episodes):
    found = estimated(params, episodes)
    return jnp.stack([*found.value.values(), *found.stderr.values()])


def running(params, episodes):
    state = ope.Running.init(candidates=K, horizon=H, gamma=GAMMA, estimators=["wpdis"])
    batches = jax.tree.map(lambda x: x.reshape(2, N // 2, *x.shape[1:]), episodes)

    def add(state, batch):
        return state.update(batch, ope.score(batch, ope.Policies(linear, params))), None

    found = jax.lax.scan(add, state, batches)[0].result()
    return jnp.stack([found.value["wpdis"], found.stderr["wpdis"]])


@pytest.mark.parametrize("outputs", [whole, running])
def test_gradients_match_finite_differences(outputs):
    rng, episodes = np.random.default_rng(1), masked_log(3)
    with jax.enable_x64():
        shape = jax.eval_shape(outputs, PARAMS, episodes).shape
        both = jax.jit(jax.value_and_grad(lambda params, pick: (outputs(params, episodes) * pick).sum()))
        for pick in np.eye(np.prod(shape)).reshape(-1, *shape):
            direction = rng.normal(size=PARAMS.shape)
            up, down = (both(PARAMS + sign * 1e-6 * direction, pick)[0] for sign in (1, -1))
            slope = (both(PARAMS, pick)[1] * direction).sum()
            np.testing.assert_allclose(slope, (up - down) / 2e-6, rtol=1e-5, atol=1e-8)


def test_gradient_of_the_bound_is_finite_in_float32_even_with_no_overlap():
    @jax.jit
    @jax.grad
    def gradient(params, episodes):
        found = estimated(params, episodes, estimators=["is", "wdr"])
        return sum(x.sum() for x in (*found.lower.values(), *found.value.values()))

    episodes = masked_log(4)
    forbidden = np.ones_like(episodes.action_mask) & (np.arange(A) != episodes.actions[..., None])
    found = gradient(PARAMS, episodes)
    assert np.isfinite(found).all() and (found != 0).all()
    assert np.isfinite(gradient(300 * PARAMS, episodes)).all()
    assert np.isfinite(gradient(PARAMS, replace(episodes, action_mask=forbidden))).all()


def for_cuda(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()
    assert "callback" not in text
    return text


def assert_full_precision(text):
    products = re.findall(r".*stablehlo\.dot_general.*", text)
    assert products and [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.parametrize(
    ("horizon", "estimators"),
    [(H, SEVEN), (200, ["wpdis"]), (H, ["clip", "switch", "shrink", "psis", "magic", "mis", "mdr", "auto"])],
)
def test_estimate_lowers_for_cuda_at_full_precision(horizon, estimators):
    episodes, scores = random_log(0, 40, horizon, K)
    scores = replace(scores, log_marginal=scores.logp, uncovered=np.zeros((K, 40)))
    assert_full_precision(
        for_cuda(partial(ope.estimate, gamma=GAMMA, estimators=estimators), episodes, scores)
    )


def test_gradient_lowers_for_cuda_at_full_precision():
    def bound(scores, episodes):
        return ope.estimate(episodes, scores, gamma=GAMMA, estimators=["wdr"]).lower["wdr"].sum()

    assert_full_precision(for_cuda(jax.grad(bound), *random_log(0)[::-1]))


def test_running_state_lowers_for_cuda_at_full_precision():
    def run(episodes, scores):
        state = ope.Running.init(candidates=K, horizon=H, gamma=GAMMA, estimators=["wdr"])
        return state.update(episodes, scores).merge(state).result()

    episodes, scores = random_log(0, N, H, K)
    episodes = replace(episodes, terminated=np.arange(N) > 3)
    assert_full_precision(for_cuda(run, episodes, replace(scores, uncovered=np.zeros((K, N)))))


def test_scoring_and_cutting_lower_for_cuda():
    episodes = masked_log(0)
    tabular = replace(episodes, observations=episodes.actions)

    def from_buffer(experience, index, full):
        state = SimpleNamespace(experience=experience, current_index=index, is_full=full)
        return ope.from_buffer(state, dict, max_episodes=N)

    rollout = {"rewards": np.ones((H, N)), "done": np.ones((H, N), bool)}
    for function, *arguments in [
        (ope.score, episodes, ope.Policies(linear, PARAMS)),
        (ope.score, episodes, ope.ActionProbs(np.ones((K, N, H, A)) / A)),
        (ope.score, tabular, ope.Tabular(np.ones((K, A, A)) / A)),
        (lambda fields: ope.from_rollout(**fields, max_episodes=N), rollout),
        (from_buffer, rollout, 2, True),
    ]:
        assert "stablehlo.gather" in for_cuda(function, *arguments)
