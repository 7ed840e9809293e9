import copy
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Recalling, Sampled, Walk, random_batch, trained

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent, DQNConfig

HEADS = ["scalar", "categorical", "quantile", "implicit"]


class Recall(gym.Env):
    """Shows a cue, a blank and a question. It pays 1 for the cue, and 1 for the last action."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.actions = int(self.np_random.integers(2)), []
        return self.cue, {}

    def step(self, action):
        self.actions.append(action)
        asked = len(self.actions) == 3
        reward = float(action == self.cue) + float(action == self.actions[1]) if asked else 0.0
        return min(len(self.actions) + 1, 3), reward, asked, False, {}


def remembering(env, kind="gru", **settings):
    if kind == "own":
        return DQNAgent.for_env(env, model=Recalling(3, 2), seed=0)
    return DQNAgent.for_env(env, DQNConfig(recurrent=kind, net_arch=(8,), **settings), seed=0)


@pytest.mark.parametrize(
    "settings",
    [
        *({"head": head} for head in HEADS),
        {"recurrent": "lstm", "burn_in": 1, "sequence_length": 2, "prioritized": True},
        {"algo": "pqn", "q_lambda": 0.0, "n_envs": 4, "train_freq": 64},
    ],
    ids=str,
)
@pytest.mark.slow
def test_exact_values_that_need_a_memory(settings):
    recipe = rl.Recipe(
        recurrent="gru",
        steps=8000,
        net_arch=[16],
        gamma=0.5,
        learning_rate=1e-2,
        final_learning_rate=0,
        batch_size=16,
        sequence_length=3,
        train_freq=4,
        n_steps=1,
        target_update_interval=50,
        exploration_final_eps=1,
        eval_every=0,
        v_min=0,
        v_max=2,
        n_atoms=9,
        n_quantiles=4,
        n_cosines=4,
    ).replace(**settings)
    agent = DQNAgent.for_env(Recall, recipe.agent_config, seed=0)
    rl.train(agent, Recall, recipe.steps, config=recipe.train_config)
    for cue, second in np.ndindex(2, 2):
        actor, right, repeated = agent.actor(), np.eye(2)[cue], np.eye(2)[second]
        np.testing.assert_allclose(actor.q_values(cue), [0.5, 0.5], atol=0.1)
        actor.act(cue)
        np.testing.assert_allclose(actor.q_values(2), (1 + right) / 2, atol=0.1)
        actor.act(2, mask=repeated.astype(bool))
        np.testing.assert_allclose(actor.q_values(3), right + repeated, atol=0.1)


def played(agent, length, truncated=True, **options):
    """One episode in a buffer, and the Q-values that an actor had on the way and at its end."""
    replay, actor = rl.ReplayBuffer(50, 0, **options), agent.actor()
    obs, values = np.random.default_rng(0).normal(size=(length + 1, 3)).astype("float32"), []
    for t in range(length):
        values.append(actor.q_values(obs[t]))
        last = t == length - 1
        action = actor.act(obs[t], epsilon=1.0)
        replay.add(obs[t], action, 1.0, obs[t + 1], last and not truncated, last and truncated)
    return replay, np.array([*values, actor.q_values(obs[-1])])


@pytest.mark.parametrize("kind", ["gru", "lstm", "own"])
@pytest.mark.parametrize("truncated", [False, True])
def test_unrolling_equals_stepping_and_only_a_truncation_bootstraps(kind, truncated):
    agent = remembering(Walk, kind)
    replay, q = played(agent, 6, truncated, sequence_length=3, burn_in=5)
    batch = replay.sample(20)
    result, t = agent.clone().update(batch, agent), np.asarray(batch.index)
    taken = q[t, np.asarray(batch.action)]
    targets = 1 + 0.99 * q[t + 1].max(1) * (truncated | (t < 5))
    assert set(t) == set(range(6))
    np.testing.assert_allclose(result.td_error, targets - taken, atol=1e-5)


def test_padding_adds_no_loss():
    agent = remembering(Walk)
    batch = played(agent, 2, sequence_length=8)[0].sample(4)
    padding = np.asarray(batch.weight) == 0
    other = replace(batch, reward=np.where(padding, 1e3, batch.reward))
    assert padding.any()
    assert agent.loss(other, agent).item() == agent.loss(batch, agent).item()


def test_sub_envs_and_episodes_are_apart(device):
    agent = remembering(Walk).to(device)
    obs = np.random.default_rng(0).normal(size=(4, 3, 3)).astype("float32")
    together, alone = agent.actor(3), [agent.actor() for _ in range(3)]
    for t, seen in enumerate(obs):
        if t == 2:
            together.reset([1])
            alone[1] = agent.actor()
        each = [actor.q_values(x) for actor, x in zip(alone, seen, strict=True)]
        np.testing.assert_allclose(together.q_values(seen), each, atol=1e-6)
        assert together.act(seen).tolist() == [a.act(x) for a, x in zip(alone, seen, strict=True)]
    kept = copy.deepcopy(together)
    together.reset()
    np.testing.assert_array_equal(together.q_values(seen), agent.actor(3).q_values(seen))
    assert not np.allclose(together.q_values(seen), kept.q_values(seen))


@pytest.mark.parametrize("n_envs", [1, 3])
def test_replay_holds_the_state_that_the_agent_acted_with(n_envs):
    agent = remembering(Walk)
    trainer = trained(Walk, 45, agent, n_envs=n_envs, sequence_length=2, n_steps=1)
    batch = trainer.replay.sample(50)
    blank = ~np.asarray(batch.history.rnn_state).any(1)
    np.testing.assert_array_equal(blank, np.asarray(batch.history.steps.obs)[0, :, 0] == 0)
    assert 0 < blank.sum() < 50


@pytest.mark.parametrize("name", ["CartPole-v1", "rl_toolkit/CartPole-v1"])
def test_evaluation_plays_as_an_actor_does(name):
    agent = trained(name, 600, remembering(name)).agent
    actor, vector_env = agent.actor(), gym.make_vec(name, 3, "sync")

    def between_episodes(step):
        if step.terminated:
            actor.reset()

    by_hand = rl.evaluate(lambda obs, _: actor.act(obs), name, 8, on_step=between_episodes)
    assert len(set(by_hand.returns)) > 1
    for env in name, vector_env:
        assert rl.evaluate(agent, env, 8).returns.tolist() == by_hand.returns.tolist()


def test_every_agent_has_an_actor():
    agent, obs = DQNAgent.for_env(Walk, seed=0), np.eye(3, dtype="float32")
    assert agent.actor(3).act(obs).tolist() == agent.act(obs).tolist()


def test_ones_own_model_needs_no_spaces():
    agent = DQNAgent(Recalling(3, 2), rl.optim.Adam())
    replay, _ = played(agent, 4, sequence_length=2)
    target, batch = agent.clone(), replay.sample(4)
    losses = [agent.update(batch, target).loss for _ in range(20)]
    assert losses[-1] < losses[0]


def test_misuse_is_explained():
    agent, obs = remembering("CartPole-v1"), np.zeros(4, "float32")
    mistakes = {
        r"agent\.actor\(\)": lambda: agent.act(obs),
        r"actor\.q_values": lambda: agent.q_values(obs),
        "sequence_length": lambda: agent.update(random_batch(), agent),
        "a batch of 2": lambda: agent.actor(2).act(obs),
        "below 2": lambda: agent.actor(2).reset([2]),
        "initial_state": lambda: DQNAgent.for_env(Walk, agent.config, model=nn.Linear(3, 2)),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(rl.InputError, match=cause):
            mistake()


def test_without_joining_ones_own_model_gets_vectors_by_key():
    class ByKey(nn.Module):
        def __init__(self):
            self.out = nn.Linear(2, 2)

        def forward(self, x):
            assert {key: part.shape[1:] for key, part in x.items()} == {"at": (2,), "gear": (3,)}
            return self.out(x["at"]) + x["gear"][:, :2]

    env = Sampled(spaces.Dict(at=spaces.Box(0, 1, (2,)), gear=spaces.Discrete(3)))
    agent = DQNAgent.for_env(env, DQNConfig(join_obs=False), model=ByKey())
    trained(env, agent=agent).agent.save("agent.safetensors")
    obs, again = env.observation_space.sample(), rl.load("agent.safetensors", model=ByKey())
    np.testing.assert_array_equal(again.q_values(obs), agent.q_values(obs))


def test_a_history_still_answers_to_its_released_field_names():
    trainer = trained(Walk, 45, remembering(Walk), sequence_length=2, burn_in=1)
    history = trainer.replay.sample(4).history
    steps, before, memory, place, next_place = history
    assert history.before is before
    assert history.memory is memory
    assert history.place is place
    assert history.next_place is next_place
    assert steps.real is steps.valid
