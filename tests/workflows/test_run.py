"""`rl.run` takes anything, with flat settings, and a run resumes with no more than its folder."""

import functools
import re
import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import QUICK, Counting, Sampled, assert_same_state, call, outside

import rl_toolkit as rl
from rl_toolkit import nn, optim
from rl_toolkit.agents import DQNAgent, td_loss
from rl_toolkit.cli.main import main

SHORT = QUICK | {"steps": 80, "episodes": 2}


@pytest.mark.parametrize(
    "env",
    [
        Counting,
        Counting(),
        functools.partial(Counting, 3),
        "helpers:Counting",
        rl.Recipe.auto("helpers:Counting", gamma=0.1),
    ],
)
def test_every_form_gives_the_same_run(env):
    result = rl.run(env, gamma=0.5, **SHORT)
    assert (result.agent.config.gamma, result.evaluation.mean, result.random.mean) == (0.5, 3, 3)
    assert_same_state(result.agent, rl.run(Counting, gamma=0.5, **SHORT).agent)


def test_a_class_takes_arguments_a_time_limit_and_wrappers():
    arguments = {"length": "99", "max_episode_steps": 4}
    wrappers = [{"ClipReward": {"max_reward": 0.5}}]
    result = rl.run(Counting, env_kwargs=arguments, wrappers=wrappers, n_envs=2, **SHORT)
    assert (result.evaluation.mean, result.evaluation.capped) == (2, 0)


def test_objects_are_used_as_given():
    model, optimizer, calls = nn.Linear(4, 2), optim.SGD(lr=0.01), []

    def loss_fn(*arguments):
        calls.append(1)
        return td_loss(*arguments)

    agent = rl.run("CartPole-v1", model=model, optimizer=optimizer, loss_fn=loss_fn, **SHORT).agent
    assert (agent.model is model, agent.optimizer is optimizer, bool(calls)) == (True,) * 3
    env = Counting()
    own = {"features": lambda shape: nn.Linear(1, 7), "exploration": lambda q, *_: np.ones(1, int)}
    assert rl.run(env, **own, **SHORT).agent.model.output.in_features == 7
    assert env.actions[50:80] == [1] * 30


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Counting, {"gama": 0.5}, "did you mean `gamma`"),
        (Counting(), {"env_kwargs": {"length": 2}}, "already exists"),
        (Counting(), {"n_envs": 2}, "n_envs"),
        (Counting, {"env": "CartPole-v1"}, "twice"),
        (Counting, {"optimizer": optim.SGD(lr=0.1), "learning_rate": 1}, "your own optimizer"),
        (Counting, {"progress": "yes"}, "progress"),
        (42, {}, "Expected a Gymnasium environment"),
    ],
)
def test_what_is_refused(env, settings, message):
    with pytest.raises(rl.InputError, match=message):
        rl.run(env, **settings)


def test_resume_needs_no_other_flag(capsys):
    settings = SHORT | {"algo": "c51", "seed": 3, "env_kwargs": {"length": 7}}
    assert not rl.run(Counting, "run", time_budget=1e-9, **settings).trainer.finished
    assert call(capsys, "train", "--out", "run", "--resume")["finished"]
    assert_same_state(rl.load("run"), rl.run(Counting, **settings).agent)
    assert rl.run(Counting, "run", resume=True, steps=90).evaluation.mean == 7


def test_a_resumed_run_keeps_the_settings_that_it_began_with(monkeypatch):
    whole = rl.run("CartPole-v1", **SHORT).agent
    rl.run("CartPole-v1", "run", time_budget=1e-9, **SHORT)
    newer = {"dqn": {"gamma": 0.5, "dueling": True}}
    monkeypatch.setattr("rl_toolkit.recipes.recipe.builtin_recipe", lambda _: newer)
    for given in "CartPole-v1", rl.Recipe.find("CartPole-v1"):
        assert_same_state(rl.run(given, "run", resume=True, episodes=1).agent, whole)
    with pytest.raises(rl.InputError, match="`gamma` was"):
        rl.run("CartPole-v1", "run", resume=True, gamma=0.5)


def test_a_run_that_dies_at_once_still_resumes_from_the_saved_agent():
    first = rl.run(Counting, "first", **SHORT).agent
    dies = rl.Callback()
    dies.on_start = lambda trainer: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rl.run(Counting, "run", init_from="first", callbacks=[dies], steps=1, seed=5)
    assert_same_state(rl.run(Counting, "run", resume=True).agent.model, first.model)


def test_the_command_line_does_not_resume_without_what_python_passed(capsys):
    rl.run(Counting, "run", loss_fn=td_loss, **SHORT)
    assert main(["train", "--out", "run", "--resume", "--steps", "99"]) == 2
    assert "the loss in Python" in capsys.readouterr().err


