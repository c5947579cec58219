from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from benchmarks import rollout_windows as windows

pytestmark = pytest.mark.usefixtures("quick_compilation")

STEPS, ENVS = 12, 3


def numbered(done):
    """Every reward is different, and so names its cell."""
    cells = np.arange(1.0, done.size + 1, dtype=np.float32).reshape(done.shape)
    return {"rewards": cells, "done": done}


def by_hand(rewards, done, terminated, at_reset, horizon):
    """(rewards, terminated, truncated) of each episode, in the order of their starts."""
    found, running = [], {}
    for step, env in np.ndindex(done.shape):
        if done[step - 1, env] if step else at_reset[env]:
            running[env] = [[], False, False]
            found.append(running[env])
        if env in running:
            episode = running[env]
            episode[0].append(rewards[step, env])
            if done[step, env] or len(episode[0]) == horizon:
                episode[1:] = terminated[step, env], not terminated[step, env]
                del running[env]
    return found


def listed(episodes):
    rows = zip(
        *jax.device_get((episodes.rewards, episodes.lengths, episodes.terminated, episodes.truncated)),
        strict=True,
    )
    return [[list(rewards[:length]), *flags] for rewards, length, *flags in rows if length]


compiled = jax.jit(ope.from_rollout, static_argnames=("horizon", "max_episodes"))


@given(st.integers(0, 10**6), st.floats(0, 1), st.sampled_from([4, STEPS * ENVS]))
def test_matches_a_plain_loop(seed, rate, rows):
    rng = np.random.default_rng(seed)
    done, at_reset = rng.random((STEPS, ENVS)) < rate, rng.random(ENVS) < 0.5
    done[:, 0], at_reset[0] = np.arange(STEPS) == 5, True  # one episode is sure to reach the horizon
    fields = numbered(done) | {"terminated": done & (rng.random(done.shape) < 0.5)}
    expected = by_hand(*fields.values(), at_reset, 5)
    cells = fields["rewards"]
    fields |= {"observations": {"x": cells[..., None] * [1, 2]}, "next_observations": {"x": cells + 0.5}}

    exact, left_out = ope.from_rollout(**fields, starts_at_reset=at_reset, horizon=5)
    assert listed(exact) == expected and left_out == 0 and exact.lengths.all()
    np.testing.assert_array_equal(exact.observations["x"][..., 1], 2 * exact.rewards)
    assert list(exact.final_observations["x"]) == [rewards[-1] + 0.5 for rewards, *_ in expected]
    for cut in (ope.from_rollout, compiled):
        fixed, left_out = cut(**fields, starts_at_reset=at_reset, horizon=5, max_episodes=rows)
        assert fixed.rewards.shape == (rows, 5)
        assert listed(fixed) == expected[:rows] and left_out == len(expected[rows:])


def test_the_first_fragment_counts_only_after_a_reset():
    fields = numbered(np.array([[0.0], [1], [0], [0], [1]]))
    assert listed(ope.from_rollout(**fields).episodes) == [[[3, 4, 5], True, False]]
    assert list(ope.from_rollout(**fields, starts_at_reset=True).episodes.lengths) == [2, 3]


def on_policy_value(episodes):
    return ope.estimate(episodes, ope.Scores(episodes.behavior_logp[None]), gamma=1.0, estimators=["wpdis"])


@pytest.mark.parametrize("outlasting", [40, 20])
def test_episodes_that_outlast_the_window_give_no_value(outlasting):
    done = np.zeros((STEPS, 40), bool)
    done[-2, outlasting:] = True
    fields = {"rewards": np.ones(done.shape), "behavior_logp": np.zeros(done.shape), "done": done}
    with pytest.raises(ope.InputError, match=f"About {outlasting / 40:.1%} .* horizon=12"):
        ope.from_rollout(**fields, starts_at_reset=True)
    found = on_policy_value(compiled(**fields, starts_at_reset=True, max_episodes=60).episodes)
    assert np.isnan(found.value["wpdis"]) and found.verdict["wpdis"] == ope.Verdict.UNRELIABLE
    found = on_policy_value(compiled(**fields, starts_at_reset=True, max_episodes=60, horizon=12).episodes)
    assert found.value["wpdis"] == pytest.approx(11 + outlasting / 40)


def test_a_window_in_which_nothing_begins():
    fields = numbered(np.zeros((STEPS, 40), bool)) | {"behavior_logp": np.zeros((STEPS, 40))}
    with pytest.raises(ope.InputError, match="No episode begins"):
        ope.from_rollout(**fields)
    found = on_policy_value(compiled(**fields, max_episodes=60).episodes)
    assert found.verdict["wpdis"] == ope.Verdict.NO_OVERLAP


def test_cut_episodes_do_not_bias_the_value_but_dropping_them_does():
    for way, (bias, noise, covered) in windows.simulate(100).items():
        if "from_rollout" in way:
            assert (abs(bias) < 3 * noise).all() and (noise < 0.007).all() and (covered >= 0.89).all(), way
        else:
            assert (bias < -0.15).all() and (covered < 0.1).all(), way


