"""`explain` finds what a known policy rests on, for every kind of agent and observation."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from continuous_envs import MixedActions
from gymnasium import spaces
from helpers import Fixed, Masked, Mixed, Sampled, assert_same_state

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import ActorCriticAgent, DQNAgent, DQNConfig

pytest.importorskip("sklearn")


class Formula(nn.Module):
    def __init__(self, function):
        self.function, self.unused = function, nn.Parameter(0.0)

    def forward(self, x, *action):
        return self.function(x, *action) + 0 * self.unused


def with_q(env, function, **settings):
    """An agent whose Q-values are a function of the network's input."""
    model = Formula(lambda x: rl.stack(function(x), 1))
    return DQNAgent.for_env(env, DQNConfig(**settings), model=model)


class Threshold(gym.Env):
    """Action 1 pays obs[2] - 0.3, and action 0 nothing."""

    observation_space, action_space = spaces.Box(0, 1, (4,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs, self.time = self.np_random.random(4, "float32"), 0
        return self.obs, {}

    def step(self, action):
        reward, self.obs = action * (self.obs[2] - 0.3), self.np_random.random(4, "float32")
        self.time += 1
        return self.obs, float(reward), False, self.time == 10, {}


def test_a_threshold_is_found_and_scored_on_the_same_episodes():
    agent = with_q(Threshold, lambda x: [0 * x[:, 0], x[:, 2] - 0.3])
    before, found = agent.clone(), rl.explain(agent, Threshold, steps=1000, names=list("abcd"))
    assert list(found.importance.items()) == [("c", 1), ("a", 0), ("b", 0), ("d", 0)]
    assert str(found.rules) == "if c <= 0.3:\n    choose 0\nelse:\n    choose 1"
    assert (found.agreement, found.rules.n_leaves) == (1, 2)
    played = rl.evaluate(found.rules, Threshold, 100).returns.tolist()
    assert found.score.returns.tolist() == found.agent_score.returns.tolist() == played
    assert found.random_score.mean == pytest.approx(1, abs=0.2)
    assert "100% of the agent's gain" in str(found)
    assert_same_state(agent, before)


def test_leaves_go_to_the_choices_that_matter_and_not_to_the_frequent_ones():
    def q(x):
        return [x[:, 0] * 0.01, (1 - x[:, 0]) * 0.01, rl.where(x[:, 1] > 0.9, 5.0, -5.0)]

    env = Sampled(spaces.Box(0, 1, (2,)), spaces.Discrete(3))
    found = rl.explain(with_q(env, q), env, steps=1000, max_leaves=2)
    assert (next(iter(found.importance)), found.rules([0.5, 0.95])) == ("obs[1]", 2)
    assert found.agreement == pytest.approx(0.55, abs=0.06)


@pytest.mark.parametrize("source", ["info", "obs", "method"])
def test_the_rules_obey_masks(source):
    env = Masked(source)  # Its `step` asserts that the action is legal.
    found = rl.explain(DQNAgent.for_env(env, model=Fixed([0, 1, 2])), env, steps=100)
    assert (str(found.rules), found.agreement) == ("choose 2 (if not allowed: 1)", 1)
    assert list(found.importance) == ["state" if source == "obs" else "obs"]
    assert found.rules(env.reset()[0], [True, False, False]) == 0


def test_the_rules_of_a_branching_agent_obey_masks():
    env = Sampled(spaces.Discrete(2), spaces.MultiDiscrete([2, 3]))
    env.action_masks = lambda: (np.array([1, 1]), np.array([1, 1, 0]))
    agent = DQNAgent.for_env(env, DQNConfig(branching=True), model=Fixed([0, 1, 0, 1, 2]))
    assert str(rl.explain(agent, env, steps=20).rules) == "choose (1, 1)"
    assert all(x[1] < 2 for x in env.actions)


def test_a_table_keeps_its_names_labels_and_large_numbers():
    random, start = np.random.default_rng(0), 1_700_000_000
    table = {"plan": random.choice(["a", "b", "c"], 600), "when": start + random.permutation(600)}
    table |= {"vip": random.choice(["no", "yes"], 600), "offer": random.choice(["no", "10%"], 600)}
    table |= {"gain": np.zeros(600), "id": np.arange(600)}
    roles = {"action": "offer", "reward": "gain", "episode": "id", "terminated": True}
    data = rl.Dataset.from_table(table, obs=["plan", "when", "vip"], **roles)
    agent = with_q(data, lambda x: [x[:, 1] - 0.5, 0 * x[:, 0]])
    found = rl.explain(agent, data)
    assert (found.importance, found.score) == ({"plan": 1, "when": 0, "vip": 0}, None)
    assert str(found.rules) == "if plan is b:\n    choose 10%\nelse:\n    choose no"
    assert found.rules({"vip": "no", "plan": "b", "when": start}) == "10%"
    by_vip = rl.explain(with_q(data, lambda x: [x[:, 4] - 0.5, 0 * x[:, 0]]), data).rules
    assert by_vip({"vip": "yes", "plan": "a", "when": start}) == "10%"
    assert str(by_vip).startswith("if vip is ")


def test_saliency_is_at_the_pixel_that_decides():
    env = Sampled(spaces.Box(0, 255, (12, 16, 3), "uint8"))
    found = rl.explain(with_q(env, lambda x: [x[:, 1, 3, 9], x[:, 0, 0, 0] * 0]), env, steps=20)
    images, maps, actions = found.saliency["obs"]
    assert (images.shape, found.rules, len(actions)) == ((4, 3, 12, 16), None, 4)
    assert np.argwhere(maps).tolist() == [[i, 3, 9] for i in range(4)]


def test_an_actor_critic_is_explained_through_its_policy_and_critics():
    def best(x):
        return rl.where(x[:, 1:] > 0.5, 1.0, -1.0)

    model = nn.Module()
    model.policy = Formula(lambda x: 9 * best(x))
    model.critics = [Formula(lambda x, action: -((action - best(x)) ** 2).sum(1))]
    env = Sampled(spaces.Box(0, 1, (2,)), spaces.Box(0, 10, (1,)))
    found = rl.explain(ActorCriticAgent.for_env(env, model=model), env, steps=1000)
    assert found.importance == {"obs[1]": 1, "obs[0]": 0}
    assert str(found.rules) == "if obs[1] <= 0.5:\n    choose 0\nelse:\n    choose 10"


def _game():
    pytest.importorskip("pettingzoo")
    from games import Nim

    return Nim()


def _branched():
    return Sampled(
        spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]), spaces.MultiDiscrete([3, 4])
    )


