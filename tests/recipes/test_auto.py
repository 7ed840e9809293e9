"""The auto recipe."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import PRESETS, Counting, Mixed, Sampled, Walk, assert_same_state, call

import rl_toolkit as rl
from rl_toolkit import nn, optim
from rl_toolkit.agents import td_loss
from rl_toolkit.recipes import auto

SHORT = {"steps": 300, "learning_starts": 50}
FLAGS = ["--steps", 300, "--learning-starts", 50, "--episodes", 1]


class Till(gym.Env):
    """One step: guess whether the first input is above its middle. The second never moves."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, pay=1.0, scale=1.0, shift=0.0):
        self.pay, self.scale, self.shift = pay, scale, shift

    def see(self, x):
        return np.float32([x * self.scale + self.shift, self.shift])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.2, 1)
        return self.see(self.x), {}

    def step(self, action):
        return self.see(0), self.pay * (3 if action == (self.x > 0) else 1), True, False, {}


def two_layers(shape, n_actions):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.ReLU(), nn.Linear(8, n_actions))


def settings_of(recipe):
    return recipe.to_dict() | {"env": None}


@pytest.mark.parametrize("algo", PRESETS)
@pytest.mark.parametrize("units", [(1e-4, 1e5, -1e6), (1e6, 1e-7, 0)])
@pytest.mark.slow
def test_every_preset_learns_in_any_units_and_reports_in_them(algo, units):
    steps = 30_000 if algo == "pqn" else 3000
    result = rl.run(lambda: Till(*units), algo=algo, steps=steps, episodes=20)
    env, history = Till(*units), result.trainer.history
    assert result.evaluation.mean == pytest.approx(3 * env.pay)
    q = result.agent.q_values(env.see(0.6)) / env.pay
    assert q[1] == pytest.approx(3, abs=0.2)
    assert algo == "mdqn" or q[0] == pytest.approx(1, abs=0.3)
    assert 0.5 < history[-1]["q"] / env.pay < 3.1
    assert not result.findings


def test_it_depends_on_the_spaces_and_not_on_the_name():
    cartpole = gym.make("CartPole-v1")
    twin = Sampled(cartpole.observation_space, cartpole.action_space)
    recipe = rl.Recipe.auto("CartPole-v1", "c51", steps=50_000)
    assert settings_of(recipe) == settings_of(rl.Recipe.auto(twin, "c51", steps=50_000))
    assert recipe.batch_size != rl.Recipe.auto(Mixed).batch_size
    recipe.save("plain.toml")
    assert rl.Recipe.load("plain.toml") == recipe == pickle.loads(pickle.dumps(recipe))


def test_replay_fits_a_laptop_whatever_the_observations():
    camera = Sampled(spaces.Box(0, 255, (240, 320, 3), "uint8"))
    assert rl.Recipe.auto(camera, steps=10**7).buffer_size == 4000
    assert rl.Recipe.auto(Walk, steps=300_000).buffer_size == 150_000


def test_choices_win_and_the_rest_follows_them():
    recipe = rl.Recipe.auto(Walk, learning_rate=1e-6, dueling=False, eval_every=100)
    assert (recipe.dueling, recipe.layer_norm, recipe.eval_min_steps) == (False, True, 20)
    assert recipe.final_learning_rate < 1e-6
    assert rl.Recipe.auto(Walk, huber_delta=2).loss == "huber"
    assert rl.Recipe.auto(Walk, eval_episodes=3).eval_min_steps == 0
    for changes in {"head": "quantile"}, {"algo": "pqn"}, {"steps": 10**6}, {"env": "Mixed-v0"}:
        assert rl.Recipe.auto(Walk).replace(**changes) == rl.Recipe.auto(**{"env": Walk} | changes)


