"""Training and evaluation with the environment inside the compiled loop."""

import os
import signal
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import PRESETS, assert_same_state, quick_trainer, small_recipe, trained
from tensor_envs import Market, Steps

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig

POLE = "rl_toolkit/CartPole-v1"
XLA = pytest.mark.parametrize("device", ["xla:cpu", "cuda"], indirect=True)


def rows(trainer):
    return [{k: x for k, x in row.items() if "second" not in k} for row in trainer.history]


def test_an_agent_solves_gymnasiums_original():
    assert rl.evaluate(rl.run(POLE, episodes=1).agent, "CartPole-v1", 10).mean >= 475


@pytest.mark.parametrize("algo", PRESETS)
@pytest.mark.slow
def test_every_preset_resumes_exactly_and_follows_its_eager_run(algo):
    settings = {"steps": 200, "eval_every": 90, "eval_episodes": 2, "n_atoms": 5, "log_every": 50}
    recipe = small_recipe(POLE, algo, exploration_waits=True, **settings)

    class Pause(rl.Callback):
        def on_step(self, trainer, transition):
            if trainer.step in (77, 100):
                trainer.stop()

    whole = rl.run(recipe, episodes=1)
    assert not rl.run(recipe, "run", callbacks=[Pause()], episodes=1).trainer.finished
    resumed = rl.run(recipe, "run", resume=True, episodes=1)
    assert_same_state(resumed.trainer.agent, whole.trainer.agent)
    assert rows(resumed.trainer) == rows(whole.trainer)
    eager, obs = rl.run(recipe, jit=False, episodes=1).trainer.agent, np.eye(4, dtype="float32")
    np.testing.assert_allclose(eager.q_values(obs), whole.trainer.agent.q_values(obs), atol=1e-4)


class Limited(Steps):
    length, max_episode_steps = 99, 3


@pytest.mark.parametrize(("env", "terminates"), [(Steps, True), (Limited, False)])
@pytest.mark.parametrize("n_envs", [1, 4])
def test_what_replay_holds(device, env, terminates, n_envs):
    agent = DQNAgent.for_env(env, DQNConfig(net_arch=(), gamma=0.5), device=device, seed=0)
    trainer = trained(env, 60, agent, n_envs=n_envs, n_steps=2, buffer_size=24, reward_scale=2)
    batch = trainer.replay.sample(200)
    columns = batch.obs[:, 0], batch.reward, batch.next_obs[:, 0], batch.terminated
    assert set(zip(*columns, strict=True)) == {
        (0, 3, 2, False),
        (1, 3, 3, terminates),
        (2, 2, 3, terminates),
    }
    assert (len(trainer.replay), trainer.history[-1]["episodes"]) == (24, 20)
    assert trainer.history[-1]["episode_return"] == 3
    trainer.replay.add([7], 0, 1.0, [8], True)
    assert trainer.replay.sample(500).obs.max() == 7


class Listener(rl.Callback):
    def __init__(self):
        self.steps, self.episodes, self.updates = [], [], []

    def on_step(self, trainer, transition):
        self.steps.append(transition)

    def on_episode_end(self, trainer, episode):
        self.episodes.append((trainer.step, episode))

    def on_update(self, trainer, result):
        self.updates.append(result.loss)


def test_callbacks_hear_everything_and_change_nothing():
    settings = {"n_envs": 3, "info_keys": ["day"], "prioritized": True}
    agent = DQNAgent.for_env(Market, DQNConfig(net_arch=(4,), image_layout="flat"), seed=0)
    quiet, heard = trained(Market, 150, agent.clone(), **settings), Listener()
    loud = trained(Market, 150, agent, options={"callbacks": [heard]}, **settings)
    assert_same_state(loud.agent, quiet.agent)
    assert rows(loud) == rows(quiet)
    row, ends = loud.history[-1], [x for x in heard.steps if x.terminated or x.truncated]
    assert (len(heard.steps), len(ends), len(heard.updates)) == (
        150,
        row["episodes"],
        row["updates"],
    )
    assert np.mean(heard.updates) == pytest.approx(row["loss"])
    assert np.mean([x.info["day"] for _, x in heard.episodes]) == pytest.approx(row["info/day"])
    for step, (count, episode) in zip(ends, heard.episodes, strict=True):
        assert step.next_obs["day"] == step.info["day"] == episode.length + 1 <= count
        assert step.next_obs["price"].tolist() == episode.info["more"]["price"].tolist()
    assert {x.action for x in heard.steps} == {-1, 0, 1}


