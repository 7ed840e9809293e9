"""Actor-critics learn, and work with the rest of training."""

import gymnasium as gym
import numpy as np
import pytest
from continuous_envs import SMALL, Aim, OwnModel, TensorTools, Tools
from gymnasium import spaces
from helpers import Sampled, assert_same_state, call

import rl_toolkit as rl
from rl_toolkit.agents import ActorCriticAgent, DQNAgent

PENDULUM = "rl_toolkit/Pendulum-v1"
LEARNING = {"steps": 3000, "net_arch": [32, 32], "batch_size": 32, "learning_starts": 500}
LEARNING |= {"eval_every": 0, "learning_rate": 3e-3}


@pytest.mark.parametrize("algo", [{}, {"algo": "td3"}, {"algo": "sac"}], ids=str)
@pytest.mark.slow
def test_the_best_action_is_learned(algo):
    assert rl.run(Aim, **LEARNING | algo).evaluation.mean > 0.99


def test_no_units_matter():
    plain = rl.run(Aim, **LEARNING | {"steps": 600}).agent
    odd = rl.run(lambda: Aim(3e6, 1e-3, pay=1e-7), **LEARNING | {"steps": 600}).agent
    obs = np.float32([[-0.5], [0.2]])
    np.testing.assert_allclose((odd.act(obs) - 3e6) * 1e3, plain.act(obs), atol=0.01)


@pytest.mark.parametrize("algo", [{}, {"algo": "sac"}], ids=str)
@pytest.mark.slow
def test_each_discrete_choice_gets_its_own_continuous_part(algo):
    action = rl.run(Tools, **LEARNING | algo).agent.act(np.float32([[-0.5], [0.5]]))
    assert action["tool"].tolist() == [0, 1]
    np.testing.assert_allclose(action["speed"][:, 0], [20, 80], atol=6)


def test_a_mask_applies_to_the_discrete_part():
    agent = rl.run(lambda: Tools(masked=True), steps=200, episodes=9, **SMALL).agent
    assert [agent.act([0.5], mask=mask)["tool"] for mask in ([1, 0], [0, 1])] == [0, 1]


def test_the_noise_has_its_size_and_decays():
    actions = []

    class Keep(rl.Callback):
        def on_step(self, trainer, step):
            actions.append(step.action - trainer.agent.act(step.obs))

    noise = {"action_noise": 0.1, "final_action_noise": 0, "learning_starts": 0, "train_freq": 9999}
    rl.run(rl.Recipe.auto(Aim, "td3", steps=2000, net_arch=[], **noise), callbacks=[Keep()])
    assert np.std(actions[:400]) == pytest.approx(0.09, rel=0.15)
    assert np.std(actions[-400:]) == pytest.approx(0.0115, rel=0.15)


def test_the_tensor_pendulum_has_gymnasiums_dynamics():
    ours, theirs = gym.make(PENDULUM), gym.make("Pendulum-v1")
    obs = ours.reset(seed=0)[0]
    theirs.reset(seed=0)
    theirs.unwrapped.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]], float)
    assert ours.action_space == theirs.action_space
    for torque in np.random.default_rng(0).uniform(-3, 3, (30, 1)).astype("f"):
        (obs, reward, *_), (expected, paid, *_) = ours.step(torque), theirs.step(torque)
        np.testing.assert_allclose([*obs, reward], [*expected, paid], atol=1e-4)


def test_the_action_space_decides_unless_a_built_in_recipe_discretises():
    def kind(recipe, **settings):
        return type(rl.run(recipe, steps=1, episodes=1, net_arch=[4], **settings).agent)

    assert kind("Pendulum-v1") is kind(rl.Recipe.find("Pendulum-v1")) is DQNAgent
    assert kind("Pendulum-v1", algo="sac") is kind(PENDULUM) is ActorCriticAgent
    assert kind(rl.Recipe.auto("Pendulum-v1")) is kind(rl.Recipe(PENDULUM)) is ActorCriticAgent
    assert rl.Recipe.auto(PENDULUM, "sac").agent_config == rl.Recipe(algo="sac").agent_config


class PauseAt(rl.Callback):
    def on_update(self, trainer, result):
        if trainer.step == 73:
            trainer.stop()


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (PENDULUM, {"prioritized": True, "gradient_steps": 3}),
        ("Pendulum-v1", {"algo": "sac", "n_steps": 2}),
        (TensorTools, {"gamma": 0.9}),
        (Aim, {"model": "continuous_envs:OwnModel", "net_arch": None}),
    ],
)
@pytest.mark.slow
def test_it_resumes_exactly(env, settings, caplog):
    given = SMALL | {"steps": 120, "episodes": 1} | settings
    whole = rl.run(env, **given)
    assert rl.run(env, "run", callbacks=[PauseAt()], **given).trainer.step == 73
    assert_same_state(rl.run(env, "run", resume=True, **given).agent, whole.agent)
    assert not caplog.text


