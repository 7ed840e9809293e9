"""Evaluation is on the task that was trained, and a recipe names no other."""

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from helpers import QUICK, Walk, assert_same_state, quick_trainer, trained

import rl_toolkit as rl


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(gym.registry, "Walk-v0", EnvSpec("Walk-v0", Walk))


def evaluations(trainer):
    return {row["step"]: row["eval_return"] for row in trainer.history if "eval_return" in row}


def test_changes_to_an_object_are_evaluated_once_its_episode_has_ended():
    env = gym.make("Walk-v0")
    env.unwrapped.pay = -2.0
    trainer = quick_trainer(env, 43, eval_every=12)
    trainer.run(20)
    env.unwrapped.pay = 3.0
    trainer.run()
    assert evaluations(trainer) == {15: -10, 25: 15, 40: 15, 43: 15}
    assert trainer.history[-1]["episodes"] == 8


def test_taking_turns_changes_no_result():
    watched = trained(gym.make("CartPole-v1"), 400, eval_every=90)
    assert len(evaluations(watched)) == 5
    assert_same_state(watched.agent, trained("CartPole-v1", 400).agent)


def test_a_vector_waits_for_each_sub_envs_episode():
    def walk(length):
        return type("Longer", (Walk,), {"length": length})

    n_envs = gym.vector.SyncVectorEnv([walk(3), walk(20)])
    trainer = trained(n_envs, 90, eval_every=10, eval_episodes=2, n_steps=1)
    assert evaluations(trainer) == {40: 11.5, 80: 11.5, 90: 11.5}
    batch = trainer.replay.sample(300)
    assert (batch.next_obs == batch.obs + 1).all()


@pytest.mark.parametrize("n_envs", [1, 3])
def test_it_resumes_exactly_from_any_step(n_envs):
    def trainer(**options):
        env = gym.make_vec("CartPole-v1", n_envs, "sync") if n_envs > 1 else gym.make("CartPole-v1")
        return quick_trainer(env, 240, eval_every=60, eval_episodes=2, options=options)

    (whole := trainer()).run()
    while not (resumed := trainer(out="run", resume=True)).finished:
        resumed.run(33)
    assert_same_state(resumed.agent, whole.agent)
    assert evaluations(resumed) == evaluations(whole)


def test_an_evaluation_that_the_clock_abandons_is_done_later():
    def trainer(**settings):
        return quick_trainer("CartPole-v1", 120, eval_every=30, eval_in_turns=True, **settings)

    (whole := trainer()).run()
    hurried = trainer(time_budget=1e-9)
    for _ in range(40):
        hurried.run()
    assert_same_state(hurried.agent, whole.agent)
    assert evaluations(hurried) == evaluations(whole)


class Alone(Walk):
    made = running = 0

    def __init__(self):
        assert not Alone.running, "the simulator is already running"
        Alone.made, Alone.running = Alone.made + 1, 1

    def close(self):
        Alone.running = 0


@pytest.mark.parametrize("algo", ["dqn", "pqn"])
def test_eval_in_turns_makes_one_simulator_in_all(algo):
    Alone.made = 0
    result = rl.run(Alone, "run", algo=algo, steps=60, eval_every=30, eval_in_turns=True)
    assert (Alone.made, Alone.running, result.evaluation.mean) == (1, 0, 5)
    assert evaluations(result.trainer) == {30: 5, 60: 5}


def test_a_second_simulator_that_fails_is_done_without(caplog):
    assert evaluations(rl.run(Alone, steps=60, eval_every=30).trainer) == {30: 5, 60: 5}
    assert caplog.text.count("eval_in_turns") == 1
    caplog.clear()
    assert rl.run(Alone, steps=60, eval_every=0).evaluation.mean == 5
    assert not caplog.text


def test_eval_env_is_used_as_given():
    env, other = Walk(), type("Dear", (Walk,), {"pay": 2.0})
    assert evaluations(trained(env, 10, eval_every=10, options={"eval_env": env})) == {10: 5}
    assert rl.run(env, steps=10, eval_env=other).evaluation.mean == 10
    with pytest.raises(rl.InputError, match="leave `eval_env` out"):
        rl.run(env, eval_env=other, eval_in_turns=True)


def changed(env, **values):
    vars(env.unwrapped).update(values)
    return env


def used(env):
    rl.check(env, 50)
    return env


def shorter(env):
    env._max_episode_steps = 7
    return env


def one_lane_changed():
    n_envs = gym.make_vec("CartPole-v1", 2, "sync")
    changed(n_envs.envs[1], gravity=1.0)
    return n_envs


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: gym.make("CartPole-v1"), "CartPole-v1"),
        (lambda: used(gym.make("Taxi-v4")), "Taxi-v4"),
        (lambda: gym.make("FrozenLake-v1", desc=("SF", "FG")), "FrozenLake-v1"),
        (lambda: gym.wrappers.FrameStackObservation(gym.make("Walk-v0"), 2), "Walk-v0"),
        (lambda: gym.make_vec("CartPole-v1", 2), "CartPole-v1"),
        (lambda: gym.make_vec("CartPole-v1", 2, "sync"), "CartPole-v1"),
        (lambda: lambda: gym.make("CartPole-v1"), "CartPole-v1"),
        (lambda: Walk, "helpers:Walk"),
        (lambda: changed(gym.make("Walk-v0"), pay=2.0), None),
        (lambda: changed(gym.make("CartPole-v1"), gravity=1.0), None),
        (lambda: changed(gym.make_vec("CartPole-v1", 2), gravity=1.0), None),
        (lambda: lambda: changed(gym.make("CartPole-v1"), gravity=1.0), None),
        (lambda: shorter(gym.make("CartPole-v1")), None),
        (one_lane_changed, None),
    ],
)
def test_a_recipe_names_only_what_was_used(make, name, monkeypatch):
    if name == "helpers:Walk":
        monkeypatch.delitem(gym.registry, "Walk-v0")  # That name would mean the id.
    rl.run(make(), "run", episodes=1, **QUICK | {"steps": 4, "eval_every": 4, "eval_episodes": 1})
    assert rl.Recipe.load("run").env == name