@pytest.mark.parametrize("epsilon", [0, 0.5])
@pytest.mark.parametrize("cap", [None, 3])
def test_compiled_evaluation_plays_the_episodes_of_the_ordinary_environment(epsilon, cap):
    agent = DQNAgent.for_env(Market, DQNConfig(net_arch=(4,)), seed=0)
    compiled, ordinary = (
        rl.evaluate(agent, "Market-v0", 20, max_steps=cap, epsilon=epsilon, on_step=hook)
        for hook in (None, lambda step: None)
    )
    np.testing.assert_allclose(compiled.returns, ordinary.returns, rtol=1e-4, atol=1e-5)
    assert (compiled.lengths.tolist(), compiled.capped) == (
        ordinary.lengths.tolist(),
        ordinary.capped,
    )
    assert [x["day"] for x in compiled.infos] == [x["day"] for x in ordinary.infos]


def test_python_is_left_out_of_the_loop():
    for settings in {}, {"prioritized": True}, {"q_lambda": 0.5, "n_envs": 4, "train_freq": 32}:
        trainer, calls = quick_trainer(Limited, 10**6, log_every=10**6, **settings), []
        trainer.agent.optimizer.lr = 0
        trainer.run(2000)
        sys.setprofile(lambda frame, *_, calls=calls: calls.append(frame.f_code.co_name))
        try:
            trainer.run(2000)
        finally:
            sys.setprofile(None)
        assert calls.count("_run_call") < 40


@XLA
@pytest.mark.parametrize("algo", ["dqn", "rainbow", "pqn"])
@pytest.mark.slow
def test_on_xla_the_loop_stays_there_and_follows_the_processors(device, algo, monkeypatch):
    from rl_toolkit.devices.xla import XLARunner

    settings = {"steps": 192, "n_atoms": 5, "eval_every": 96, "eval_episodes": 2, "n_envs": 4}
    recipe, launches, run = small_recipe("Market-v0", algo, **settings), [], XLARunner.run
    monkeypatch.setattr(XLARunner, "run", lambda self: launches.append(run(self)))
    there, here = (rl.run(recipe, device=x, episodes=2) for x in (device, "cpu"))
    assert len(launches) < 45
    assert there.trainer._components.learner.sampler.storage.device == device
    assert there.trainer.history[-1]["loss"] == pytest.approx(
        here.trainer.history[-1]["loss"], 1e-3
    )
    np.testing.assert_allclose(there.evaluation.returns, here.evaluation.returns, rtol=1e-3)


@XLA
def test_a_run_may_move_between_devices(device):
    def trainer(**options):
        return quick_trainer(POLE, 160, options=options, prioritized=True)

    (whole := trainer()).run()
    moving = trainer(out="run")
    for place in device, "cpu", device:
        moving.agent.to(place)
        moving.run(40)
    (resumed := trainer(out="run", resume=True)).run()
    np.testing.assert_allclose(*(x.agent.q_values(np.eye(4)) for x in (resumed, whole)), atol=1e-4)


@pytest.mark.skipif(os.name != "posix", reason="It sends itself a signal.")
@pytest.mark.parametrize(
    "settings", [{"gradient_steps": 10**6}, {"q_lambda": 0.5, "train_freq": 4096, "n_epochs": 1000}]
)
def test_ctrl_c_is_heard_within_a_long_round_which_then_resumes_exactly(settings):
    def trainer(steps, **options):
        agent = DQNAgent.for_env(POLE, DQNConfig(net_arch=()), seed=0)
        return quick_trainer(POLE, steps, agent, options=options, **settings)

    def interrupt():
        while not first._components.learner.counters.updates:
            pass
        os.kill(os.getpid(), signal.SIGINT)

    steps = settings.get("train_freq", 52)
    first = trainer(steps, out="run")
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        first.run()
    assert first._components.learner.counters.owed > 0
    (resumed := trainer(steps, out="run", resume=True)).run()
    (whole := trainer(steps)).run()
    assert_same_state(resumed.agent, whole.agent)
    assert rows(resumed) == rows(whole)


