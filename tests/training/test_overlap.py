"""`overlap` changes when updates are made, and its result never depends on timing."""

import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_state

import rl_toolkit as rl
from rl_toolkit.agents import td_loss
from rl_toolkit.training.overlap import window_size

SMALL = {"steps": 300, "net_arch": [8], "batch_size": 8, "learning_starts": 30, "train_freq": 2}
SMALL |= {"episodes": 1, "eval_every": 130, "eval_episodes": 1, "eval_max_steps": 10}
SMALL |= {"overlap": True, "gradient_steps": 1}


def pole():
    return gym.make("CartPole-v1")


class Flicker(gym.Env):
    """Stacks of frames that share nothing, which use up replay's room for frames fastest."""

    observation_space = gym.spaces.Box(0, 255, (2, 16, 16), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def look(self):
        return self.np_random.integers(256, size=(2, 16, 16), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        return self.look(), float(action), self.np_random.random() < 0.4, False, {}


class PauseAt(rl.Callback):
    """A callback for each step, which makes the run wait for the updates at once."""

    def __init__(self, *steps):
        self.steps = list(steps)

    def on_step(self, trainer, step):
        if self.steps and trainer.step >= self.steps[0]:
            self.steps.pop(0)
            trainer.stop()


@pytest.fixture
def late_updates(monkeypatch):
    """Start each window's updates only when they are waited for, after all of its steps."""

    class Late:
        def __init__(self, function, argument):
            self.result = lambda: function(argument)

    executor = "rl_toolkit.training.overlap.ThreadPoolExecutor.submit"
    return lambda: monkeypatch.setattr(executor, lambda _, *call: Late(*call))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (pole, {"buffer_size": 50, "n_steps": 5, "cut_traces": False}),
        (pole, {"buffer_size": 15}),
        (pole, {"buffer_size": 70, "algo": "rainbow", "n_envs": 3}),
        (pole, {"buffer_size": 60, "recurrent": "gru", "sequence_length": 4}),
        (pole, {"buffer_size": 60, "explore": True}),
        (Flicker, {"buffer_size": 150, "stacked_frames": 2}),
        ("rl_toolkit/CartPole-v1", {"buffer_size": 60, "n_envs": 4}),
        ("Pendulum-v1", {"buffer_size": 60, "algo": "sac"}),
        ("goal_envs:EndingTrack", {"buffer_size": 60}),
    ],
)
@pytest.mark.slow
def test_early_late_and_resumed_updates_give_the_same_agent(
    env, settings, late_updates, monkeypatch
):
    monkeypatch.setattr("rl_toolkit.replay.frames._SPARE_BYTES", 0)
    settings = SMALL | settings
    whole = rl.run(env, **settings).trainer
    assert whole.history[-1]["updates"] > 100

    pauses = PauseAt(47, 100, 213)
    for _ in range(4):
        early = rl.run(env, "run", resume=True, callbacks=[pauses], **settings)
    assert not pauses.steps
    assert_same_state(early.trainer.agent, whole.agent)
    late_updates()
    assert_same_state(rl.run(env, **settings).trainer.agent, whole.agent)


def test_updates_run_on_another_thread_and_callbacks_on_this_one():
    updating, called, results = set(), set(), []

    def loss_fn(agent, batch, target):
        updating.add(threading.current_thread())
        return td_loss(agent, batch, target)

    class Watch(rl.Callback):
        def on_update(self, trainer, result):
            called.add(threading.current_thread())
            results.append(result.loss)

    trainer = rl.run(pole, loss_fn=loss_fn, jit=False, callbacks=[Watch()], **SMALL).trainer
    assert called == {threading.current_thread()}
    assert len(updating - called) == 1
    assert not any(x.is_alive() for x in updating - called)
    # The updates for the last window's steps wait for the run to be extended.
    assert len(set(results)) == trainer.history[-1]["updates"] == (280 - 30) // 2


def test_the_actor_has_the_weights_of_the_windows_start():
    agent = rl.agents.DQNAgent.for_env(pole, seed=0)
    config = rl.TrainConfig(learning_starts=10, eval_every=0, overlap=True)
    trainer = rl.Trainer(agent, pole, 200, config=config)
    trainer.run(60)
    before = agent.clone()
    trainer.run(19)
    assert_same_state(trainer._components.overlap.actor.model, before.model)
    assert agent.q_values(np.ones(4))[0] != before.q_values(np.ones(4))[0]
    assert len(trainer.replay) == 79


@pytest.mark.parametrize(
    ("train_freq", "n_envs", "size"), [(4, 1, 20), (16, 1, 32), (2, 3, 21), (256, 1, 256)]
)
def test_a_window_holds_whole_rounds(train_freq, n_envs, size):
    assert window_size(train_freq, n_envs) == size


@pytest.mark.parametrize("place", ["update", "step", "first step of a window", "signal"])
def test_an_error_on_either_thread_loses_nothing(place):
    counts = {"update": 0, "step": 0}
    failing = {"update": ("update", 33), "step": ("step", 93), "signal": ("step", 93)}
    failing = failing.get(place, ("step", 101))

    def count(name):
        counts[name] += 1
        if (name, counts[name]) == failing:
            if place != "signal":
                raise ZeroDivisionError
            signal.raise_signal(signal.SIGINT)

    def loss_fn(agent, batch, target):
        count("update")
        return td_loss(agent, batch, target)

    class Failing(gym.Wrapper):
        def step(self, action):
            count("step")
            return self.env.step(action)

    def run(*folder, **options):
        settings = SMALL | {"loss_fn": loss_fn, "jit": False, "steps": 140, "eval_every": 0}
        return rl.run(lambda: Failing(pole()), *folder, **settings, **options).trainer

    with pytest.raises((ZeroDivisionError, rl.EnvError, KeyboardInterrupt)):
        run("run")
    resumed = run("run", resume=True)
    assert resumed.history[-1]["updates"] == (120 - 30) // 2
    if place != "update":  # The failed update has used up its batch.
        assert_same_state(resumed.agent, run().agent)


def test_pretraining_comes_before_the_first_action():
    data = rl.record(lambda obs, _: 1, pole, episodes=20)
    settings = SMALL | {"steps": 15, "pretrain_updates": 200, "conservative": 1.0}
    settings |= {"exploration_initial_eps": 0, "exploration_final_eps": 0}
    trainer = rl.run(pole, dataset=data, **settings).trainer
    assert trainer.replay.sample(50).action.all()


def test_it_is_refused_with_the_reason():
    with pytest.raises(rl.InputError, match="PQN collects"):
        rl.run(pole, algo="pqn", overlap=True)
