from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.core import budgets
from ope_jax.core.arrays import log
from ope_jax.core.episodes import Episodes
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Verdict
from ope_jax.core.steps import pack
from ope_jax.models.counts import solution as tabular
from ope_jax.models.counts.behavior import count_behavior
from ope_jax.models.counts.mdp import FoldMatrices
from ope_jax.models.counts.solution import HIDDEN_STATE, TOO_SMALL, fit_tabular
from ope_jax.worlds import catalog


def log_of(states, actions, rewards, **more):
    rewards = np.array(rewards, float)
    fields = {"lengths": np.full(len(rewards), rewards.shape[1]), **{k: np.array(x) for k, x in more.items()}}
    observations = None if states is None else np.array(states)
    return pack(Episodes(rewards=rewards, actions=np.array(actions), observations=observations, **fields))


def solved(steps, probs, gamma, **task):
    return fit_tabular(steps, probs, ope.Task(gamma, **task))


def predict(model, steps):
    if steps.behavior_logp is None:
        return model.predict(steps)
    ratios = log(model.probs[:, steps.observations, steps.actions]) - steps.behavior_logp
    return model.predict(steps) | {"log_marginal": model.log_marginal(steps, ratios)}


def direct(steps, probs, gamma, **options):
    v = predict(solved(steps, np.array(probs), gamma, **options), steps)["v"]
    return np.average(v[:, steps.starts], 1, steps.weights)


def setting(count, seed=0, **shape):
    world = catalog.random_mdp(seed, **{"states": 5, "actions": 2, **shape})
    behavior = catalog.random_policy(world, seed + 1, 0.3)
    probs = np.stack([catalog.random_policy(world, seed + k, 1.5) for k in (2, 3)])
    return world, behavior, probs, pack(world.sample(behavior, count, seed))


def test_next_action_comes_from_the_next_state():
    steps = log_of([[0, 1], [0, 1]], [[0, 0], [0, 1]], [[0, 1], [0, 10]])
    assert direct(steps, [[[1, 0], [0, 1]]], 0.9) == pytest.approx(9)


def test_value_is_the_mean_over_the_candidate():
    assert direct(log_of([[0], [0]], [[0], [1]], [[0], [1]]), [[[0.7, 0.3]]], 1) == pytest.approx(0.3)


@pytest.mark.parametrize("flags", [{}, {"terminated": [False], "truncated": [True]}, {"terminated": [False]}])
def test_time_limit_and_continuing_value(flags):
    steps = log_of([[0] * 5], [[0] * 5], [[1] * 5], **flags)
    assert direct(steps, [[[1]]], 0.9) == pytest.approx(4.0951)
    model = solved(steps, np.ones((1, 1, 1)), 0.9, continuing=True)
    assert predict(model, steps)["v"] == pytest.approx(10)
    assert predict(model, steps)["v_end"] == pytest.approx(10)
    assert model.findings == [TOO_SMALL]


def test_terminated_wins_when_both_flags_are_set():
    ends = {"terminated": [True, False], "truncated": [True, True], "final_observations": [1, 1]}
    steps = log_of([[0], [1]], [[0], [0]], [[1], [1]], **ends)
    fields = predict(solved(steps, np.ones((1, 2, 1)), 0.9, continuing=True), steps)
    np.testing.assert_allclose(fields["q"], [[1, 10]])
    np.testing.assert_allclose(fields["v_end"], [[0, 10]])


@pytest.mark.parametrize("states", [[0, 0, 0], [0, 1, 0]])
def test_slow_discount_converges(states):
    steps = log_of([states], [[0] * 3], [[-1] * 3], terminated=[False])
    assert direct(steps, np.ones((1, 2, 1)), 0.99, continuing=True) == pytest.approx(-100)


def test_endless_candidate_is_named_and_spoils_no_other():
    actions = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    steps = log_of(np.zeros((3, 3), int), actions, -np.ones((3, 3)), lengths=[1, 2, 3], terminated=[True] * 3)
    model = solved(steps, np.array([[[0.9, 0.1]], [[1, 0]]]), 1)
    assert predict(model, steps)["v"][0] == pytest.approx(-10)
    assert [f.candidate for f in model.findings if "not converged" in f.reason] == [1]


def test_row_weights_count():
    assert direct(log_of([[0], [0]], [[0], [0]], [[1], [0]], weights=[1, 4]), [[[1]]], 1) == pytest.approx(
        0.2
    )