def test_a_tensor_environment_plays_the_same_episodes_in_python():
    agent = rl.run(TensorTools, steps=60, episodes=1, n_envs=3, **SMALL).agent
    compiled, in_python = (
        rl.evaluate(agent, TensorTools, 3, epsilon=0.5, on_step=hook) for hook in (None, id)
    )
    np.testing.assert_allclose(compiled.returns, in_python.returns, rtol=1e-5)


def test_the_trainer_makes_the_updates_of_the_agent(device):
    recipe = rl.Recipe(PENDULUM, algo="td3", steps=50, **SMALL)
    found, expected = (
        rl.run(recipe, episodes=1, **x).agent for x in ({"device": device}, {"jit": False})
    )
    np.testing.assert_allclose(found.act(np.ones(3)), expected.act(np.ones(3)), atol=1e-4)


def test_images_and_a_model_of_ones_own():
    camera = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 3), "uint8"), joints=spaces.Box(0, 1, (2,))
    )
    agent = rl.run(Sampled(camera, spaces.Box(0, 1, (2,))), steps=50, episodes=1, **SMALL).agent
    assert agent.act(camera.sample()).shape == (2,)
    model = OwnModel((1,), 1)
    assert rl.run(Aim, model=model, steps=1, episodes=1).agent.model is model


def noisy_rule(generator):
    return lambda obs, mask: (obs / 2 + generator.normal(0, 0.3)).clip(-1, 1)


@pytest.mark.slow
def test_offline_learning_beats_the_rule_and_estimates_its_value():
    data = rl.record(noisy_rule(np.random.default_rng(0)), Aim, 1500)
    agent = rl.run(data, eval_env=Aim, steps=2000, net_arch=[32, 32], batch_size=32).agent
    score = rl.evaluate(agent, Aim, 500).mean
    assert score > data.returns.mean() + 0.09
    found = rl.estimate(agent, data, updates=400)
    assert found.mean == pytest.approx(score, abs=0.03)
    assert found.uncovered < 0.05


def test_an_estimate_says_when_the_data_lacks_the_agents_actions():
    data = rl.record(lambda obs, mask: np.array([0.9]), Aim, 50)
    assert rl.estimate(ActorCriticAgent.for_env(Aim), data, updates=2).uncovered > 0.9


def test_demonstrations_are_imitated_before_the_first_step():
    data = rl.record(lambda obs, mask: obs, Aim, 200)
    given = LEARNING | {"steps": 1, "pretrain_updates": 600}
    assert rl.run(Aim, dataset=data, **given).evaluation.mean > 0.97


def test_a_dataset_infers_a_box_and_refuses_actions_outside_a_given_one():
    columns = {"obs": np.zeros((3, 1)), "next_obs": np.zeros((3, 1)), "reward": [0, 0, 0]}
    columns |= {"action": [[0.5], [2.0], [1.0]], "terminated": [1, 1, 1]}
    assert rl.Dataset(**columns).action_space == spaces.Box(0.5, 2, (1,), np.float64)
    with pytest.raises(rl.InputError, match=r"row 1, is not in Box\(0, 1"):
        rl.Dataset(**columns, action_space=spaces.Box(0, 1, (1,)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"q_lambda": 0.5, "train_freq": 256}, "PQN"), ({"exploration": max}, "`action_noise`")],
)
def test_what_needs_listed_actions_is_refused(settings, cause):
    with pytest.raises(rl.InputError, match=cause):
        rl.run(Aim, **settings)


def test_settings_of_the_other_kind_of_agent_get_a_notice(caplog):
    rl.run(Aim, steps=1, episodes=1, dueling=True)
    rl.run("CartPole-v1", steps=1, episodes=1, action_noise=0.3)
    assert "`dueling` has no effect" in caplog.text
    assert "`action_noise` has no effect" in caplog.text


def test_the_commands(capsys, caplog):
    quick = "--steps", 60, "--net-arch", 4, "--learning-starts", 40, "--episodes", 2
    trained = call(capsys, "train", PENDULUM, *quick, "--out", "run")
    assert trained["mean_return"] < 0 and call(capsys, "eval", "run")["mean_return"] < 0
    assert call(capsys, "train", "--recipe", "run", "--episodes", 2)["ci"] == trained["ci"]
    assert call(capsys, "diagnose", "run")["findings"] == []
    assert not caplog.text
    swept = rl.sweep(rl.Recipe(PENDULUM, steps=50, **SMALL), seeds=1, out="sweep", episodes=1)
    assert list(swept.scores) == ["td3"] and not swept.failures


def test_a_search_tries_settings_that_apply():
    pytest.importorskip("optuna")
    found = rl.tune(rl.Recipe(PENDULUM, steps=50, **SMALL), trials=1, seeds=1, episodes=1)
    assert found.recipe.algo == "td3" and "action_noise" in found.changes
