"""Other libraries' files."""

import base64
import json
import pickle

import gymnasium as gym
import h5py
import lz4.frame
import minari
import numpy as np
import pandas as pd
import pytest
from minari.data_collector import EpisodeBuffer

import ope_jax as ope
from tests.logs.samples import figures


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def batch(episode, t, done, **more):
    fixed = {"actions": [0] * len(t), "rewards": [1.0] * len(t), "action_prob": [0.5] * len(t)}
    return {"type": "SampleBatch", "eps_id": episode, "t": t, "dones": done} | fixed | more


def test_rllib_fragments_are_one_episode(read_text):
    fragments = [
        batch([9], [t], [t == 2], action_prob=[0.25], prob_x=[p]) for t, p in enumerate([0.5, 0.125, 0.25])
    ]
    assert figures(read_text(lines(*fragments[::-1]), "out.json"))["pdis"] == pytest.approx(4)


def test_rllib_interleaved_episodes_with_new_flags_and_a_late_start(read_text):
    one = batch([1, 2, 3, 1], [0, 0, 5, 1], None, terminateds=[0, 0, 1, 1], truncateds=[0, 1, 0, 0])
    del one["dones"], one["type"]
    log = read_text(lines({"type": "MultiAgentBatch", "policy_batches": {"default_policy": one}}), "out.json")
    assert list(log.steps.lengths) == [2, 1] and list(log.steps.truncated) == [False, True]
    assert "1 of 3 episodes start late" in log.notes[-1]


def test_rllib_logits_are_used_only_if_they_give_the_propensities(read_text):
    fitting = batch([1], [0], [True], action_dist_inputs=[[np.log(2), 0, 0]])
    np.testing.assert_allclose(read_text(lines(fitting), "a.json").steps.behavior_probs, [[0.5, 0.25, 0.25]])
    q_values = read_text(lines(fitting | {"action_dist_inputs": [[9, 0, 0]]}), "a.json")
    assert q_values.steps.behavior_probs is None and "not used" in q_values.notes[-1]


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_rllib_compressed_observations(protocol, read_text):
    seen = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    record = batch(
        [1, 1], [0, 1], [False, True], obs=packed(seen, protocol), new_obs=packed(seen + 1, protocol)
    )
    steps = read_text(lines(record), "out.json").steps
    assert steps.observations.tolist() == seen.tolist() and steps.final_observations.tolist() == [[4, 5, 6]]