def test_unseen_action_is_valued_like_the_seen_and_reported():
    steps = log_of([[0]] * 20, [[0]] * 20, [[-5]] * 20)
    model = solved(steps, np.array([[[1, 0]], [[0.5, 0.5]]]), 1)
    assert predict(model, steps)["v"] == pytest.approx(-5)
    assert [(f.candidate, f.about, f.verdict) for f in model.findings] == [(1, "dm", Verdict.UNRELIABLE)]


def test_matches_dense_planning_on_the_other_folds():
    world, _, probs, steps = setting(300, horizon=6, stop=0.1)
    fields = predict(solved(steps, probs, 0.9), steps)
    own = steps.folds(tabular.FOLDS, 0) == 0
    rest, held = steps.take(np.flatnonzero(~own)), steps.take(np.flatnonzero(own))
    after = np.roll(rest.observations, -1)
    after[rest.starts + rest.lengths - 1] = rest.final_observations
    counts, paid = np.zeros((6, 2, 6)), np.zeros((6, 2, 1))
    np.add.at(counts, (rest.observations, rest.actions, after), 1)
    np.add.at(paid, (rest.observations, rest.actions, 0), rest.rewards)
    visits = np.maximum(counts.sum(-1, keepdims=True), 1)
    q = replace(world, transition=counts / visits, reward=paid / visits).q_values(probs, 0.9)
    at = own[steps.episode]
    np.testing.assert_allclose(fields["q"][:, at], q[:, held.step, held.observations, held.actions])
    np.testing.assert_allclose(
        fields["v"][:, at], (q * probs[:, None]).sum(-1)[:, held.step, held.observations]
    )
    policies = np.concatenate([probs, (visits / visits.sum(1, keepdims=True))[None, ..., 0]])
    occupancy = [np.tile(np.bincount(rest.observations[rest.starts], minlength=6), (3, 1))]
    for _ in range(5):
        occupancy.append(np.einsum("ks,ksa,saz->kz", occupancy[-1], policies, counts / visits))
    there = np.stack(occupancy, 1)[:, held.step, held.observations]
    ratio = there[:2] / there[2] * probs[:, held.observations, held.actions] / np.exp(held.behavior_logp)
    np.testing.assert_allclose(np.exp(fields["log_marginal"][:, at]), ratio)


@pytest.mark.parametrize("ends", ["flags", "no final", "none", "done at the limit", "unfinished"])
def test_every_way_of_logging_ends_finds_the_true_value(ends):
    world, _, probs, steps = setting(6000, horizon=5, stop=0.1)
    if ends != "flags":
        steps = replace(steps, final_observations=None)
    if ends in ("none", "done at the limit"):
        steps = replace(steps, terminated=None if ends == "none" else np.ones(6000, bool), truncated=None)
    if ends == "unfinished":
        cut = (np.arange(6000) % 2 == 0) & (steps.lengths > 2)
        flags = {"terminated": steps.terminated & ~cut, "truncated": steps.truncated & ~cut}
        steps = pack(replace(steps.to_episodes(), lengths=np.where(cut, 2, steps.lengths), **flags))
    model = solved(steps, probs, 1)
    assert len(model.planner.tables) == 1 and not model.findings
    np.testing.assert_allclose(direct(steps, probs, 1), world.values(probs, 1), rtol=0.02)


def test_episodes_that_end_by_themselves_have_no_time_limit():
    world, _, probs, steps = setting(4000, horizon=200, stop=0.3)
    assert solved(steps, probs, 1).stationary
    np.testing.assert_allclose(direct(steps, probs, 1), world.values(probs, 1), rtol=0.05)


def test_rewards_that_depend_on_the_step_get_a_table_for_each():
    world, _, probs, steps = setting(3000, horizon=4)
    steps = replace(steps, rewards=steps.rewards + 3 * (steps.step == 0))
    assert not solved(steps, probs, 0.5).findings
    np.testing.assert_allclose(direct(steps, probs, 0.5), world.values(probs, 0.5) + 3, atol=0.04)


def test_hidden_state_is_found_and_ratios_cover_the_whole_history():
    world = catalog.model_fail()
    steps = pack(world.sample(catalog.coin_policy(world, 0.88), 64, 0))
    model = solved(steps, catalog.coin_policy(world, 0.12)[None], 1)
    assert HIDDEN_STATE in model.findings
    ratios = np.where(steps.actions == 0, 0.12 / 0.88, 0.88 / 0.12).reshape(-1, 2)
    np.testing.assert_allclose(np.exp(predict(model, steps)["log_marginal"][0]), ratios.cumprod(1).ravel())


