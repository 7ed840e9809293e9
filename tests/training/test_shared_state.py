"""A value that a run depends on has one owner, and the run's recipe names what really applied."""

import tomllib
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import (
    PRESETS,
    QUICK,
    Counting,
    assert_same_state,
    quick_trainer,
    small_recipe,
    trained,
)

import rl_toolkit as rl
from rl_toolkit import nn, optim
from rl_toolkit.agents import DQNAgent, DQNConfig, td_loss

POLE = "CartPole-v1"


def pole(config=None, **parts):
    return DQNAgent.for_env(POLE, config, seed=0, **parts)


def written():
    text = Path("run/recipe.toml").read_text()
    return text.splitlines()[0], tomllib.loads(text)


@pytest.mark.parametrize("algo", PRESETS)
def test_training_without_jit_follows_training_with_it(algo):
    settings = {"steps": 128, "target_update_interval": 30, "tau": 0.5, "n_atoms": 5}
    agents = [rl.run(small_recipe(algo=algo, jit=x, **settings), episodes=1).agent for x in (1, 0)]
    obs = np.eye(4, dtype="float32")
    np.testing.assert_allclose(*(agent.q_values(obs) for agent in agents), atol=1e-4)


def test_a_gamma_that_changes_under_a_trainer_applies_whole(device):
    changed = quick_trainer(POLE, agent=pole(device=device))
    changed.run(40)
    changed.agent.config = replace(changed.agent.config, gamma=0.5)
    changed.run()
    assert_same_state(
        changed.agent, trained(POLE, agent=pole(DQNConfig(gamma=0.5), device=device)).agent
    )


def test_a_config_with_no_meaning_for_the_running_learner_is_refused():
    trainer = quick_trainer(POLE, q_lambda=0.5, train_freq=32)
    trainer.agent.config = replace(trainer.agent.config, munchausen=True)
    with pytest.raises(rl.InputError, match="munchausen"):
        trainer.run()


def test_what_a_trainer_lets_be_replaced():
    trainer = quick_trainer(POLE, eval_every=60, options={"out": "run"})
    before = trainer.config
    with pytest.raises(rl.InputError, match="`batch_size` cannot change"):
        trainer.config = replace(before, keep="last", batch_size=4)
    for name, value in ("agent", pole()), ("seed", 1):
        with pytest.raises(rl.InputError, match=f"`{name}` cannot change"):
            setattr(trainer, name, value)
    assert trainer.config is before
    trainer.config, trainer.steps = replace(before, keep="last"), 100
    trainer.run()
    assert (trainer.step, written()[1]["keep"]) == (100, "last")
    assert_same_state(rl.load("run"), trainer.agent)


def rates(agent, **settings):
    trainer = quick_trainer(POLE, agent=agent, **settings)
    first = agent.optimizer.lr
    trainer.run()
    return first, agent.optimizer.lr


@pytest.mark.parametrize("through_a_file", [False, True])
def test_each_run_decays_from_the_full_rate(through_a_file):
    agent = pole()
    for final in 0, 1e-4, 0:
        assert rates(agent, final_learning_rate=final) == (1e-3, final)
        if through_a_file:
            agent.save("agent.safetensors")
            agent = rl.load("agent.safetensors")
    agent.optimizer.lr = 0.02
    assert rates(agent, final_learning_rate=0) == (0.02, 0)


def test_a_run_without_decay_does_not_inherit_a_rate_of_zero(caplog):
    agent = pole()
    rates(agent, final_learning_rate=0)
    assert rates(agent) == (1e-3, 1e-3)
    assert "is 0.001 again" in caplog.text
    own = pole(optimizer=optim.Adam(optim.LinearSchedule(1e-3, 0, 5)))
    assert [rates(own), rates(own)] == [(1e-3, 0), (0, 0)]


def test_a_trainer_that_is_refused_leaves_the_agent_as_it_was():
    agent = DQNAgent(nn.Linear(1, 2))
    with pytest.raises(rl.InputError, match="target_return"):
        quick_trainer(Counting(), agent=agent, final_learning_rate=0, target_return=1)
    assert repr(agent.optimizer) == repr(optim.Adam())
    assert agent.act([[0.0]] * 3).shape == (3,)
    assert agent.spec.spaces is None


def test_the_recipe_names_the_optimizer_that_ran_and_repeats_the_run():
    agent = pole(optimizer=optim.RMSprop(0.05, eps=1e-3))
    trained(POLE, agent=agent, final_learning_rate=1e-4, options={"out": "run"})
    first_line, settings = written()
    names = "optimizer", "learning_rate", "optimizer_eps"
    assert [settings[name] for name in names] == ["rmsprop", 0.05, 1e-3]
    assert not first_line.startswith("#")
    assert_same_state(rl.run(rl.Recipe.load("run"), episodes=1).agent, agent)
    assert (
        rl.run(rl.Recipe.load("run", steps=220), "run", resume=True, episodes=1).trainer.step == 220
    )


def test_the_recipe_has_the_weight_decay_that_ran():
    agent = pole(optimizer=optim.AdamW(weight_decay=0.3))
    trained(POLE, agent=agent, options={"out": "run"})
    assert written()[1]["weight_decay"] == 0.3
    assert_same_state(rl.run(rl.Recipe.load("run"), episodes=1).agent, agent)


@pytest.mark.parametrize(
    ("parts", "options", "what", "absent"),
    [
        ({"optimizer": optim.SGD(0.05)}, {}, "the optimizer", "optimizer"),
        ({"optimizer": optim.Adam(betas=(0.5, 0.9))}, {}, "the optimizer", "optimizer"),
        (
            {"optimizer": optim.Adam(optim.CosineSchedule(0.1, 0, 9))},
            {},
            "schedule",
            "learning_rate",
        ),
        ({"model": nn.Linear(4, 2)}, {}, "the model", "activation"),
        ({"features": lambda shape: nn.Identity()}, {}, "the features", None),
        ({"loss_fn": td_loss}, {}, "the loss", None),
        ({}, {"exploration": lambda q, *_: q.argmax(1)}, "exploration", "exploration_fraction"),
    ],
)
def test_the_recipe_says_what_it_cannot_name(parts, options, what, absent):
    trained(POLE, 60, pole(**parts), options={"out": "run", **options})
    first_line, settings = written()
    assert what in first_line
    assert absent not in settings


def test_the_recipe_counts_the_sub_envs_of_ones_own_vector():
    def trainer(n_envs):
        return quick_trainer(gym.make_vec(POLE, n_envs), options={"out": "run", "resume": True})

    trainer(4).run(100)
    assert written()[1]["n_envs"] == 4
    with pytest.raises(rl.InputError, match="had 4 environments, but now has 2"):
        trainer(2)
    assert trainer(4).step == 100


def test_the_recipe_names_nothing_of_another_run_with_the_same_agent():
    agent = rl.run(small_recipe(algo="pqn", steps=64), episodes=1).agent
    trainer = rl.Trainer(agent, POLE, 20, config=rl.TrainConfig(**QUICK), out="run")
    quick_trainer(lambda: gym.make(POLE, max_episode_steps=9), agent=agent)
    trainer.run()
    assert (written()[1]["env_kwargs"], written()[1].get("algo")) == ({}, None)
