import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Counting, Masked, Mixed, Sampled, call

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig

COLUMNS = "obs action reward next_obs terminated truncated mask next_mask".split()  # noqa: SIM905
STEPS = {
    "obs": [[0.0], [1.0], [2.0], [0.0], [1.0]],
    "action": [3, 5, 3, 3, 5],
    "reward": [1, 2, 3, 4, 5],
    "next_obs": [[1.0], [2.0], [3.0], [1.0], [2.0]],
    "terminated": [0, 0, 1, 0, 0],
}


def columns_of(data):
    return {name: getattr(data, name) for name in COLUMNS}


def first_legal(_, mask):
    return mask.argmax()


def test_episodes_and_spaces_follow_from_the_values():
    data = rl.Dataset(**STEPS)
    assert (len(data), data.returns.tolist()) == (5, [6, 9])
    assert data.truncated.tolist() == [0, 0, 0, 0, 1]
    assert data.action_space == spaces.Discrete(3, start=3)
    np.testing.assert_equal([data.obs, data.next_obs], [STEPS["obs"], STEPS["next_obs"]])


def test_a_row_that_starts_elsewhere_begins_an_episode(caplog):
    data = rl.Dataset(**STEPS | {"terminated": [0] * 5})
    assert (data.returns.tolist(), data.next_obs[2, 0]) == ([6, 9], 3)
    assert "first row 3" in caplog.text


def test_it_shares_no_memory():
    given = {name: np.array(x, float) for name, x in STEPS.items()}
    data = rl.Dataset(**given)
    for array in *given.values(), data.obs, data.reward, data.action:
        array[...] = 0
    np.testing.assert_equal(columns_of(data), columns_of(rl.Dataset(**STEPS)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, 2, np.nan, 4, 5]}, "'reward', row 2, has no value"),
        ({"reward": [1, None, 3, 4, 5]}, "'reward', row 1, has no value"),
        ({"reward": [1, 2, 3, 4, np.inf]}, "'reward', row 4, is too large"),
        ({"reward": [1, 2, 3, 4]}, "'reward' has no row 4"),
        ({"obs": [[0], [1], [2, 2], [0], [1]]}, "'obs', row 2, has shape"),
        (
            {"action": [3, 5, 3.5, 3, 5], "action_space": gym.spaces.Discrete(6)},
            "'action', row 2, is not in",
        ),
        ({"action_space": spaces.Discrete(5)}, "'action', row 1, is not in Discrete"),
        ({"terminated": [0, 0, 2, 0, 0]}, "'terminated', row 2, is neither"),
        ({"mask": np.arange(30).reshape(5, 6) != 21}, "'action', row 3, is illegal"),
        ({name: [] for name in STEPS}, "no rows"),
    ],
)
def test_bad_input_names_the_column_and_the_row(change, message):
    with pytest.raises(rl.InputError, match=message):
        rl.Dataset(**STEPS | change)


@pytest.mark.parametrize("env", [Mixed, Masked, lambda: Masked("obs")])
def test_a_recording_survives_arrays_files_and_copies(env):
    data = rl.record(first_legal, env, 6, epsilon=0.5)
    data.save("log.safetensors")
    rebuilt = rl.Dataset(**columns_of(data))
    for twin in rebuilt, rl.Dataset.load("log.safetensors"), pickle.loads(pickle.dumps(data)):
        np.testing.assert_equal(columns_of(copy.copy(twin)), columns_of(data))
    assert data.mask[np.arange(len(data)), data.action].all()


@pytest.mark.parametrize("n_envs", [1, 3])
def test_it_records_what_evaluate_plays(n_envs):
    agent = DQNAgent.for_env("CartPole-v1", DQNConfig(recurrent="gru"), seed=0)
    env = gym.make_vec("CartPole-v1", n_envs, "sync")
    data = rl.record(agent, env, 7, seed=3, max_steps=12, epsilon=0.3)
    played = rl.evaluate(agent, "CartPole-v1", 7, seed=3, max_steps=12, epsilon=0.3)
    assert data.returns.tolist() == played.returns.tolist()
    assert 0 < data.truncated.sum() == played.capped < 7


def test_an_array_that_changes_in_place_is_copied():
    data = rl.record(lambda *_: 0, Counting, 2)
    assert (data.obs.ravel().tolist(), data.next_obs.ravel().tolist()) == (
        [0, 1, 2] * 2,
        [1, 2, 3] * 2,
    )


