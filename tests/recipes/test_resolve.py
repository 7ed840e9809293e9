"""Settings follow from their layers alone, and what the user gives applies or is answered."""

import re

import pytest
from helpers import PRESETS

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent
from rl_toolkit.envs import GridWorld
from rl_toolkit.recipes.config import FIELDS

CHANGES = [
    {"env_kwargs": {"is_slippery": True}},
    {"algo": "qrdqn"},
    {"head": "quantile"},
    {"recurrent": "gru"},
    {"q_lambda": 0.5, "train_freq": 512},
    {"huber_delta": 2},
    {"model": "own:network"},
    {"steps": 10**6, "learning_rate": 0.01},
]
BRIEF = {"steps": 8, "episodes": 1}


@pytest.fixture(scope="module")
def data():
    return rl.record(lambda obs, mask: int(obs[2] > 0), "CartPole-v1", 3, epsilon=0.2)


@pytest.mark.parametrize("change", CHANGES, ids=str)
@pytest.mark.parametrize("env", ["CliffWalking-v1", "Acrobot-v1", "CartPole-v1"])
def test_replace_gives_what_find_does(env, change):
    assert rl.Recipe.find(env).replace(**change) == rl.Recipe.find(env, **change)


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_replace_gives_what_auto_does(change):
    env = "CliffWalking-v1"
    assert rl.Recipe.auto(env).replace(**change) == rl.Recipe.auto(env, **change)


def test_auto_follows_a_dataset_that_is_added_later(data):
    data.save("data.safetensors")
    change = {"dataset": "data.safetensors", "offline": True}
    later = rl.Recipe.auto("CartPole-v1").replace(**change).replace(gamma=0.5)
    assert later == rl.Recipe.auto("CartPole-v1", gamma=0.5, **change)
    assert later.steps == 20_000


def test_the_recipes_time_limit_stays_under_other_arguments():
    recipe = rl.Recipe.find("CliffWalking-v1").replace(env_kwargs={"is_slippery": True})
    assert recipe.env_kwargs == {"max_episode_steps": 200, "is_slippery": True}


@pytest.mark.parametrize(
    "given",
    [
        {"algo": "pqn", "head": "quantile"},
        {"algo": "pqn", "batch_size": 1024},
        {"algo": "pqn", "prioritized": True},
        {"algo": "pqn", "munchausen": True},
        {"algo": "pqn", "n_steps": 2},
        {"algo": "c51", "loss": "mse"},
        {"algo": "c51", "q_lambda": 0.5, "train_freq": 512},
        {"algo": "rainbow", "q_lambda": 0.5},
        {"algo": "mdqn", "q_lambda": 0.5, "train_freq": 512},
        {"algo": "rainbow", "model": nn.Linear(4, 2)},
        {"q_lambda": 0.5},
        {"v_min": 200},
    ],
    ids=lambda x: "-".join(x),
)
def test_a_refusal_names_only_what_the_user_gave(given):
    with pytest.raises(rl.InputError) as caught:
        rl.run("CartPole-v1", **given, **BRIEF)
    named = set(re.findall(r"`(\w+)`", str(caught.value))) & FIELDS.keys()
    assert named
    assert named <= given.keys()


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"algo": "pqn", "n_steps": 3}, "n_steps"),
        ({"algo": "pqn", "buffer_size": 50}, "buffer_size"),
        ({"algo": "pqn", "tau": 0.5}, "tau"),
        ({"n_epochs": 3}, "n_epochs"),
        ({"n_atoms": 11}, "n_atoms"),
        ({"burn_in": 2}, "burn_in"),
        ({"priority_beta": 1}, "priority_beta"),
        ({"opponents": 2}, "opponents"),
        ({"dataset_share": 0.5}, "dataset_share"),
    ],
    ids=str,
)
def test_a_setting_without_effect_gets_one_notice(given, name, caplog):
    rl.run(GridWorld, **given, **BRIEF)
    assert caplog.text.count("no effect") == caplog.text.count(f"`{name}` has no effect") == 1


def test_offline_runs_say_that_they_update_at_every_step(data, caplog):
    rl.run(data, train_freq=2, gradient_steps=4, **BRIEF)
    assert "`gradient_steps`, `train_freq` have no effect" in caplog.text
    caplog.clear()
    rl.Trainer(DQNAgent.for_env(data), data, config=rl.TrainConfig(train_freq=8))
    assert "`train_freq` has no effect" in caplog.text


@pytest.mark.parametrize("algo", PRESETS)
@pytest.mark.parametrize("make", [rl.Recipe.find, rl.Recipe.auto])
def test_only_the_edits_of_a_saved_recipe_get_a_notice(make, algo, caplog):
    make("CartPole-v1", algo, n_envs=1).save("saved.toml")
    rl.run(rl.Recipe.load("saved.toml"), **BRIEF)
    assert "no effect" not in caplog.text
    rl.Recipe.load("saved.toml", opponents=3).save("edited.toml")
    rl.run(rl.Recipe.load("edited.toml"), **BRIEF)
    assert caplog.text.count("no effect") == 1