@pytest.mark.parametrize(
    ("kind", "env", "settings"),
    [
        (DQNAgent, Mixed, {"recurrent": "gru", "head": "quantile"}),
        (DQNAgent, _branched, {"branching": True, "noisy": True}),
        (DQNAgent, _game, {"head": "implicit"}),
        (ActorCriticAgent, MixedActions, {"max_entropy": True}),
    ],
)
@pytest.mark.slow
def test_other_agents_get_rules_that_play_and_a_plot(kind, env, settings):
    agent = kind.for_env(env, DQNConfig(net_arch=(8,), **settings), seed=0)
    found = rl.explain(agent, env, steps=100)
    assert 1 <= found.rules.n_leaves <= 8
    assert len(found.score.returns) == len(found.agent_score.returns) > 1
    assert all(x.maps.max() == 1 for x in found.saliency.values())
    found.plot("plot.png")
    assert Path("plot.png").stat().st_size > 5000


@pytest.mark.slow
def test_inputs_of_pure_noise_rank_last():
    class Noisy(gym.ObservationWrapper):
        def __init__(self):
            super().__init__(gym.make("MountainCar-v0"))
            self.observation_space = spaces.Box(-9, 9, (5,))

        def observation(self, obs):
            return np.float32([*self.np_random.uniform(-1, 1, 3), *obs])

    agent = rl.run(Noisy, steps=60_000, episodes=1).agent
    assert set(list(rl.explain(agent, Noisy).importance)[:2]) == {"obs[3]", "obs[4]"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": ["a", "a", "b", "c"]}, "4 different names"),
        ({"names": "abcd"}, "4 different names"),
        ({"max_leaves": 0}, "max_leaves"),
        ({"env": "Acrobot-v1"}, "was made for"),
        ({"agent": print}, "instance of Agent"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(rl.InputError, match=message):
        rl.explain(**{"agent": DQNAgent.for_env(Threshold), "env": Threshold} | arguments)