def test_a_pickle_in_a_log_is_never_run(read_text, tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for content in Writes(), np.array([Writes()], object), np.array([None], object):
        text = lines(batch([1], [0], [True], obs=packed(content)))
        with pytest.raises(ope.InputError, match="obs cannot be read at line 1"):
            read_text(text, "out.json")
    assert read_text(text, "out.json", columns={"observation": None}).steps.observations is None
    np.savez(tmp_path / "log.npz", rewards=np.array([Writes()]), actions=[0], observations=[0])
    with pytest.raises(ope.InputError, match="cannot be read"):
        ope.read(tmp_path / "log.npz")
    assert not (tmp_path / "ran").exists()


def test_rllib_refuses_several_agents_and_cut_lines(read_text):
    with pytest.raises(ope.InputError, match="several agents"):
        read_text(lines(batch([1, 1], [0, 0], [True, True], agent_index=[0, 1])), "out.json")
    with pytest.raises(ope.InputError, match="Line 2"):
        read_text((lines(batch([1], [0], [True])) * 2)[:-9], "out.json")


def test_rllib_tabular_parquet_in_a_folder(tmp_path):
    for run, ids in (2, ["ab", "cd"]), (10, ["ab", "cd"]):
        (tmp_path / f"run-{run}").mkdir()
        rows = {"eps_id": ids, "agent_id": None, "obs": [packed(np.array([run, 0.5]))] * 2, "actions": [0, 1]}
        rows |= {
            "rewards": float(run),
            "terminateds": run == 10,
            "truncateds": False,
            "action_logp": np.log(0.5),
        }
        pd.DataFrame(rows | {"action_dist_inputs": [[0.3, 0.3]] * 2}).to_parquet(
            tmp_path / f"run-{run}/0.parquet"
        )
    steps = ope.read(tmp_path).steps
    assert list(steps.rewards) == list(steps.observations[:, 0]) == [2, 10, 2, 10]
    assert steps.behavior_probs.shape == (4, 2) and steps.terminated.all()


FLAT = {
    "observations": np.arange(10.0).reshape(5, 2),
    "actions": np.linspace(-1, 1, 5)[:, None],
    "rewards": np.arange(5.0)[:, None],
    "terminals": np.array([0, 1.0, 0, 0, 0]),
    "timeouts": np.array([0, 0, 0, 1, 0], bool),
}


@pytest.mark.parametrize("kind", ["memory", "npz", "hdf5"])
def test_flat_arrays(kind, tmp_path):
    np.savez(tmp_path / "log.npz", **FLAT)
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(FLAT | {"metadata/algorithm": "SAC", "metadata/policy/weight": np.ones(3)})
    steps = ope.read(FLAT if kind == "memory" else tmp_path / f"log.{kind}").steps
    assert list(steps.lengths) == [2, 2, 1] and list(steps.unfinished) == [False, False, True]
    assert list(steps.terminated) == [True, False, False] and list(steps.rewards) == [0, 1, 2, 3, 4]
    assert steps.behavior_logp is None and steps.actions.shape == (5, 1) and steps.actions.dtype.kind == "f"


def test_d3rlpy_dump(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["num_episodes"] = 11
        for i in range(11):
            file.update({f"observations_{i}": np.full((2, 3), 0.5), f"actions_{i}": [[0.0], [1.0]]})
            file.update({f"rewards_{i}": [[i], [0.0]], f"terminated_{i}": i == 10})
    steps = ope.read(tmp_path / "log.h5").steps
    assert list(steps.rewards[::2]) == list(range(11)) and list(steps.actions[:2]) == [0, 1]
    assert list(steps.terminated) == [False] * 10 + [True] and not steps.unfinished.any()


def test_hdf5_that_overstates_its_size_is_refused(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for name in FLAT:
            file.create_dataset(name, (2**36,), "f4", chunks=(1024,))
    with pytest.raises(ope.InputError, match="unpacks to more than"):
        ope.read(tmp_path / "log.h5")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_data_sets_that_minari_writes(storage, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rng = np.random.default_rng(0)
    buffers = [
        EpisodeBuffer(
            observations={"at": rng.random((n + 1, 2, 2), np.float32), "room": (rng.integers(0, 3, n + 1),)},
            actions=rng.integers(0, 3, n),
            rewards=list(rng.random(n)),
            terminations=[False] * (n - 1) + [n % 2 == 0],
            truncations=[False] * (n - 1) + [n % 2 == 1],
            infos={"p": np.r_[0, rng.uniform(0.1, 1, n)]},
        )
        for n in range(1, 13)
    ]
    seen = gym.spaces.Dict(at=gym.spaces.Box(0, 1, (2, 2)), room=gym.spaces.Tuple([gym.spaces.Discrete(3)]))
    minari.create_dataset_from_buffers(
        "toy-v0", buffers, observation_space=seen, action_space=gym.spaces.Discrete(4), data_format=storage
    )
    log = ope.read(tmp_path / "toy-v0", columns={"behavior_prob": "infos.p"}, baselines="uniform")
    assert log.step_candidates.probs.shape[-1] == 4
    for i, episode in enumerate(buffers):
        found, n = log.steps.take(np.array([i])), len(episode.rewards)
        features = np.c_[episode.observations["at"].reshape(-1, 4), episode.observations["room"][0]]
        np.testing.assert_array_equal(np.r_[found.observations, found.final_observations], features)
        np.testing.assert_array_equal(found.rewards, episode.rewards)
        np.testing.assert_array_equal(found.actions, episode.actions)
        np.testing.assert_allclose(np.exp(found.behavior_logp), episode.infos["p"][1:])
        assert (found.terminated[0], found.truncated[0]) == (n % 2 == 0, n % 2 == 1)


def test_vowpal_wabbit_probabilities_follow_the_listed_actions(read_text):
    first = {
        "_label_cost": -2,
        "_label_probability": 0.7,
        "_label_Action": 3,
        "a": [3, 1, 2],
        "p": [0.7, 0.2, 0.1],
    }
    second = first | {
        "_label_Action": 2,
        "a": [2, 1],
        "p": [0.7, 0.3],
        "pdrop": 0.75,
        "c": {"u": {"age": 4.5}},
    }
    text = lines(first, second, first | {"_skipLearn": True})
    log = read_text(text, "log.json", baselines="uniform", columns={"observation": "c"})
    steps = log.steps
    assert (list(steps.actions), list(steps.rewards), list(steps.weights)) == ([2, 1], [2, 2], [1, 4])
    assert steps.behavior_probs.tolist() == [[0.2, 0.1, 0.7], [0.3, 0.7, 0]]
    assert log.step_candidates.probs[0, 1].tolist() == [0.5, 0.5, 0]
    assert steps.observations.tolist() == [[0], [4.5]] and "1 events are marked _skipLearn" in log.notes[0]
