"""Values for each component of an action."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import PRESETS, Fixed, Sampled, assert_same_state, small_recipe

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig

BOX = spaces.Box(0, 1, (2,))
UNEVEN = spaces.MultiDiscrete([2, 3], start=[5, -1])
Q = [1.0, 2.0, 10.0, 30.0, 20.0]


class Dials(gym.Env):
    """Pays for each dial that is set as shown. Dial i may not be at (shown + 1) % its size."""

    observation_space = spaces.MultiDiscrete([3, 4, 3])
    action_space = spaces.MultiDiscrete([3, 4, 3], start=[1, 0, -1])

    def __init__(self, form="tuple"):
        self.form = form

    def look(self):
        sizes = self.action_space.nvec
        self.shown = self.np_random.integers(sizes)
        self.masks = tuple(
            np.arange(n) != (x + 1) % n for x, n in zip(self.shown, sizes, strict=True)
        )
        forms = {
            "tuple": self.masks,
            "flat": np.concatenate(self.masks),
            "joint": np.ones(36, bool),
        }
        return self.shown, {"action_mask": forms[self.form]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action)
        digits, self.t = action - self.action_space.start, self.t + 1
        assert all(mask[x] for mask, x in zip(self.masks, digits, strict=True))
        reward = float((digits == self.shown).sum())
        obs, info = self.look()
        return obs, reward, self.t == 2, False, info


gym.register("Dials-v0", Dials)


def fixed(**settings):
    config = DQNConfig(branching=True, gamma=0.5, loss="mse", **settings)
    return DQNAgent.for_env(Sampled(BOX, UNEVEN), config, model=Fixed(Q))


def test_each_component_takes_its_best_legal_choice():
    agent, obs = fixed(), np.zeros(2, "float32")
    assert agent.q_values(obs).tolist() == Q
    assert agent.act(obs).tolist() == [6, 0]
    assert agent.act(obs, mask=([1, 0], [1, 0, 1])).tolist() == [5, 1]
    masks = np.array([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]], bool)
    assert agent.act(np.zeros((2, 2)), mask=masks).tolist() == [[6, -1], [5, 0]]
    random = {tuple(agent.act(obs, 1.0, mask=[1, 1, 1, 0, 1])) for _ in range(60)}
    assert random == {(5, -1), (5, 1), (6, -1), (6, 1)}
    with pytest.raises(rl.InputError, match="allows no action"):
        agent.act(obs, mask=np.array([0, 0, 1, 1, 1], bool))


def test_action_index_gives_the_columns_of_q():
    actions = [[5, 1], [6, -1]]
    assert fixed().action_index(actions).tolist() == [[0, 4], [1, 2]]
    joint = DQNAgent.for_env(Sampled(BOX, UNEVEN))
    assert joint.action_index(actions).tolist() == [2, 3]
    assert isinstance(joint.action_index(rl.tensor(actions)), rl.Tensor)
    with pytest.raises(IndexError, match="out of range"):
        fixed().action_index([[5, 2]])


def test_values_and_targets_are_means_over_the_components():
    obs, actions = np.zeros((2, 2), "float32"), np.array([[5, -1], [6, 1]])
    next_mask = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 0, 1]], bool)
    batch = rl.Batch(obs, actions, np.ones(2), obs, np.zeros(2, bool), next_mask)
    errors = (agent := fixed()).update(batch, agent.clone()).td_error
    assert errors.tolist() == [1 + 0.5 * 16 - 5.5, 1 + 0.5 * 10.5 - 11]

    # A cold policy has no entropy, and each component's bonus is its clipped gap to the best.
    agent = fixed(munchausen=True, munchausen_alpha=0.5, munchausen_clip=-4)
    errors = agent.update(replace(batch, next_mask=None), agent.clone()).td_error
    assert errors == pytest.approx([9 - 0.5 * (1 + 4) / 2 - 5.5, 9 - 0.5 * (0 + 4) / 2 - 11])


@pytest.mark.parametrize("algo", PRESETS)
@pytest.mark.slow
def test_every_preset_learns_under_masks(algo):
    recipe = small_recipe("Dials-v0", algo, branching=True, net_arch=[32], learning_rate=1e-2)
    settings = {"gamma": 0.5, "n_steps": 1, "final_learning_rate": 1e-4, "episodes": 20}
    settings |= {"exploration_initial_eps": 1, "exploration_final_eps": 0.2}
    result = rl.run(recipe, steps=6000 if algo == "pqn" else 3000, **settings)
    assert result.evaluation.mean == 6
    assert result.agent.q_values([0, 0, 0]).shape == (10,)


@pytest.mark.parametrize(("form", "n_envs"), [("tuple", 1), ("tuple", 3), ("flat", 3)])
def test_a_run_resumes_exactly(form, n_envs):
    class Pause(rl.Callback):
        def on_evaluation(self, trainer, evaluation):
            trainer.stop()

    settings = {"branching": True, "cut_traces": True, "exploration_hold": 5, "eval_epsilon": 0.3}
    recipe = small_recipe("Dials-v0", env_kwargs={"form": form}, n_envs=n_envs, **settings)
    recipe = recipe.replace(eval_every=200)
    assert not rl.run(recipe, "run", callbacks=[Pause()], episodes=1).trainer.finished
    resumed = rl.run(recipe, "run", resume=True, episodes=1)
    assert_same_state(resumed.trainer.agent, rl.run(recipe, episodes=1).trainer.agent)
    assert_same_state(rl.load("run"), resumed.agent)


def test_a_rule_of_exploration_gives_a_column_for_each_component():
    def last_legal(q, legal, step, generator):
        return np.array([[np.flatnonzero(legal[0, :end])[-1] for end in (3, 7, 10)]])

    recipe = small_recipe("Dials-v0", branching=True, steps=100, learning_starts=0)
    actions = rl.run(recipe, exploration=last_legal, episodes=1).trainer.replay.sample(50).action
    assert (actions >= [2, 2, 0]).all()
    with pytest.raises(rl.InputError, match="one legal action index per component"):
        rl.run(recipe, exploration=lambda q, *_: q.argmax(1))


@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_mask_of_combinations_is_refused(n_envs):
    recipe = small_recipe("Dials-v0", branching=True, env_kwargs={"form": "joint"}, n_envs=n_envs)
    with pytest.raises(rl.EnvError, match="needs a mask for each component"):
        rl.run(recipe)


@pytest.mark.parametrize("space", [spaces.MultiBinary([10, 10]), spaces.MultiDiscrete([8] * 6)])
def test_past_the_limit_auto_branches_and_other_settings_say_so(space):
    env = Sampled(BOX, space)
    with pytest.raises(rl.InputError, match=r"too many actions.*Set `branching`"):
        DQNAgent.for_env(env)
    assert rl.check(env, steps=20).n_actions in (2**100, 8**6)
    agent = rl.run(env, steps=100, learning_starts=50, episodes=1).agent
    assert agent.config.branching
    assert space.contains(agent.act(np.zeros(2)))


def test_below_the_limit_auto_only_suggests_it(caplog):
    env = Sampled(BOX, spaces.MultiDiscrete([5, 5, 5]))
    assert rl.Recipe.auto(env, branching=True).branching
    assert not caplog.text
    assert not rl.Recipe.auto(env).branching
    assert "125 combinations" in caplog.text


@pytest.mark.parametrize("space", [UNEVEN, spaces.MultiBinary([2, 2])])
def test_an_export_gives_the_same_values_and_actions(space):
    runtime = pytest.importorskip("onnxruntime")
    agent = rl.run(Sampled(BOX, space), steps=80, learning_starts=50, branching=True).agent
    agent.spec = replace(agent.spec, masked=True)
    rl.export_onnx(agent, "policy.onnx")
    obs = np.random.default_rng(0).random((7, 2), "float32")
    mask = np.arange(agent.q_values(obs).shape[1]) != np.arange(7)[:, None]
    q, actions = runtime.InferenceSession("policy.onnx").run(None, {"obs": obs, "mask": mask})
    np.testing.assert_allclose(q, agent.q_values(obs), rtol=1e-4)
    np.testing.assert_array_equal(actions, agent.act(obs, mask=mask))
