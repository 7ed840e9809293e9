import numpy as np
import pytest
from gymnasium import spaces
from helpers import Masked, Recalling, Sampled, Walk, trained

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent, DQNConfig

runtime = pytest.importorskip("onnxruntime")
MIXED = spaces.Dict(
    camera=spaces.Box(0, 255, (40, 38, 3), "uint8"),
    grid=spaces.Box(0, 1, (2, 5, 5), "bool"),
    speed=spaces.Box(0, 9, (2,)),
    gear=spaces.MultiDiscrete([2, 3], start=[1, 0]),
)


def exported(agent):
    rl.export_onnx(agent, "policy.onnx")
    return runtime.InferenceSession("policy.onnx")


@pytest.mark.parametrize("head", ["scalar", "categorical", "quantile", "implicit"])
def test_every_head_with_named_inputs_and_any_batch(head):
    env = Sampled(MIXED, spaces.MultiDiscrete([2, 3], start=[4, 0]))
    config = DQNConfig(
        head=head, dueling=True, noisy=True, layer_norm=True, normalize_obs=True, net_arch=(8,)
    )
    agent = trained(env, 60, DQNAgent.for_env(env, config, seed=0)).agent
    session = exported(agent)
    for size in 1, 7:
        obs = {key: np.stack([space.sample() for _ in range(size)]) for key, space in MIXED.items()}
        q, action = session.run(["q_values", "action"], obs)
        np.testing.assert_allclose(q, agent.q_values(obs), rtol=1e-4, atol=1e-5)
        np.testing.assert_array_equal(action, agent.act(obs))


def test_the_mask_is_an_input():
    agent, obs, mask = trained(Masked()).agent, np.arange(3), np.eye(3, dtype=bool)
    assert exported(agent).run(["action"], {"obs": obs, "mask": mask})[0].tolist() == [0, 1, 2]


def test_a_model_of_ones_own():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3, padding=1),
        nn.BatchNorm2d(2),
        nn.MaxPool2d(3, 2, 1),
        nn.Flatten(),
        nn.Softplus(),
        nn.Linear(18, 2),
    )
    agent = DQNAgent.for_env(Sampled(spaces.Box(0, 1, (1, 6, 6))), model=model)
    obs = np.random.default_rng(0).random((3, 1, 6, 6), "float32")
    np.testing.assert_allclose(
        exported(agent).run(None, {"obs": obs})[0], agent.q_values(obs), atol=1e-5
    )


@pytest.mark.parametrize("kind", ["gru", "lstm", "own"])
def test_a_recurrent_agent_is_taken_and_returned(kind):
    own = {"model": Recalling(3, 2)} if kind == "own" else {"config": DQNConfig(recurrent=kind)}
    agent = DQNAgent.for_env(Walk, **own, seed=0)
    session, actor = exported(agent), agent.actor(5)
    state = np.zeros((5, session.get_inputs()[-1].shape[1]), "float32")
    for obs in np.random.default_rng(0).normal(size=(4, 5, 3)).astype("float32"):
        q, action, state = session.run(None, {"obs": obs, "state": state})
        np.testing.assert_allclose(q, actor.q_values(obs), atol=1e-5)
        np.testing.assert_array_equal(action, actor.act(obs))


def test_a_model_that_scans_from_zeros_of_the_batchs_size():
    class Reader(nn.Module):
        def __init__(self):
            self.cell, self.mix = nn.GRUCell(1, 2), nn.MultiheadAttention(2, 1)

        def forward(self, x):
            def step(h, one):
                return (self.cell(one[:, None], h),) * 2

            _, each = rl.scan(step, rl.zeros((len(x), 2)), x.T)
            return self.mix(each, each, each)[0].sort(0)[-1] + rl.zeros((x.shape[0], 2))

    agent, obs = DQNAgent.for_env(Walk, model=Reader()), np.eye(7, 3, dtype="float32")
    q = exported(agent).run(None, {"obs": obs})[0]
    np.testing.assert_allclose(q, agent.q_values(obs), atol=1e-5)
