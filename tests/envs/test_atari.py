from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from helpers import QUICK, call

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.agents.builder import CustomParts
from rl_toolkit.envs.factory import EnvFactory
from rl_toolkit.envs.vector import VectorStepper
from rl_toolkit.workflows.request import Request
from rl_toolkit.workflows.run import Options, perform

pytest.importorskip("ale_py")
TINY = QUICK | {"steps": 8, "buffer_size": 16, "net_arch": [4], "eval_max_steps": 5}
ZOO = """
atari:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 77
"""


@pytest.mark.parametrize(
    "env", ["PongNoFrameskip-v4", "ale_py:ALE/Pong-v5", "ale_py:Pong-v4", "Pong-v0", "Mine-v0"]
)
def test_it_is_known_under_any_id(env, monkeypatch):
    mine = EnvSpec("Mine-v0", "ale_py.env:AtariEnv", kwargs={"game": "pong"})
    monkeypatch.setitem(gym.registry, mine.id, mine)
    assert DQNAgent.for_env(env).spec.observations.shape == (4, 84, 84)
    assert rl.Recipe.find(env).reward_clip == 1
    Path("dqn.yml").write_text(ZOO)
    assert rl.Recipe.load("dqn.yml", env=env).steps == 77


def test_one_setting_chooses_the_nature_network_and_its_long_run():
    usual, nature = (rl.Recipe.find("ALE/Pong-v5", **x) for x in ({}, {"cnn": "nature"}))
    assert (usual.cnn, usual.steps, usual.overlap) == ("compact", 1_000_000, True)
    assert (nature.steps, nature.learning_rate, nature.optimizer) == (10_000_000, 1e-4, "adam")
    assert (nature.layer_norm, nature.dueling, nature.terminal_on_life_loss) == (False,) * 3
    assert usual.replace(cnn="nature") == nature


@pytest.mark.parametrize(
    "settings",
    [
        {"q_lambda": 0.65, "train_freq": 32},
        {"head": "quantile"},
        {"recurrent": "gru"},
        {"optimizer": "rmsprop"},
        *({"algo": x} for x in ("c51", "qrdqn", "iqn", "mdqn", "rainbow", "pqn")),
    ],
)
def test_the_recipe_gives_way_to_other_algorithms(settings):
    assert settings.items() <= rl.Recipe.find("ALE/Pong-v5", **settings).to_dict().items()


@pytest.mark.parametrize("options", [{}, {"obs_type": "rgb"}])
def test_frames_are_those_of_gymnasiums_preprocessing(options):
    ours = EnvFactory("ALE/Breakout-v5", options)()
    game = gym.wrappers.AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=1))
    theirs = gym.wrappers.FrameStackObservation(game, 4)
    np.testing.assert_equal(ours.reset(seed=0), theirs.reset(seed=0))
    for action in np.random.default_rng(0).integers(4, size=100):
        np.testing.assert_equal(ours.step(action), theirs.step(action))


def test_eval_needs_no_trust_and_explores_as_the_run_did(capsys):
    rl.run("PongNoFrameskip-v4", "run", episodes=1, **TINY)
    assert rl.load("run").spec.origin["eval_epsilon"] == 0.001
    assert call(capsys, "eval", "run", "--episodes=1", "--max-steps=3")["mean_length"] == 3


def test_ones_own_preprocessing_replaces_ours():
    wrappers = [{"AtariPreprocessing": {"screen_size": 40}}]
    assert EnvFactory("PongNoFrameskip-v4", {}, wrappers)().observation_space.shape == (40, 40)


def test_a_run_that_learned_from_whole_screens_goes_on_with_them(capsys):
    recipe = rl.Recipe("ale_py:ALE/Pong-v5", **TINY)
    raw = EnvFactory(recipe.env, raw_frames=True)
    own = CustomParts()
    perform(Request(recipe, raw, own, continues=False, data=None), Options(out="run", episodes=1))
    assert call(capsys, "train", recipe.env, "--out=run", "--resume", "--steps=9", "--episodes=1")
    assert call(capsys, "eval", "run", "--episodes=1", "--max-steps=3")["mean_length"] == 3
    assert rl.load("run").spec.observations.shape == (210, 160, 3)


def test_a_game_that_waits_for_fire_is_cut_short():
    result = rl.evaluate(lambda obs, mask: 0, "ALE/Breakout-v5", episodes=1)
    assert (result.capped, result.lengths[0] < 1000) == (1, True)
    vector_env = gym.make_vec("ALE/Breakout-v5", 2)
    result = rl.evaluate(lambda obs, mask: 0, vector_env, episodes=2)
    assert (result.capped, result.lengths.max() < 1000) == (2, True)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_native_vector_trains_and_evaluates(mode):
    vector_env = gym.make_vec("ALE/Pong-v5", 2, max_num_frames_per_episode=100, autoreset_mode=mode)
    agent = DQNAgent.for_env(vector_env, DQNConfig(net_arch=(4,)))
    config = rl.TrainConfig(**QUICK | {"batch_size": 2, "eval_every": 60, "eval_episodes": 3})
    history = rl.train(agent, vector_env, 120, config=config, out="run").history
    assert history[-1]["updates"] > 0
    assert history[0]["eval_return"] == history[0]["episode_return"] == 0
    assert "lives" in rl.evaluate(agent, vector_env, 1).infos[0]


@pytest.mark.parametrize(("option", "resets"), [("life_loss_info", 1), ("episodic_life", 6)])
def test_a_step_after_a_lost_life_is_dropped_only_if_it_was_a_reset(option, resets):
    from ale_py.vector_env import AtariVectorEnv

    stepper = VectorStepper(AtariVectorEnv("breakout", 1, **{option: True}))
    stepper.reset(0)
    outcomes = [stepper.step(np.array([1])) for _ in range(130)]
    assert sum(not x.valid[0] for x in outcomes) == resets
    assert sum(x.terminated[0] for x in outcomes) >= 5