def test_each_frame_of_a_stack_is_stored_once(tmp_path):
    screen = spaces.Box(0, 255, (40, 40), "uint8")
    env, seen = gym.wrappers.FrameStackObservation(Sampled(screen), 4), []
    rl.evaluate(lambda *_: 0, env, 20, on_step=seen.append)
    rl.record(lambda *_: 0, env, 20).save("log")
    np.testing.assert_array_equal(rl.Dataset.load("log").next_obs, [x.next_obs for x in seen])
    assert (tmp_path / "log").stat().st_size < 1.03 * (100 + 4 * 20) * 1600


def test_other_files_are_explained(tmp_path):
    rl.Dataset(**STEPS).save("log")
    DQNAgent.for_env(Counting).save("agent")
    (tmp_path / "damaged").write_bytes((tmp_path / "log").read_bytes()[:-1] + b"?")
    causes = {
        "damaged": "checksum",
        "agent": "not the dataset",
        "a.csv": "from_table",
        "b": "no file",
    }
    for name, cause in causes.items():
        with pytest.raises(rl.FileError, match=cause):
            rl.Dataset.load(name)


def test_the_command_records_a_saved_agent(capsys):
    rl.run("CartPole-v1", "run", steps=10, episodes=1)
    shown = call(capsys, "record", "run", "--out", "log", "--episodes", 4, "--epsilon", 0.5)
    expected = rl.record(rl.load("run"), "CartPole-v1", 4, epsilon=0.5)
    np.testing.assert_equal(columns_of(rl.Dataset.load("log")), columns_of(expected))
    assert shown["steps"] == len(expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations={"at": np.arange(n + 1), "gear": np.ones((n + 1, 1), "float32")},
            actions=np.ones(n, int),
            rewards=[2.0] * n,
            terminations=[False] * (n - 1) + [n == 2],
            truncations=[False] * (n - 1) + [n != 2],
            infos={"action_mask": np.tile([0, 1], (n + 1, 1))},
        )
        for n in (2, 3)
    ]
    space = spaces.Dict(at=spaces.Discrete(9), gear=spaces.Box(0, 1, (1,)))
    made = minari.create_dataset_from_buffers(
        "mine/walk-v0", episodes, observation_space=space, action_space=spaces.Discrete(2)
    )
    for source in made, "mine/walk-v0", tmp_path / "mine/walk-v0":
        data = rl.Dataset.load(source)
        assert (data.returns.tolist(), data.next_obs["at"].tolist()) == ([4, 6], [1, 2, 1, 2, 3])
        assert (data.terminated.tolist(), data.mask.sum()) == ([0, 1, 0, 0, 0], 5)
    with pytest.raises(rl.FileError, match="minari download mine/absent-v0"):
        rl.Dataset.load("mine/absent-v0")
    monkeypatch.setattr(minari, "load_dataset", lambda _: __import__("absent_pyarrow"))
    with pytest.raises(rl.InputError, match=r"needs pyarrow.*\[minari\]"):
        rl.Dataset.load("mine/arrow-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minaris_own_recording_of_taxi_has_no_masks(tmp_path, monkeypatch, caplog):
    minari, _ = pytest.importorskip("minari"), pytest.importorskip("jax")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    name = max(x for x in gym.registry if x.startswith("Taxi-"))
    with minari.DataCollector(gym.make(name, max_episode_steps=12)) as env:
        env.reset(seed=0)
        for step in range(12):
            env.step(step % 6)
        data = rl.Dataset.load(env.create_dataset("mine/taxi-v0"))
    short = {"steps": 8, "episodes": 1, "eval_max_steps": 3}
    assert rl.run(data, eval_env=name, **short).evaluation
    assert rl.run(name, dataset=data, pretrain_updates=2, **short).agent.spec.masked
    assert "every action counts as legal" in caplog.text


@pytest.mark.parametrize("name", ["log.npz", "main_data.hdf5"])
def test_arrays_in_another_format_are_not_called_damaged(name):
    with open(name, "wb") as file:
        np.savez(file, obs=np.ones(3))
    with pytest.raises(rl.FileError, match=r"pass them to `rl.Dataset`"):
        rl.Dataset.load(name)
