"""Objects that a release has pickled, with what that release computed from them.

To store a release's own: python tests/compatibility/pickles.py COMMIT
"""

import pickle
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig

FOLDER = Path(__file__).parents[1] / "data/pickles"
OBS = np.float32([0.1, -0.2, 0.05, 0.3])
SCREEN = np.zeros((10, 10, 3), "uint8")
TABLE = {"size": [1, 2, 3], "kind": ["a", "b", "a"], "offer": ["x", "y", "x"], "pay": [1, 0, 2]}


def trained(env="CartPole-v1", **settings):
    agent = DQNAgent.for_env(env, DQNConfig(net_arch=[4], **settings), seed=0)
    rl.train(agent, env, 40, config=rl.TrainConfig(learning_starts=20, batch_size=4, eval_every=0))
    return agent


def filled(obs_at, **settings):
    replay = rl.ReplayBuffer(8, seed=0, n_steps=2, **settings)
    for t in range(10):
        replay.add(obs_at(t), t % 2, float(t), obs_at(t + 1), t == 4)
    return replay


def vector_at(t):
    return OBS + t


def frames_at(t):
    return np.arange(t, t + 2, dtype="uint8")[:, None, None].repeat(12, 1).repeat(12, 2)


def table():
    return rl.Dataset.from_table(TABLE, obs=["size", "kind"], action="offer", reward="pay")


def two_images():

    screen = gym.spaces.Box(0, 255, SCREEN.shape, "uint8")
    space = gym.spaces.Dict({"a": screen, "b": screen})
    env = gym.make("rl_toolkit/Catch-v0")
    return gym.wrappers.TransformObservation(env, lambda x: {"a": x, "b": x}, space)


def after_an_update(agent):
    batch = rl.Batch(OBS[None], np.array([1]), np.ones(1), OBS[None] * 2, np.zeros(1, bool))
    agent.update(batch, agent.clone())
    return agent.q_values(OBS)


def after_a_step(actor):
    actor.act(OBS)
    return actor.q_values(OBS)


def sampled(obs_at):
    def use(replay):
        replay.add(obs_at(10), 0, 10.0, obs_at(11), False)
        batch = replay.sample(16)
        return [len(replay), *batch.index, *batch.reward, batch.obs.sum(), batch.next_obs.sum()]

    return use


UNIT_FREE = {"normalize_obs": True, "standardizer": "unit_free", "normalize_returns": True}
# Each case has a function that makes an object, and one that computes numbers from it.
FIRST_CASES = {"agent": (lambda: trained(normalize_obs=True), after_an_update)}
CASES = FIRST_CASES | {
    "normalized": (lambda: trained(**UNIT_FREE), after_an_update),
    "recurrent": (lambda: trained(recurrent="gru").actor(), after_a_step),
    "images": (
        lambda: trained(two_images, conv_norm=True, conv_filters=1),
        lambda agent: agent.q_values({"a": SCREEN, "b": SCREEN + 9}),
    ),
    "table_agent": (
        lambda: DQNAgent.for_env(table(), DQNConfig(net_arch=[4]), seed=0),
        lambda agent: agent.q_values({"size": 2, "kind": "b"}),
    ),
    "dataset": (table, lambda data: [*data.reward, *data.action, *data.returns]),
    "replay": (lambda: filled(vector_at, prioritized=True), sampled(vector_at)),
    "frames": (lambda: filled(frames_at, stacked_frames=2), sampled(frames_at)),
    "sequences": (lambda: filled(vector_at, sequence_length=2), sampled(vector_at)),
    "recipe": (
        lambda: rl.Recipe.auto("CartPole-v1", steps=999),
        lambda recipe: [recipe.replace(seed=1).steps, recipe.train_config.exploration_hold],
    ),
    "evaluation": (lambda: rl.evaluate(trained(), "CartPole-v1", 2), lambda x: x.returns),
    "environment": (lambda: rl.envs.GridWorld(), lambda env: env.q_values(0.9)[0]),
}

if __name__ == "__main__":
    (commit,) = sys.argv[1:]
    (FOLDER / commit).mkdir(parents=True)
    for name, (make, use) in (FIRST_CASES if commit == "02e3246" else CASES).items():
        stored = pickle.dumps(make())
        (FOLDER / commit / f"{name}.pickle").write_bytes(stored)
        np.savetxt(FOLDER / commit / f"{name}.txt", use(pickle.loads(stored)))
