import io
import json
import pickle
import pickletools
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import Sampled

import rl_toolkit as rl
from rl_toolkit.cli.main import main

SAMPLES = Path(__file__).parents[3] / "shared/data/sb3"
WEIGHT, BIAS = np.arange(12, dtype="<f4").reshape(4, 3), np.arange(4, dtype="<f4")


def pickled_tensor(name, key, array):
    def plain(value):
        return pickletools.optimize(pickle.dumps(value, 2))[2:-1]

    storage = (
        b"("
        + plain("storage")
        + b"ctorch\nFloatStorage\n"
        + plain(key)
        + plain("cpu")
        + plain(array.size)
        + b"tQ"
    )
    layout = plain(0) + plain(array.shape) + plain(tuple(x // 4 for x in array.strides))
    return plain(name) + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tRs"


def write_model(module="sb3_contrib.qrdqn.policies", kwargs=None, pickled=None):
    """A QR-DQN with three inputs, no hidden layer, two quantiles and two actions."""
    layer, inner = "quantile_net.quantile_net.0", io.BytesIO()
    tensors = pickled_tensor(f"{layer}.weight", "0", WEIGHT) + pickled_tensor(
        f"{layer}.bias", "1", BIAS
    )
    with zipfile.ZipFile(inner, "w") as weights:
        weights.writestr("archive/data.pkl", pickled or b"\x80\x02}" + tensors + b".")
        weights.writestr("archive/data/0", WEIGHT.tobytes())
        weights.writestr("archive/data/1", BIAS.tobytes())
    data = {
        "policy_class": {"__module__": module},
        "policy_kwargs": kwargs or {},
        "observation_space": {
            ":type:": "<class 'gym.spaces.box.Box'>",
            "dtype": "float32",
            "shape": [3],
        },
        "action_space": {
            ":type:": "<class 'gymnasium.spaces.discrete.Discrete'>",
            "n": "2",
            "_shape": [],
        },
        "gamma": 0.9,
    }
    with zipfile.ZipFile("model.zip", "w") as outer:
        outer.writestr("data", json.dumps(data))
        outer.writestr("policy.pth", inner.getvalue())
    return "model.zip"


def test_the_command_prints_the_file_that_it_wrote(capsys):
    assert main(["import", write_model(), "--out", "agent.safetensors", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"out": "agent.safetensors"}
    assert rl.load("agent.safetensors").config.head == "quantile"


def test_quantiles_come_before_actions_in_sb3():
    rl.import_sb3(write_model()).save("agent.safetensors")
    obs = np.array([1, -2, 3], "float32")
    np.testing.assert_allclose(
        rl.load("agent.safetensors").q_values(obs), (WEIGHT @ obs + BIAS).reshape(2, 2).mean(0)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"module": "stable_baselines3.common.policies"}, "common.policies"),
        ({"kwargs": {"features_extractor_class": "<class 'mine.Extractor'>"}}, "mine.Extractor"),
        ({"kwargs": {"activation_fn": "<class 'torch.nn.modules.activation.Mish'>"}}, "Mish"),
        ({"pickled": b"cos\nmkdir\n(X\x03\x00\x00\x00rantR."}, "os mkdir"),
    ],
)
def test_what_cannot_be_converted_is_named(changes, message):
    with pytest.raises(rl.FileError, match=message):
        rl.import_sb3(write_model(**changes))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "score", "spread"), [("dqn-CartPole-v1", 500, 0), ("qrdqn-Acrobot-v1", -69.1, 10)]
)
def test_the_samples_score_as_published(name, score, spread):
    if not SAMPLES.exists():
        pytest.skip("needs RL Zoo's trained agents")
    agent = rl.import_sb3(SAMPLES / f"{name}.zip")
    assert rl.evaluate(agent, name.partition("-")[2], episodes=50).mean == pytest.approx(
        score, abs=spread
    )


@pytest.mark.parametrize(
    ("name", "width", "n"), [("dqn-CartPole-v1", 4, 2), ("qrdqn-Acrobot-v1", 6, 3)]
)
def test_old_files_match_pytorch(name, width, n):
    torch = pytest.importorskip("torch")
    if not SAMPLES.exists():
        pytest.skip("needs RL Zoo's trained agents")
    with zipfile.ZipFile(SAMPLES / f"{name}.zip") as archive:
        weights = list(torch.load(io.BytesIO(archive.read("policy.pth"))).values())
    obs = np.random.default_rng(0).normal(size=(20, width)).astype("float32")
    x = torch.tensor(obs)
    for i in 0, 2, 4:
        x = (x.relu() if i else x) @ weights[i].T + weights[i + 1]
    found = rl.import_sb3(SAMPLES / f"{name}.zip").q_values(obs)
    np.testing.assert_allclose(found, x.reshape(20, -1, n).mean(1), rtol=1e-4)


