"""A memory together with the rest. Pairs of settings are in test_setting_pairs.py."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Recalling, Sampled, assert_same_state, call, small_recipe

import rl_toolkit as rl

SHORT = {"recurrent": "lstm", "sequence_length": 3, "burn_in": 1, "steps": 240}


class Pause(rl.Callback):
    def on_log(self, trainer, row):
        trainer.stop()


@pytest.mark.parametrize("algo", ["rainbow", "pqn"])
def test_a_tensor_environment_resumes_exactly(algo):
    recipe = small_recipe("rl_toolkit/CartPole-v1", algo, **SHORT, n_envs=4, log_every=130)
    whole = rl.run(recipe, episodes=2)
    assert not rl.run(recipe, "run", callbacks=[Pause()], episodes=1).trainer.finished
    resumed = rl.run(recipe, "run", resume=True, episodes=2)
    assert_same_state(resumed.agent, whole.agent)


def test_each_branchs_previous_action_is_seen():
    env = Sampled(spaces.Discrete(1), spaces.MultiDiscrete([2, 3], start=[1, 0]))
    agent = rl.run(env, **SHORT, branching=True, learning_starts=50, episodes=1).agent
    values = []
    for first, second in np.ndindex(2, 3):
        actor = agent.actor()
        mask = np.arange(2) == first, np.arange(3) == second
        assert actor.act(0, mask=mask).tolist() == [first + 1, second]
        values.append(tuple(actor.q_values(0)))
    assert len(set(values)) == 6


def test_recipes_have_settings_for_it():
    auto = rl.Recipe.auto("CartPole-v1", recurrent="gru")
    assert (auto.sequence_length, auto.burn_in) == (32, 4)
    assert rl.Recipe.find("CartPole-v1").replace(recurrent="gru") == auto.replace(
        v_min=0, v_max=100
    )
    assert rl.Recipe.find("ALE/Pong-v5", recurrent="gru").train_freq == 32
    own = rl.run("CartPole-v1", model=Recalling(4, 2), steps=10, episodes=1)
    assert own.trainer.config.sequence_length == 32


def test_the_commands_carry_the_state(capsys):
    pytest.importorskip("imageio")
    call(capsys, "train", "CartPole-v1", "--recurrent", "gru", "--steps", 1500, "--out", "run")
    shown = call(capsys, "eval", "run", "--episodes", 3, "--video", "first.gif")
    assert shown["mean_return"] == rl.evaluate(rl.load("run"), "CartPole-v1", 3).mean
