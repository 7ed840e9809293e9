"""Agents must really learn: the probes' values, a distribution, and a game from pixels."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import PRESETS

import rl_toolkit as rl
import rl_toolkit.envs

PROBES = ["ConstantReward", "ObservationReward", "DelayedReward", "ActionReward", "TimeLimited"]


def learned(name, algo, **changes):
    settings = {
        "steps": 4000,
        "net_arch": [32],
        "gamma": 0.5,
        "learning_rate": 1e-2,
        "final_learning_rate": 0,
        "batch_size": 32,
        "learning_starts": 200,
        "target_update_interval": 50,
        "eval_every": 0,
        "v_min": -3,
        "v_max": 3,
        "n_atoms": 25,
        "exploration_initial_eps": 1,
        "exploration_final_eps": 1,
        # Munchausen's bonus widens the gaps between actions on purpose; its test is below.
        "munchausen_alpha": 0,
        "munchausen_temperature": 1e-3,
    }
    if algo == "pqn":
        settings |= {"n_envs": 4, "train_freq": 64}
    return rl.run(
        rl.Recipe(f"rl_toolkit/{name}-v0", algo=algo, **settings | changes), episodes=1
    ).agent


@pytest.mark.parametrize("algo", PRESETS)
@pytest.mark.parametrize("name", PROBES)
def test_probes(name, algo):
    exact = gym.make(f"rl_toolkit/{name}-v0").unwrapped.q_values(0.5)
    np.testing.assert_allclose(
        learned(name, algo).q_values(np.arange(len(exact))), exact, atol=0.05
    )


def test_munchausen_lowers_the_worse_action_by_its_clipped_bonus():
    agent = learned("ActionReward", "mdqn", munchausen_alpha=0.9, munchausen_temperature=0.03)
    np.testing.assert_allclose(agent.q_values([0, 1]), [[1, -1.9], [-1.9, 1]], atol=0.05)


def test_the_grid_world():
    exact = rl.envs.GridWorld().q_values(0.9)
    assert exact[0].max() == pytest.approx(0.81)
    agent = learned("GridWorld", "dqn", gamma=0.9, n_steps=1, steps=12_000)
    np.testing.assert_allclose(agent.q_values(np.arange(len(exact))), exact, atol=0.02)


@pytest.mark.parametrize("algo", ["c51", "qrdqn", "iqn", "rainbow"])
def test_a_two_valued_return(algo):
    returns, probabilities = learned("CoinFlip", algo, huber_delta=0.05, steps=8000).distribution(0)
    for value in 0, 2:
        np.testing.assert_allclose(
            (probabilities * (abs(returns - value) < 0.3)).sum(1), 0.5, atol=0.13
        )


@pytest.mark.slow
def test_a_game_from_pixels():
    assert rl.run(rl.Recipe.find("rl_toolkit/Catch-v0")).evaluation.mean >= 0.9