@pytest.mark.parametrize("algo", ["stable_baselines3.DQN", "sb3_contrib.QRDQN"])
@pytest.mark.parametrize(
    ("policy", "space", "activation"),
    [
        ("MlpPolicy", gym.spaces.Box(-1, 1, (2, 3)), "Tanh"),
        ("MlpPolicy", gym.spaces.Box(-4, 4, (3,), "float16"), "GELU"),
        ("MlpPolicy", gym.spaces.MultiDiscrete(np.arange(1001) % 3 + 1), "ReLU"),
        ("MlpPolicy", gym.spaces.Discrete(5), "ELU"),
        ("MlpPolicy", gym.spaces.MultiDiscrete([2, 3]), "ReLU"),
        ("MlpPolicy", gym.spaces.Box(0, 255, (6, 7, 3), "uint8"), "ReLU"),
        ("CnnPolicy", gym.spaces.Box(0, 255, (40, 44, 3), "uint8"), "ReLU"),
    ],
)
def test_q_values_match_sb3s(algo, policy, space, activation, monkeypatch):
    package, name = algo.split(".")
    kind, torch = getattr(pytest.importorskip(package), name), pytest.importorskip("torch")
    monkeypatch.setitem(
        gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", lambda: Sampled(space))
    )
    model = kind(
        policy,
        Sampled(space),
        buffer_size=9,
        seed=0,
        policy_kwargs={"activation_fn": getattr(torch.nn, activation)},
    )
    model.save("model.zip")
    space.seed(0)
    obs = np.stack([space.sample() for _ in range(4)])
    given = model.policy.obs_to_tensor(obs)[0]
    expected = (model.q_net(given) if name == "DQN" else model.quantile_net(given).mean(1)).detach()
    np.testing.assert_allclose(
        rl.import_sb3("model.zip", "Own-v0").q_values(obs), expected, rtol=1e-4, atol=1e-7
    )


def test_vec_normalizes_statistics_come_along(capsys):
    mean, var, obs = np.array([-1e-3, 50, 0]), np.array([4, 100, 1e-8]), np.float32([1, -2, 3])
    seen = np.clip((obs - mean) / np.sqrt(var + 1e-8), -10, 10)
    flags = ["--obs-mean", "[-1e-3, 50, 0]", "--obs-var", str(var.tolist())]
    assert main(["import", write_model(), "--out", "agent.safetensors", *flags]) == 0
    expected = (WEIGHT @ seen + BIAS).reshape(2, 2).mean(0)
    np.testing.assert_allclose(rl.load("agent.safetensors").q_values(obs), expected, rtol=1e-5)
    for given, message in (
        ({"obs_mean": mean}, "both"),
        ({"obs_mean": [0], "obs_var": var}, "shape"),
    ):
        with pytest.raises(rl.InputError, match=message):
            rl.import_sb3("model.zip", **given)


CONFIG = """!!python/object/apply:collections.OrderedDict
- - - batch_size
    - 48
  - - n_timesteps
    - 50000.0
  - - normalize
    - {}
  - - policy
    - MlpPolicy
  - - train_freq
    - !!python/tuple
      - 8
      - step
"""


def test_zoos_config_is_a_recipe_and_a_sign_of_vec_normalize(caplog):
    (config := Path("CartPole-v1/config.yml")).parent.mkdir()
    config.write_text(CONFIG.format("false"))
    recipe = rl.Recipe.load(config, env="CartPole-v1")
    assert (recipe.batch_size, recipe.steps, recipe.train_freq) == (48, 50_000, 8)
    rl.import_sb3(write_model())
    assert not caplog.text
    config.write_text(CONFIG.format("true"))
    rl.import_sb3("model.zip", obs_mean=np.zeros(3), obs_var=np.ones(3))
    assert not caplog.text
    rl.import_sb3("model.zip")
    assert "under VecNormalize" in caplog.text


def test_a_zoo_entry_is_found_with_or_without_its_module(caplog):
    entries = {"default": 1, "CartPole-v1": 2, "gymnasium:Acrobot-v1": 3}
    Path("dqn.yml").write_text("".join(f"{k}: {{n_timesteps: {n}}}\n" for k, n in entries.items()))
    ids = "gymnasium:CartPole-v1", "Acrobot-v1"
    assert ([rl.Recipe.load("dqn.yml", env=x).steps for x in ids], caplog.text) == ([2, 3], "")
    assert rl.Recipe.load("dqn.yml", env="Taxi-v4").steps == 1
    assert "using its default" in caplog.text


def test_the_older_stable_baselines_is_called_that():
    with zipfile.ZipFile("old.zip", "w") as archive:
        archive.writestr("data", json.dumps({"policy": {}, "gamma": 0.99}))
    with pytest.raises(rl.FileError, match="older Stable Baselines"):
        rl.import_sb3("old.zip")


@pytest.mark.parametrize("normalized", [False, True])
def test_a_real_run_shows_whether_it_was_normalized(normalized, caplog):
    sb3 = pytest.importorskip("stable_baselines3")
    env = sb3.common.env_util.make_vec_env("MountainCar-v0", seed=0)
    env = sb3.common.vec_env.VecNormalize(env) if normalized else env
    model = sb3.DQN("MlpPolicy", env, seed=0).learn(150)
    model.save("model.zip")
    agent = rl.import_sb3("model.zip")
    assert ("under VecNormalize" in caplog.text) == normalized
    obs = seen = np.float32([[-0.5, 0.01]])
    if normalized:
        agent = rl.import_sb3("model.zip", obs_mean=env.obs_rms.mean, obs_var=env.obs_rms.var)
        seen = env.normalize_obs(obs)
    expected = model.q_net(model.policy.obs_to_tensor(seen)[0]).detach()
    np.testing.assert_allclose(agent.q_values(obs), expected, rtol=1e-4)


def test_a_long_multidiscrete_space_needs_the_environment():
    space = gym.spaces.MultiDiscrete([2] * 1001)
    pytest.importorskip("stable_baselines3").DQN("MlpPolicy", Sampled(space), buffer_size=9).save(
        "m"
    )
    with pytest.raises(rl.FileError, match="long MultiDiscrete"):
        rl.import_sb3("m.zip")
