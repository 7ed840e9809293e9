"""Teams: what their players learn, and how they work with the other features."""

import logging
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from team_envs import Apart, Cues, Gift, Listed, Masked, Parallel, Shifts, Unlike

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.errors import EnvError, InputError

SHORT = {"learning_starts": 100, "eval_every": 0, "episodes": 20, "net_arch": [32], "gamma": 0.9}
BOTH = pytest.mark.parametrize("team_reward", [False, True])
slow = pytest.mark.slow


def run(env, steps=1500, **settings):
    return rl.run(env, steps=steps, **SHORT | settings)


def at(time):
    return np.array([time], "float32")


def test_players_who_see_the_same_act_differently(caplog):
    result = run(Apart)
    assert result.trainer.config.team_reward
    assert "`team_reward` is on" in caplog.text
    assert result.evaluation.mean == 1
    assert sorted(result.agent.act({"a": at(0), "b": at(0)}).values()) == [0, 1]


@BOTH
@pytest.mark.parametrize("algo", ["dqn", pytest.param("pqn", marks=slow)])
def test_players_give_only_for_a_team_reward(algo, team_reward):
    result = run(Gift, 8000 if algo == "pqn" else 1500, algo=algo, team_reward=team_reward)
    assert result.evaluation.mean == (2 if team_reward else 0)


@pytest.mark.parametrize(("env", "found"), [(Gift, "different rewards"), (Parallel, "no reward")])
def test_auto_leaves_team_reward_off_and_says_why(env, found, caplog):
    assert not rl.Recipe.auto(env, steps=5000).team_reward
    assert f"the players got {found}" in caplog.text