def test_a_running_state_over_windows_is_unbiased():
    @jax.jit
    def run(stacked):
        def add(state, fields):
            episodes, _ = ope.from_rollout(**fields, horizon=30, max_episodes=1024)
            return state.update(episodes, ope.score(episodes, ope.Tabular(windows.CANDIDATES))), None

        empty = ope.Running.init(candidates=2, horizon=30, gamma=windows.GAMMA, estimators=["wpdis"])
        return jax.lax.scan(add, empty, stacked)[0].result()

    found = run(jax.tree.map(lambda *x: np.stack(x), *map(windows.rollout, range(40))))
    assert (abs(found.value["wpdis"] - windows.TRUTH) < 3 * found.stderr["wpdis"]).all()
    assert (found.stderr["wpdis"] < 0.01 * windows.TRUTH).all() and found.verdict["wpdis"][0] == 0


def test_evaluate_takes_the_episodes():
    fields = windows.rollout(0)
    episodes, _ = ope.from_rollout(**fields, next_observations=np.roll(fields["observations"], -1, 0))
    report = ope.evaluate(episodes, ope.Tabular(windows.CANDIDATES), gamma=windows.GAMMA, q=None)
    for candidate, truth in zip(report.to_dict()["candidates"], windows.TRUTH, strict=True):
        assert candidate["lower"] < truth < candidate["upper"]


def as_fields(experience):
    return {"rewards": experience["rewards"], "done": experience["done"]}


from_buffer = jax.jit(
    partial(ope.from_buffer, fields=as_fields, starts_at_reset=True, horizon=3, max_episodes=40)
)


@pytest.mark.parametrize("kind", ["trajectory", "flat", "prioritised_flat"])
def test_buffers_partly_filled_full_and_wrapped(kind):
    flashbax = pytest.importorskip("flashbax")
    sizes = {"add_batch_size": ENVS, "sample_batch_size": 1}
    if kind == "trajectory":
        sizes |= {
            "sample_sequence_length": 1,
            "period": 1,
            "min_length_time_axis": 1,
            "max_length_time_axis": STEPS,
        }
    else:
        sizes |= {"max_length": STEPS * ENVS, "min_length": ENVS, "add_sequences": True}
    buffer = getattr(flashbax, f"make_{kind}_buffer")(**sizes)
    stream = numbered(np.random.default_rng(0).random((32, ENVS)) < 0.25)
    state, add = buffer.init(jax.tree.map(lambda x: x[0, 0], stream)), jax.jit(buffer.add)
    assert listed(from_buffer(state).episodes) == []
    for added in range(4, 33, 4):
        state = add(state, jax.tree.map(lambda x: x[added - 4 : added].T, stream))  # noqa: B023
        rewards, done = (stream[name][max(added - STEPS, 0) : added] for name in ("rewards", "done"))
        expected = by_hand(rewards, done, done, [added < STEPS] * ENVS, 3)
        assert listed(from_buffer(state).episodes) == expected
        if added in (8, 20):
            assert (
                listed(ope.from_buffer(state, as_fields, starts_at_reset=True, horizon=3).episodes)
                == expected
            )


def test_buffer_refusals():
    flashbax = pytest.importorskip("flashbax")
    example = {"rewards": np.float32(0), "done": np.False_}
    state = flashbax.make_flat_buffer(8, 2, 1).init(example)
    for call, message in [
        (
            lambda: ope.from_buffer(flashbax.make_trajectory_queue(8, 1, 1, 1).init(example), as_fields),
            "queue",
        ),
        (lambda: ope.from_buffer(state, {"rewards": "rewards"}), "must be a function"),
        (lambda: ope.from_buffer(state, lambda x: {"reward": x["rewards"]}), "Unknown field 'reward'"),
        (lambda: ope.from_buffer(state, lambda x: {"rewards": x["rewards"]}), "done is not an array"),
        (lambda: ope.from_buffer(state, as_fields), "No episode begins in these 0 steps"),
    ]:
        with pytest.raises(ope.InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.ones(STEPS)}, r"rewards has shape \(12,\)"),
        ({"done": np.ones((ENVS, STEPS))}, r"done has shape \(3, 12\)"),
        ({"observations": {"x": np.ones((STEPS + 1, ENVS))}}, r"observations\['x'\] has shape"),
        ({"starts_at_reset": np.ones(STEPS, bool)}, "starts_at_reset has shape"),
        ({"horizon": 0}, "horizon is 0"),
        ({"max_episodes": 2.5}, "max_episodes is 2.5"),
        ({"max_episodes": 10**12}, "cells"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ope.InputError, match=message):
        ope.from_rollout(**numbered(np.ones((STEPS, ENVS), bool)) | changes)


def test_jit_needs_a_number_of_rows():
    with pytest.raises(ope.InputError, match="pass max_episodes"):
        compiled(**numbered(np.ones((STEPS, ENVS), bool)))
