"""`info` reaches callbacks, evaluations, metrics and the choice of the best agent."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import Masked, Walk, assert_same_state, call, quick_trainer, trained

import rl_toolkit as rl


class Telling(Walk):
    """It changes one dict in place, and every second episode succeeds."""

    def __init__(self):
        self.info, self.count = {"costs": {}}, 0

    def reset(self, **arguments):
        self.info.pop("is_success", None)
        self.info["costs"]["fuel"] = 0
        self.count += 1
        return super().reset(**arguments)

    def notes(self):
        self.info["costs"]["fuel"] = np.float32(2 * self.t)
        if self.t == self.length and self.count % 2:
            self.info["is_success"] = True
        return self.info


class Ears(rl.Callback):
    def __init__(self):
        self.steps, self.episodes = [], []

    def on_step(self, trainer, transition):
        self.steps.append(transition)

    def on_episode_end(self, trainer, episode):
        self.episodes.append(episode)


def assert_whole_walks(steps, n_envs):
    for i in range(n_envs):
        own = [x for x in steps if x.lane == i][:10]
        assert [(x.obs[0], x.next_obs[0]) for x in own] == [(t, t + 1) for t in range(5)] * 2
        assert [x.info["costs"]["fuel"] for x in own] == [2, 4, 6, 8, 10] * 2
        assert [(x.reward, x.terminated, x.truncated) for x in own[3:5]] == [(1, 0, 0), (1, 1, 0)]


@pytest.mark.parametrize("mode", ["alone", "n_envs", *AutoresetMode])
def test_callbacks_and_evaluations_get_it(mode):
    own = isinstance(mode, AutoresetMode)
    env = SyncVectorEnv([Telling] * 2, autoreset_mode=mode) if own else Telling
    n_envs, ears, seen = 1 if mode == "alone" else 2, Ears(), []
    trainer = trained(env, 24, n_envs=n_envs, options={"callbacks": [ears]})
    assert_whole_walks(ears.steps, n_envs)
    assert len(ears.steps) == len(trainer.replay)
    total_reward, length = episode = pickle.loads(pickle.dumps(ears.episodes[0]))
    assert (total_reward, length) == (5, 5)
    assert episode.info == {"costs": {"fuel": 10}, "is_success": True}

    result = rl.evaluate(trainer.agent, trainer.env, 4, on_step=seen.append)
    assert_whole_walks(seen, n_envs)
    assert [x["costs"]["fuel"] for x in result.infos] == [10] * 4


def test_changing_a_transition_changes_no_result():
    spoiler = rl.Callback()
    spoiler.on_step = lambda trainer, step: (step.obs.fill(9), step.next_obs.fill(9))
    spoiled = trained("CartPole-v1", options={"callbacks": [spoiler]})
    assert_same_state(spoiled.agent, trained("CartPole-v1").agent)


def test_an_episode_without_is_success_has_failed():
    settings = {"eval_every": 20, "eval_episodes": 4, "log_every": 5, "info_keys": "costs.fuel"}
    history = trained(Telling, 20, **settings).history
    assert [row["info/is_success"] for row in history] == [1, 0, 1, 0]
    assert (history[-1]["eval_info/is_success"], history[-1]["eval_info/costs.fuel"]) == (0.5, 10)
    assert trained(Telling, 20).history[-1]["info/is_success"] == 0.5
    assert str(rl.evaluate(lambda obs, mask: 0, Telling, 4)).endswith("50% success")


def scripted(costs, pays):
    """Each evaluation's one episode has the next cost and pay."""

    class Scripted(Walk):
        def reset(self, **arguments):
            self.cost, self.pay = next(costs), next(pays)
            return super().reset(**arguments)

        def notes(self):
            return {"cost": self.cost}

    return Scripted()


@pytest.mark.parametrize(("select_by", "best"), [(None, 0), ("cost", 1), ("min:cost", 2)])
def test_select_by_across_a_resume(select_by, best):
    costs, pays, agents = iter([5, 9, 1, 1, None]), iter([4, 1, 3, 2, 3]), []
    keeper = rl.Callback()
    keeper.on_evaluation = lambda trainer, _: agents.append(trainer.agent.clone())
    options = {"eval_env": scripted(costs, pays), "callbacks": [keeper], "out": "run"}
    settings = {"eval_every": 60, "eval_episodes": 1, "select_by": select_by}
    quick_trainer(Walk, 300, options=options, **settings).run(190)
    trained(Walk, 300, options=options | {"resume": True}, **settings)
    assert_same_state(rl.load("run"), agents[best])


def test_a_key_that_never_comes(caplog):
    trained(Telling, 20, info_keys=["costs.feul"], log_every=5)
    assert caplog.text.count("did you mean `costs.fuel`") == 1
    with pytest.raises(rl.InputError, match=r"select_by.*`fuel`.*costs\.fuel"):
        trained(Telling, 20, select_by="min:fuel", eval_every=10)


@pytest.mark.parametrize(
    "given", ["a, Total Cost", ["a", "Total Cost"], '["a", "Total Cost"]', "a,Total Cost,a,"]
)
def test_keys_as_people_type_them(given):
    assert rl.TrainConfig(info_keys=given).info_keys == ("a", "Total Cost")


def test_commands_show_it(capsys, monkeypatch):
    monkeypatch.setitem(gym.registry, "T-v0", gym.envs.registration.EnvSpec("T-v0", Telling))
    flags = ["--steps=20", "--eval-every=10", "--episodes=4", "--info-keys", "costs.fuel"]
    wanted = {"costs.fuel": 10, "is_success": 0.5}
    assert call(capsys, "train", "T-v0", *flags, "--out=run")["info"] == wanted
    assert call(capsys, "eval", "run", "--env=T-v0")["info"] == wanted


def test_random_actions_in_evaluation_are_legal_and_follow_the_seed():
    def first_legal(obs, mask):
        return np.flatnonzero(mask)[0]

    alone = rl.evaluate(first_legal, Masked, 12, epsilon=0.5).returns
    together = rl.evaluate(first_legal, SyncVectorEnv([Masked] * 5), 12, epsilon=0.5).returns
    assert alone.tolist() == together.tolist()
    assert (alone.min(), len(set(alone)) > 2) == (rl.evaluate(first_legal, Masked, 1).mean, True)