def test_naming_the_environment_does_not_stand_in_for_eval_env(capsys):
    rl.run(Counting, "run", eval_env=Counting(reward=2.0), **SHORT)
    assert main(["train", "helpers:Counting", "--out", "run", "--resume"]) == 2
    assert "the environment to evaluate on in Python" in capsys.readouterr().err


def test_a_class_of_the_same_name_from_another_module_is_another_task(tmp_path, monkeypatch):
    Path("elsewhere.py").write_text("import helpers\nclass Counting(helpers.Counting): pass")
    monkeypatch.syspath_prepend(tmp_path)
    rl.run(Counting, "run", **SHORT)
    with pytest.raises(rl.InputError, match="`env` was 'helpers:Counting'"):
        rl.run("elsewhere:Counting", "run", resume=True)


def images(shape):
    return Sampled(gym.spaces.Box(0, 1, shape))


@pytest.mark.parametrize("shape", [(6, 7, 17), (3, 10, 4), (3, 4, 5), (10, 20, 12)])
def test_an_ambiguous_layout_takes_the_shorter_end_with_a_notice(shape, caplog):
    assert DQNAgent.for_env(images(shape)).encoder.plan[0].layout == "channels_first"
    assert caplog.text.count("`image_layout`") == 1
    assert rl.check(images(shape), 5).needs_image_layout


def test_frames_that_are_stacked_last():
    env = Sampled(gym.spaces.Box(0, 255, (20, 18, 3, 3), "uint8"))
    with pytest.raises(rl.InputError, match="`image_layout` to frames_last"):
        DQNAgent.for_env(env)
    obs, agent = (
        env.observation_space.sample(),
        DQNAgent.for_env(env, config=rl.agents.DQNConfig(image_layout="frames_last")),
    )
    expected = obs.reshape(20, 18, 9).transpose(2, 0, 1) / 255
    assert agent.encoder(rl.tensor(obs[None])).numpy()[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("shape", [(5, 9, 5), (4, 4, 4)])
def test_a_layout_with_equal_ends_is_asked_for(shape):
    for start in DQNAgent.for_env, rl.run:
        with pytest.raises(rl.InputError, match="image_layout"):
            start(images(shape))
    assert rl.check(images(shape), 5).needs_image_layout


@pytest.mark.parametrize(
    ("shape", "encoded"),
    [((6, 7, 2), (2, 6, 7)), ((21, 16, 3), (3, 21, 16)), ((4, 12, 30), (4, 12, 30))],
)
def test_a_clear_layout_is_not(shape, encoded):
    assert DQNAgent.for_env(images(shape)).encoder.shapes == encoded


def test_a_stored_run_keeps_the_layout_that_was_taken_for_it(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rl_toolkit.agents.encoders._is_ambiguous", lambda shape: False)
        rl.run(images((3, 4, 5)), "run", **SHORT)
    assert rl.load("run").encoder.shapes == (3, 4, 5)
    assert rl.run(images((3, 4, 5)), "run", resume=True, steps=90).trainer.step == 90
    recipe = rl.Recipe.load("run", image_layout="channels_first")
    agent, config = DQNAgent.for_env(images((3, 4, 5)), recipe.agent_config), recipe.train_config
    assert rl.train(agent, images((3, 4, 5)), 99, config=config, out="run", resume=True).finished


MODULES = {
    "maze.py": """
import gymnasium as gym
from rl_toolkit import nn

print("imported")

class Maze(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 7.0, True, False, {}

def network(shape, n_actions):
    return nn.Linear(shape[0], n_actions)
""",
    "listing.py": """
from gymnasium import register

def set_up():
    register(id="Labyrinth-v0", entry_point="maze:Maze")

set_up()
""",
}


def follow_advice(*arguments):
    refused = outside(*arguments)
    assert (refused.returncode, "imported" in refused.stderr) == (2, False)
    done = outside(*arguments, *shlex.split(re.split("add: |line: ", refused.stderr)[1]))
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["id", "class", "object"])
@pytest.mark.slow
def test_advice_works_when_pasted(form, tmp_path, monkeypatch):
    for name, text in MODULES.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    maze, _ = __import__("maze"), __import__("listing")
    env = {"id": "Labyrinth-v0", "class": maze.Maze, "object": gym.make("Labyrinth-v0")}[form]
    rl.run(env, "my run", model="maze:network", **SHORT)
    assert "mean return 7.00" in follow_advice("eval", "my run")
    if form == "id":
        pytest.importorskip("onnx")
        assert "Wrote" in follow_advice("export", "my run", "--out", "policy.onnx")
        assert "imported" not in (done := outside("diagnose", "my run")).stderr
        assert done.returncode == 0


def test_the_advice_for_continuous_actions_works():
    assert "Score" in follow_advice(
        "train", "MountainCarContinuous-v0", "--algo=dqn", "--steps=9", "--episodes=1"
    )