def test_a_callback_may_change_a_setting_which_a_resumed_run_keeps():
    class Longer(rl.Callback):
        def on_episode_end(self, trainer, episode):
            lengths.append(episode.length)
            trainer.env.unwrapped.length = min(episode.length + 1, 5)

    lengths, options = [], {"out": "run", "resume": True, "callbacks": [Longer()]}
    for steps in 8, 17:
        trained(Steps, steps, options=options)
    assert lengths == [3, 4, 5, 5]


class Paying(Steps):
    def __init__(self):
        self.pay = rl.Variable(1.0)

    def step(self, t, action, random):
        return t + 1, self.pay, t >= 2


def test_a_variable_among_the_settings_is_live_and_saved(device):
    def trainer(env, steps):
        agent = DQNAgent.for_env(env, DQNConfig(net_arch=()), device=device, seed=0)
        options = {"out": "run", "resume": True}
        return quick_trainer(env, steps, agent, options=options, eval_every=3, eval_episodes=1)

    first = trainer(env := Paying(), 6)
    first.run(3)
    env.pay.assign(2)
    first.run()
    (resumed := trainer(Paying(), 9)).run()
    assert [(x["episode_return"], x["eval_return"]) for x in resumed.history] == [
        (3, 3),
        (6, 6),
        (6, 6),
    ]


class Dials(Steps):
    action_space = spaces.MultiDiscrete([2, 3], start=[5, 0])

    def step(self, t, action, random):
        reward = rl.tensor([1.0, 2.0])[rl.where(action[:, 1] == t, 9, action[:, 0] - 5)]
        return t + 1, reward, t >= 2

    def action_mask(self, t):
        return rl.ones((len(t), 2), bool), rl.arange(3) != t[:, None]


@pytest.mark.parametrize("branching", [False, True])
def test_masks_by_component_hold_for_joint_and_branched_actions(branching):
    result = rl.run(Dials, steps=2000, n_envs=2, branching=branching, eval_epsilon=0.0, episodes=3)
    assert result.evaluation.mean == 6


def with_method(name, function):
    return type("Faulty", (Steps,), {name: function})


@pytest.mark.parametrize(
    ("name", "function", "cause"),
    [
        ("start", lambda _, n, random: rl.zeros(5, int), "first axis of length n"),
        ("start", lambda _, n, random: rl.tensor(np.random.randint(0, 3, n)), "Draw only from"),
        ("step", lambda _, t, a, r: (t, 1.0, False, False, {}), r"\(state, reward, terminated\)"),
        ("step", lambda _, t, a, r: (t + 0.5, 1.0, False), "float32 .* began as int64"),
        ("step", lambda _, t, a, r: ((t, t), 1.0, False), "a state of the form"),
        ("step", lambda _, t, a, r: (t, t[:, None], False), "one value each"),
        ("step", lambda _, t, a, r: (t + 1, 1 / (t - 4), False), "At step 5: The reward is not"),
        ("observe", lambda _, t: t, "rl.stack"),
        ("observe", lambda _, t: 1 / (t[:, None] - 2), "At step 2: The observation is not finite"),
        ("action_mask", lambda _, t: rl.ones((len(t), 3)), "3 columns"),
        ("action_mask", lambda _, t: rl.stack([t < 1, t < 1], 1), "allows no action"),
        ("info", lambda _, t: t, "a dict of tensors"),
    ],
)
def test_faults_are_explained(name, function, cause):
    with pytest.raises(rl.EnvError, match=cause):
        trained(with_method(name, function), 20)


def test_after_a_failed_start_the_run_goes_on_from_new_episodes():
    class Fragile(Steps):
        broken = False

        def observe(self, t):
            return rl.where((t == 0) & self.broken, np.nan, t)[:, None]

    trainer = quick_trainer(env := Fragile(), 9)
    env.broken = True
    with pytest.raises(rl.EnvError):
        trainer.run()
    env.broken = False
    trainer.run()
    assert trainer.replay.sample(100).next_obs.max() == 3


def test_it_is_named_so_that_a_new_process_finds_it():
    for env in "Market-v0", Market, gym.make("Market-v0"), gym.make_vec("Market-v0", 2):
        named = trained(env, 2).agent.spec.origin
        assert named["env"].removesuffix("-v0") == "tensor_envs:Market"
    changed = gym.make(POLE)
    changed.unwrapped.gravity = 1
    for env in gym.make(POLE), gym.make_vec(POLE, 2), changed:
        assert ("unconfirmed" in trained(env, 2).agent.spec.origin) == (env is changed)
