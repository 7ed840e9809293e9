"""Actions of any space are inside it, and in its own structure and units, wherever they appear."""

import gymnasium as gym
import numpy as np
import pytest
from continuous_envs import ACTION_SPACES, MIXED, SMALL, sampled
from gymnasium import spaces
from helpers import Walk, assert_same_state

import rl_toolkit as rl
from rl_toolkit.agents import ActorCriticAgent, DQNAgent
from rl_toolkit.autodiff.trees import leaves_of, map_leaves
from rl_toolkit.envs.actions import action_codec, action_space_of
from rl_toolkit.envs.codecs.base import encoded_actions

each_space = pytest.mark.parametrize("space", ACTION_SPACES.values(), ids=ACTION_SPACES)


def assert_close(first, second, space):
    split = action_space_of(space).split
    for a, b in zip(split(first), split(second), strict=True):
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=0, atol=1e-3)


@each_space
def test_the_extremes_are_inside_and_encoding_undoes_decoding(space):
    codec = action_codec(action_space_of(space), None)
    uniform = np.array([0, 0.3, 1 - 1e-12]).reshape(3, *[1] * len(codec.shape))
    encoded = codec.sample(np.broadcast_to(uniform, (3, *codec.shape)), None)
    assert all(space.contains(codec[x]) for x in encoded)
    decoded = map_leaves(np.asarray, codec.decode(rl.tensor(encoded)))
    assert_close(decoded, codec[encoded], space)
    assert_close(codec[encoded_actions(codec, decoded)], decoded, space)


@each_space
@pytest.mark.slow
def test_a_run_its_files_and_its_data(space, tmp_path):
    steps = []

    class Keep(rl.Callback):
        def on_step(self, trainer, step):
            steps.append(step)

    result = rl.run(
        lambda: sampled(space), "run", steps=60, episodes=1, callbacks=[Keep()], **SMALL
    )
    agent, obs = rl.load("run"), steps[0].obs
    assert type(agent) is (
        DQNAgent if "Box(-1, 1" in str(space) or "Box" not in str(space) else ActorCriticAgent
    )
    assert all(space.contains(x.action) for x in steps)
    assert space.contains(agent.act(obs)) and space.contains(agent.act(obs, epsilon=1))
    assert_close(agent.act(obs), result.agent.actor().act(obs), space)
    assert_close(
        map_leaves(lambda x: x[1], agent.act(np.array([obs * 0, obs]))), agent.act(obs), space
    )

    batch = result.trainer.replay.sample(1)
    assert_close(map_leaves(lambda x: x[0], batch.action), steps[batch.index[0]].action, space)
    rl.record(agent, sampled(space), 2, epsilon=0.5).save(tmp_path / "data")
    data = rl.Dataset.load(tmp_path / "data")
    assert {len(x) for x in leaves_of(data.action)} == {10}
    assert rl.run(data, steps=4, net_arch=[4]).estimate.uncovered <= 1


@each_space
@pytest.mark.slow
def test_a_loop_of_ones_own(space):
    env, replay = sampled(space), rl.ReplayBuffer(10)
    agent = rl.run(env, steps=1, episodes=1, net_arch=[4]).agent
    obs, before = env.reset(seed=0)[0], agent.clone()
    for _ in range(3):
        replay.add(obs, agent.act(obs, epsilon=0.5), 1.0, obs, False)
    assert np.isfinite(agent.update(replay.sample(4), before).loss)


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("name", ["vector", "nested", "discrete tuple"])
@pytest.mark.slow
def test_an_episode_in_progress_resumes_exactly(name, n_envs, caplog):
    class Steered(Walk):
        action_space, length = ACTION_SPACES[name], 50

        def step(self, action):
            self.pay = float(sum(map(np.sum, leaves_of(action))))
            for x in leaves_of(action):
                if np.ndim(x):
                    x *= 0  # An environment may change the action that it is given.
            return super().step(action)

    class Pause(rl.Callback):
        def on_step(self, trainer, step):
            if trainer.step == 62:
                trainer.stop()

    given = SMALL | {"steps": 90, "episodes": 1, "n_envs": n_envs}
    whole = rl.run(Steered, **given)
    assert rl.run(Steered, "run", callbacks=[Pause()], **given).trainer.step == 62
    assert_same_state(rl.run(Steered, "run", resume=True, **given).agent, whole.agent)
    assert "exactly" not in caplog.text


def test_a_vector_environment_gets_batches_of_each_part():
    vector = gym.vector.SyncVectorEnv([lambda: sampled(MIXED)] * 3)
    agent = rl.run(vector, steps=60, episodes=2, **SMALL).agent
    by_function = rl.evaluate(lambda obs, mask: agent.act(obs), vector, 3)
    assert by_function.mean <= 5


@pytest.mark.parametrize(
    ("space", "remedy"),
    [
        (spaces.Box(-np.inf, 1, (2,)), "TransformAction"),
        (spaces.Box(np.finfo("f").min, np.finfo("f").max, (2,)), "finite bounds"),
        (spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Text(4)), "is not a Box"),
        (spaces.Text(4), "is not a Box"),
    ],
)
def test_a_space_that_no_agent_can_act_in_still_scores_a_function(space, remedy):
    with pytest.raises(rl.InputError, match=remedy):
        rl.run(sampled(space))
    fixed = np.zeros(2, "f") if isinstance(space, spaces.Box) else space.sample()
    steps = []
    assert rl.evaluate(lambda *_: fixed, sampled(space), 2, on_step=steps.append).mean == 5
    np.testing.assert_equal(steps[0].action, fixed)


def test_each_kind_of_agent_names_the_other():
    with pytest.raises(rl.InputError, match=r"td3 or sac.*multidiscrete.*--branching"):
        rl.run(sampled(spaces.Box(-1, 1, (3,))), algo="dqn")
    with pytest.raises(rl.InputError, match="is discrete, and an actor-critic"):
        rl.run("CartPole-v1", algo="sac")


def test_an_agent_acts_in_a_wider_range_but_trains_only_in_its_own():
    agent = ActorCriticAgent.for_env(sampled(spaces.Box(0, 0.1, (1,))))
    same, wider = (sampled(spaces.Box(0, x, (1,), np.float64)) for x in (0.1, 9))
    rl.evaluate(agent, same, 1)
    rl.evaluate(agent, wider, 1)
    assert max(wider.actions) <= 0.1
    with pytest.raises(rl.InputError, match="cannot train in"):
        rl.Trainer(agent, wider)
    with pytest.raises(rl.InputError, match=r"made for .* Box\(0, 0.1"):
        rl.evaluate(agent, sampled(spaces.Box(0, 0.01, (1,))))


def test_check_describes_continuous_actions():
    report = rl.check(sampled(MIXED), 20)
    assert report.n_actions is None
    assert "'speed': Box(0, 500, (2,), float32)" in str(report)


@pytest.mark.parametrize("high", [0.5, 2])
def test_a_run_cannot_start_from_an_agent_with_other_bounds(high):
    ActorCriticAgent.for_env(sampled(spaces.Box(0, 1, (1,)))).save("agent")
    with pytest.raises(rl.InputError, match="Cannot start from"):
        rl.run(sampled(spaces.Box(0, high, (1,))), init_from="agent", steps=1)