@given(st.integers(0, 999), st.integers(1, 40), st.sampled_from([0, 0.3]), st.booleans())
def test_any_batch_any_memory_and_any_company_give_the_same(seed, count, stop, continuing):
    world, behavior, probs, steps = setting(count, seed, states=40, horizon=7, stop=stop)
    whole = predict(solved(steps, probs, 0.9, continuing=continuing), steps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budgets, "KEPT_TABLE_CELLS", 0)
        patch.setattr(budgets, "TABLE_BLOCK_CELLS", 1)
        model = solved(steps, np.concatenate([probs, probs * np.nan]), 0.9, continuing=continuing)
    rows = np.arange(count)[::-2]
    for name, part in predict(model, steps.take(rows)).items():
        np.testing.assert_allclose(
            part[:2], whole[name][:, rows if name == "v_end" else steps.where(rows)], 1e-6, 1e-9
        )
    longer = predict(model, pack(replace(world, horizon=12).sample(behavior, 20, seed + 1)))
    assert np.isfinite(longer["q"][:2]).all() and (longer["log_marginal"][:2] < np.inf).all()


@given(st.integers(0, 999), st.sampled_from([0, 0.01, 0.5]))
def test_sparse_product_matches_dense(seed, fill):
    rng = np.random.default_rng(seed)
    dense = rng.normal(size=(2, 70, 90)) * (rng.random((70, 90)) < fill)
    rows, columns = np.nonzero(dense[0])
    x = rng.normal(size=(2, 90, 3))
    np.testing.assert_allclose(
        FoldMatrices(rows, columns, dense[:, rows, columns], (70, 90)) @ x, dense @ x, atol=1e-12
    )


def test_icu_sepsis(data):
    world, expert, _ = catalog.icu_sepsis(data / "icu_sepsis" / "dynamics.npz")
    steps = pack(world.sample(expert, 2000, 0))
    model = solved(steps, np.stack([expert, np.full_like(expert, 1 / 25)]), 1)
    assert predict(model, steps)["v"][0, steps.starts].mean() == pytest.approx(0.7818, abs=0.03)
    assert HIDDEN_STATE not in model.findings
    assert any(f.candidate == 1 and f.verdict == Verdict.UNRELIABLE for f in model.findings)


def test_rare_states_get_no_absurd_ratio(data):
    world, expert, _ = catalog.icu_sepsis(data / "icu_sepsis" / "dynamics.npz")
    steps = pack(world.sample(0.8 * expert + 0.2 / 25, 3000, 503))  # its counts hold a near-closed loop
    assert np.exp(predict(solved(steps, expert[None], 1), steps)["log_marginal"]).max() < 300


def test_bad_input_is_named():
    with pytest.raises(InputError, match="observations is 3 at episode 1, step 0"):
        ope.fit_q(
            ope.Log(log_of([[0], [3]], [[0], [0]], [[1], [1]])), ope.Tabular(np.ones((1, 2, 1))), gamma=1
        )
    with pytest.raises(InputError, match="discount below 1"):
        solved(log_of([[0]], [[0]], [[1]]), np.ones((1, 2, 1)), 1, continuing=True)
    with pytest.raises(InputError, match="actions is 2 at episode 0"):
        ope.evaluate(
            ope.Log(log_of(None, [[2]], [[1]])), ope.ActionProbs(np.full((1, 1, 1, 2), 0.5)), gamma=1
        )


@pytest.mark.parametrize("seed", range(3))
def test_counted_behavior_without_observations(seed):
    steps = log_of(None, [[0], [0], [0], [1]], [[1], [1], [1], [5]])
    chosen = count_behavior(steps, 2, seed).probs(steps)[np.arange(4), steps.actions]
    assert np.mean(0.5 / chosen * steps.rewards) == pytest.approx(3)


def test_counted_behavior_is_close_and_never_rules_out_a_logged_action():
    _, behavior, _, steps = setting(3000)
    np.testing.assert_allclose(
        count_behavior(steps, 2, 0).probs(steps), behavior[steps.observations], atol=0.04
    )
    few = count_behavior(log_of([[10**15]], [[0]], [[0]]), 2, 0)
    assert (few.probs(steps)[np.arange(len(steps.actions)), steps.actions] > 0).all()
