"""An environment that the toolkit was shown is left as it was."""

import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest
from helpers import Counting, Masked, quick_trainer, trained

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent


def marks(env):
    return {"step", "reset"} & vars(env.unwrapped).keys()


def test_a_vector_environment_keeps_its_own_members():
    envs = gym.vector.SyncVectorEnv([lambda: Masked("method")] * 2)
    members = list(envs.envs)
    trainer = trained(envs, options={"out": "run"})
    rl.evaluate(trainer.agent, envs, 2)
    trainer.close()
    assert (envs.envs, marks(envs)) == (members, set())


def normalized():
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))


@pytest.mark.parametrize("look", [lambda env: rl.evaluate(DQNAgent.for_env(env), env, 2), rl.check])
def test_playing_leaves_a_normalizers_statistics(look):
    env = normalized()
    env.reset(seed=0)
    before = {name: np.copy(value) for name, value in vars(env.obs_rms).items()}
    look(env)
    np.testing.assert_equal(vars(env.obs_rms), before)


def test_the_environment_to_evaluate_on_only_borrows_statistics():
    env, other, seen = normalized(), normalized(), []
    own = other.obs_rms

    def spy(obs):
        seen.append((other.obs_rms is env.obs_rms, other.update_running_mean))
        return obs

    watched = gym.wrappers.TransformObservation(other, spy, None)
    trained(env, eval_every=100, eval_episodes=1, options={"eval_env": watched})
    assert set(seen) == {(True, False)}
    assert (other.obs_rms, other.update_running_mean) == (own, True)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_trainers_let_go_in_any_order(order):
    env = Counting()
    trainers = [trained(env, 10), trained(env, 10)]
    trainers[0].run()
    for i in order:
        trainers[i].close()
    assert not marks(env)
    assert env.reset()[0] == 0


def test_a_trainer_that_is_closed_by_a_callback_or_dropped():
    class Closer(rl.Callback):
        def on_end(self, trainer):
            trainer.close()

    env = Counting()
    closed = trained(env, 10, options={"callbacks": [Closer()]})
    assert (closed.step, marks(env)) == (10, set())
    gc.disable()
    try:
        agent = weakref.ref(trained(env, 60, options={"callbacks": [rl.Callback()]}).agent)
        assert (agent(), marks(env)) == (None, set())
    finally:
        gc.enable()


def test_the_users_own_replacement_of_step_survives():
    env = Counting()
    env.step = before = env.step
    trainer = trained(env, 10)
    env.reset = after = lambda: None
    trainer.close()
    assert (env.step, env.reset) == (before, after)


def test_a_closed_trainer_goes_on_from_a_new_episode():
    env = Counting(10)
    trainer = quick_trainer(env, 8, n_steps=1)
    trainer.run(4)
    trainer.close()
    env.step(0)
    trainer.run()
    batch = trainer.replay.sample(99)
    assert (batch.next_obs == batch.obs + 1).all()