@pytest.mark.parametrize(
    "flags",
    [
        "--model test_auto:two_layers",
        "--head categorical --v-min 0 --v-max 5",
        "--q-lambda 0.5 --train-freq 64",
        "--algo mdqn --loss huber --noisy --prioritized",
        "--no-normalize-obs --reward-scale 0.1 --reward-clip 1 --n-envs 2",
    ],
)
def test_it_leaves_out_what_would_conflict(flags, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    assert call(capsys, "train", "helpers:Walk", *FLAGS, *flags.split(), "--out", "a")["finished"]
    assert rl.Recipe.load("a").normalize_returns


def test_parts_of_ones_own_are_used_as_given():
    optimizer = optim.SGD(lr=0.01)
    agent = rl.run(Walk, model=two_layers((3,), 2), optimizer=optimizer, **SHORT).agent
    assert (agent.optimizer.lr, agent.config.normalize_returns) == (0.01, True)
    assert not rl.run(Walk, loss_fn=td_loss, **SHORT).agent.config.normalize_returns


def test_the_commands_use_it_where_nothing_is_built_in_or_when_told(capsys):
    call(capsys, "train", "helpers:Walk", *FLAGS, "--out", "unknown")
    assert rl.Recipe.load("unknown") == rl.Recipe.auto("helpers:Walk", **SHORT)
    call(capsys, "train", "Acrobot-v1", *FLAGS, "--out", "known")
    assert rl.Recipe.load("known") == rl.Recipe.find("Acrobot-v1", **SHORT)
    call(capsys, "train", "Acrobot-v1", "--recipe", "auto", *FLAGS, "--out", "forced")
    assert (
        rl.Recipe.load("forced") == rl.Recipe.auto("Acrobot-v1", **SHORT) != rl.Recipe.load("known")
    )
    assert rl.Recipe.find("helpers:Walk") == rl.Recipe("helpers:Walk")


def test_a_file_called_auto_is_still_read(capsys):
    call(capsys, "train", "Taxi-v4", *FLAGS, "--gamma", 0.5, "--out", "auto")
    call(capsys, "train", "--recipe", "auto", "--episodes", 1, "--out", "again")
    assert rl.Recipe.load("again").gamma == 0.5


def test_a_recipe_for_an_object_runs_on_it():
    env = Counting()
    rl.run(rl.Recipe.auto(env, **SHORT), episodes=1)
    assert len(env.actions) > 300


def test_taking_turns_it_makes_one_environment_even_for_pqn():
    made = []
    rl.run(lambda: made.append(Walk()) or made[-1], algo="pqn", steps=600, eval_in_turns=True)
    assert len(made) == 1


class Pause(rl.Callback):
    def on_evaluation(self, trainer, evaluation):
        trainer.stop()


def test_a_run_keeps_its_settings_when_the_recipe_changes(monkeypatch):
    settings = SHORT | {"eval_every": 100, "episodes": 1}
    whole = rl.run(Mixed, **settings).trainer.agent
    rl.run(Mixed, "run", callbacks=[Pause()], **settings)
    monkeypatch.setitem(auto._ALWAYS, "dueling", False)
    assert_same_state(rl.run(Mixed, "run", resume=True, **settings).trainer.agent, whole)


def test_sweeps_and_searches_that_began_on_other_settings_go_on_with_them():
    pytest.importorskip("optuna")
    old, new = (make("helpers:Walk", **SHORT) for make in (rl.Recipe, rl.Recipe.auto))
    for recipe, count in (old, 1), (new, 2):
        assert not rl.sweep(recipe, seeds=count, out="sweep", workers=1, episodes=1).failures
        found = rl.tune(recipe, {"gamma": [0.5]}, trials=count, seeds=1, out="tune", episodes=1)
    assert rl.Recipe.load("sweep/dqn/seed-1") == old.replace(seed=1, keep="last")
    assert found.recipe == old.replace(gamma=0.5)


def test_starting_from_an_agent_takes_its_units():
    first = rl.run(lambda: Till(1e6), "first", **SHORT).agent
    second = rl.run(lambda: Till(1e6), init_from="first", steps=1, episodes=1).agent
    np.testing.assert_array_equal(*(x.q_values([0.5, 0]) for x in (first, second)))


def test_short_episodes_are_played_until_an_evaluation_is_long_enough():
    class Listener(rl.Callback):
        def on_evaluation(self, trainer, evaluation):
            seen.append(evaluation.returns.tolist())

    for paired in True, False:
        seen = []
        settings = {"eval_every": 100, "eval_min_steps": 40, "eval_paired": paired}
        rl.run(Till, steps=200, callbacks=[Listener()], episodes=1, **settings)
        assert list(map(len, seen)) == [40, 40]
        assert (seen[0] == seen[1]) == paired


@pytest.mark.parametrize("algo", ["dqn", "rainbow", "pqn"])
def test_a_built_in_recipe_may_be_auto_with_its_own_wrappers(algo):
    found = rl.Recipe.find("Pendulum-v1", algo).replace(steps=10**6)
    assert found == rl.Recipe.auto("Pendulum-v1", algo, wrappers=found.wrappers, steps=10**6)


def test_the_frames_of_a_recurrent_agent_are_not_shifted():
    env = Sampled(spaces.Box(0, 255, (96, 96, 3), np.uint8))
    assert rl.Recipe.auto(env, recurrent="gru").random_shift == 0


@pytest.mark.parametrize("actions", [spaces.Discrete(3), spaces.Box(-1, 1, (3,))])
def test_large_images_get_the_compact_cnn_unless_another_is_chosen(actions):
    env = Sampled(spaces.Box(0, 255, (96, 96, 3), np.uint8), actions)
    compact, nature = rl.Recipe.auto(env), rl.Recipe.auto(env, cnn="nature")
    assert (compact.cnn, compact.optimizer, compact.batch_size) == ("compact", "adamw", 32)
    assert (nature.cnn, nature.optimizer, nature.random_shift) == ("nature", "adam", 0)
    assert compact.random_shift == (1 if isinstance(actions, spaces.Discrete) else 4)
    assert rl.Recipe.auto(Sampled(spaces.Box(0, 255, (9, 9, 3), np.uint8), actions)).cnn == "nature"