@pytest.mark.parametrize("cut_off", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("algo", ["dqn", pytest.param("pqn", marks=slow)])
def test_each_player_has_the_value_of_its_own_episode(algo, cut_off):
    steps = 40_000 if algo == "pqn" else 4000
    result = run(partial(Shifts, cut_off), steps, algo=algo, gamma=0.5, team_reward=False)
    q = result.agent.q_values({"a": at(1), "b": at(1)})
    assert q["a"] == pytest.approx([2 if cut_off else 1] * 2, abs=0.06)
    assert q["b"] == pytest.approx([1.75] * 2, abs=0.06)
    assert set(result.evaluation.returns) == {2.5}
    assert set(result.evaluation.lengths) == {4}


def test_own_rewards_are_scaled_and_keep_a_bonus():
    settings = {"reward_scale": 10, "reward_clip": 4, "reward_bonus": lambda x: x.reward * 0 + 1}
    agent = run(Shifts, 4000, gamma=0.5, team_reward=False, **settings).agent
    assert agent.q_values({"b": at(2)})["b"] == pytest.approx([7.5] * 2, abs=0.2)


def test_the_teams_value_is_the_mean_of_its_players():
    agent = DQNAgent.for_env(Gift, DQNConfig(gamma=0.5, loss="mse", double=False), seed=0)
    q = np.array(list(agent.q_values({"a": at(0), "b": at(1)}).values()))
    obs = {"obs": [[at(0), at(1)]], "player": [[0, 1]]}
    taken, best = q[[0, 1], [1, 0]], q.max(1)

    def loss(reward):
        terminated = np.zeros(np.shape(reward), bool)
        return agent.loss(rl.Batch(obs, [[1, 0]], reward, obs, terminated), agent.clone()).item()

    assert loss([2.0]) == pytest.approx((2 + best.mean() / 2 - taken.mean()) ** 2, rel=1e-5)
    assert loss([[1.0, 3.0]]) == pytest.approx((([1, 3] + best / 2 - taken) ** 2).mean(), rel=1e-5)


@slow
@BOTH
def test_players_may_have_different_spaces(team_reward):
    result = run(Unlike, 4000, team_reward=team_reward)
    assert result.evaluation.mean == 1
    env = Unlike()
    actions = result.agent.act(env.reset(seed=3)[0])
    assert all(np.array_equal(actions[x], env.answers[x]) for x in env.agents)


@pytest.mark.parametrize("where", ["info", pytest.param("obs", marks=slow)])
def test_masks_are_obeyed(where):
    result = run(env := Masked(where), 2500, team_reward=False)
    assert result.evaluation.mean == 5
    obs, infos = env.reset()
    masks = {x: info["action_mask"] for x, info in infos.items()} if where == "info" else None
    assert all(result.agent.act(obs, 1.0, masks)["a"] != 0 for _ in range(30))
    if where == "info":
        with pytest.raises(InputError, match="Pass `mask=`"):
            result.agent.act(obs)


@slow
@BOTH
@pytest.mark.parametrize("algo", ["dqn", "pqn"])
def test_each_player_has_its_own_recurrent_state(algo, team_reward):
    settings = {"algo": algo, "team_reward": team_reward, "sequence_length": 4, "burn_in": 2}
    settings |= {"steps": 30_000} if algo == "pqn" else {"steps": 6000, "train_freq": 2}
    result = run(Cues, recurrent="gru", **settings)
    assert result.evaluation.mean == 1
    actor, env = result.agent.actor(), Cues()
    obs, _ = env.reset(seed=1)
    while env.agents:
        obs, rewards, *_ = env.step(actor.act(obs))
    assert rewards == {"a": 1, "b": 1}


@slow
@BOTH
@pytest.mark.parametrize(
    "settings",
    [
        *({"algo": x} for x in ("rainbow", "qrdqn", "iqn", "mdqn")),
        {"n_envs": 3},
        {"n_envs": 2, "vectorization": "async"},
        {"overlap": True},
        {"explore": True},
    ],
    ids=str,
)
def test_teams_combine_with_other_settings(settings, team_reward):
    assert run(Masked, 3000, team_reward=team_reward, **settings).evaluation.mean == 5


@pytest.mark.parametrize("team_reward", [False, pytest.param(True, marks=slow)])
def test_a_resumed_run_has_the_weights_of_an_unbroken_one(team_reward, tmp_path):
    class Pause(rl.Callback):
        def on_step(self, trainer, step):
            if trainer.step == 250:
                trainer.stop()

    whole = run(Cues, 400, team_reward=team_reward).agent
    run(Cues, 400, out=tmp_path, team_reward=team_reward, callbacks=[Pause()])
    run(Cues, 400, out=tmp_path, resume=True)
    for agent in rl.load(tmp_path), pickle.loads(pickle.dumps(whole)):
        np.testing.assert_equal(agent.model.state_dict(), whole.model.state_dict())
        assert agent.act({"b": at(1)}) == whole.act({"b": at(1)})


def test_a_player_acts_on_its_own_observation_alone():
    agent = DQNAgent.for_env(Gift, seed=0)
    alone = agent.q_values({"b": at(1)})
    assert list(alone) == ["b"]
    np.testing.assert_allclose(agent.q_values({"a": at(7), "b": at(1)})["b"], alone["b"])
    with pytest.raises(InputError, match="'c' is not one of the players"):
        agent.act({"c": at(1)})
    with pytest.raises(InputError, match=r"for the player 'a'.*shape"):
        agent.act({"a": [1, 2]})


def test_a_model_of_your_own_is_that_of_one_player(tmp_path):
    settings = {"steps": 2500, "team_reward": True, "eval_every": 0, "learning_rate": 0.02}
    assert (
        rl.run(Gift, tmp_path, model=nn.Linear(4, 2), episodes=5, **settings).evaluation.mean == 2
    )
    assert rl.evaluate(rl.load(tmp_path, model=nn.Linear(4, 2)), Gift, 5).mean == 2
    with pytest.raises(InputError, match="must give 2 Q-values"):
        DQNAgent.for_env(Apart, model=nn.Linear(4, 4))


def test_functions_and_steps_are_by_player():
    steps = []
    played = rl.evaluate(lambda obs, _: dict.fromkeys(obs, 1), Shifts, 1, on_step=steps.append)
    assert played.mean == 2.5
    assert [x.action for x in steps] == [{"a": 1}, {"a": 1, "b": 1}, {"b": 1}, {"b": 1}]
    assert [list(x.obs) for x in steps] == [["a"], ["a", "b"], ["b"], ["b"]]
    assert steps[1].info["player_rewards"].tolist() == [1, 1]

    def highest(obs, masks):
        return {x: mask.nonzero()[0][-1] for x, mask in masks.items()}

    assert rl.evaluate(highest, Masked, 1).mean == 5
    with pytest.raises(InputError, match="for the player 'b'"):
        rl.evaluate(lambda *_: {"a": 0}, Gift, 1)


def test_a_gymnasium_environment_with_a_list_of_rewards_is_a_team():
    result = run(Listed)
    assert result.evaluation.mean == 1
    assert result.agent.act((1, 0)) == (1, 0)
    assert "100% success" in str(rl.evaluate(lambda obs, _: obs, Listed(), 5))


def test_tuples_with_one_reward_are_one_player():
    summed = gym.wrappers.TransformReward(Listed(), sum)
    assert DQNAgent.for_env(summed).q_values((0, 1)).shape == (4,)


def test_check_describes_a_team():
    report = rl.check(Masked, 50)
    assert report.action_space == "Team('a': Discrete(3), 'b': Discrete(3))"
    assert report.masks and report.resumes_exactly and report.seeding_works


def test_the_aec_form_of_a_team_is_refused(caplog):
    from pettingzoo.utils import parallel_to_aec

    with pytest.raises(InputError, match="pass its parallel environment"):
        rl.check(parallel_to_aec(Apart()))

    class Contest(Parallel):
        def pay(self, agent, actions):
            return (actions["a"] - actions["b"]) * (1.0 if agent == "a" else -1.0)

    with caplog.at_level(logging.WARNING):
        assert rl.evaluate(lambda *_: 1, parallel_to_aec(Contest()), 4).outcomes
    assert "pass its parallel environment" in caplog.text


def test_what_a_team_cannot_do_is_refused():
    class Continuous(Parallel):
        def action_space(self, agent):
            return spaces.Box(-1, 1, (1,))

    agent = DQNAgent.for_env(Gift)
    for call, reason in [
        (lambda: rl.run(Continuous), "continuous actions"),
        (lambda: rl.run(Gift, set_obs="."), "this is a team"),
        (lambda: rl.record(agent, Gift), "those of a team"),
        (lambda: rl.evaluate(agent, Unlike), "was made for"),
        (lambda: rl.evaluate(DQNAgent(nn.Linear(4, 2)), Gift), "for_env"),
    ]:
        with pytest.raises(InputError, match=reason):
            call()


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("look", lambda *_: np.zeros(2), "for the player 'a'.*shape"),
        ("look", lambda *_: None, "'a' is in `agents`, but has no observation"),
        ("pay", lambda *_: np.nan, "At step 1, the reward is nan"),
        ("notes", lambda *_: {"action_mask": [0, 0]}, "the mask of 'a' allows no action"),
        ("step", lambda *_: ({}, {}, {}, {}), "five dicts by player"),
    ],
)
def test_a_faulty_environment_is_named(method, fault, message):
    with pytest.raises(EnvError, match=message):
        rl.check(type("Faulty", (Parallel,), {method: fault}))


@slow
def test_an_export_takes_the_stacked_form():
    runtime = pytest.importorskip("onnxruntime")
    agent = run(Shifts, 300).agent
    rl.export_onnx(agent, "policy.onnx")
    given = {"obs": np.float32([[at(0), at(2)]]), "player": np.array([[-1, 1]])}
    q, action = runtime.InferenceSession("policy.onnx").run(None, given)
    assert q[0, 2:] == pytest.approx(agent.q_values({"b": at(2)})["b"], abs=1e-4)
    assert action[0, 1] == agent.act({"b": at(2)})["b"]


@slow
def test_players_of_different_roles_learn_by_a_registry_id():
    pytest.importorskip("mpe2")
    result = run("mpe2:mpe/simple_speaker_listener_v4", 8000, episodes=30)
    assert result.trainer.config.team_reward
    assert result.evaluation.mean > result.random.mean


def test_foraging_is_scored_by_the_mean_of_its_players():
    pytest.importorskip("lbforaging")
    env = "lbforaging:Foraging-5x5-2p-1f-v3"
    assert set(rl.evaluate(DQNAgent.for_env(env), env, 10, epsilon=1).returns.round(6)) == {0, 0.5}
