"""What keeps a GPU busy and its runs exact, as far as XLA on the processor can show it."""

import os

import numpy as np
import pytest
from helpers import assert_same_state, random_batch, small_recipe

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent
from rl_toolkit.autodiff.indexing import put_rows
from rl_toolkit.devices import find_device
from rl_toolkit.runs.folder import RunFolder

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.parametrize("device", ["xla:cpu", "cuda"], indirect=True)


def test_a_process_takes_memory_as_it_needs_it(device):
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_state_is_updated_in_its_own_buffer_unless_that_is_shared(device):
    total = rl.Variable(np.ones(1000), device=device)
    double = rl.jit(lambda: total.assign(2 * total))
    double()
    address = total._data.unsafe_buffer_pointer()
    double()
    assert total._data.unsafe_buffer_pointer() == address
    twin = rl.Variable(np.zeros(1000), device=device)
    twin.assign(total)
    kept = total.detach(), total.reshape(1000), total.astype(float), twin
    double()
    assert [x[0].item() for x in (*kept, total)] == [4] * 4 + [8]


def test_a_synced_target_keeps_its_weights(device):
    agent = DQNAgent.for_env("CartPole-v1", device=device, seed=0)
    target, obs = agent.clone(), np.ones(4)
    for _ in range(2):
        target.sync(agent)
        before = agent.q_values(obs)
        agent.update(random_batch(), target)
        np.testing.assert_array_equal(target.q_values(obs), before)


def test_a_round_of_updates_does_not_wait_for_the_host(device, monkeypatch):
    place, waits = find_device(device), []
    raise_deferred = type(place).raise_deferred

    def counted(self):
        waits.append(len(self.checks.deferred))
        raise_deferred(self)

    monkeypatch.setattr(type(place), "raise_deferred", counted)
    rl.run(small_recipe(steps=80, train_freq=20, gradient_steps=10, device=device), episodes=1)
    assert max(waits) == 10


def test_a_divergence_is_still_raised_and_changes_nothing(device):
    def loss(agent, batch, target):
        return rl.agents.td_loss(agent, batch, target).value * np.nan

    agent = DQNAgent.for_env("CartPole-v1", device=device, loss_fn=loss)
    before, config = agent.clone(), rl.TrainConfig(learning_starts=9, eval_every=0)
    with pytest.raises(rl.DivergenceError, match="last good weights"):
        rl.train(agent, "CartPole-v1", 10, config=config)
    assert_same_state(agent, before)


def test_a_rollout_is_sent_once_and_then_a_minibatch_at_a_time(device, monkeypatch):
    place, rows = find_device(device), []
    put = type(place).put
    monkeypatch.setattr(type(place), "put", lambda self, x: rows.append(x.shape) or put(self, x))
    rl.run(small_recipe(algo="pqn", steps=64, n_epochs=3, device=device), episodes=1)
    assert (rows.count((68, 4)), rows.count((16, 4))) == (2, 12)


def test_a_checkpoint_records_jax_and_the_card_and_resumes_exactly(device):
    recipe = small_recipe(steps=120, device=device, prioritized=True)
    rl.run(recipe.replace(steps=80, exploration_fraction=0), "run", episodes=1)
    described = RunFolder("run").peek()["machine"]["device"]
    assert jax.__version__ in described
    assert find_device(device).handle.device_kind in described
    longer = recipe.replace(exploration_fraction=0, priority_beta=0.4)
    resumed = rl.run(longer, "run", resume=True, episodes=1).trainer
    whole = rl.run(longer.replace(steps=80), episodes=1).trainer
    whole.extend(40)
    whole.run()
    assert_same_state(resumed.agent, whole.agent)


def test_a_whole_loop_donates_its_state_and_scatters_only_to_unique_rows(device, monkeypatch):
    texts, jit = [], jax.jit

    def recording(function, **options):
        compiled = jit(function, **options)

        def run(*arguments):
            if options.get("donate_argnums") == 0:
                texts.append(compiled.lower(*arguments).as_text())
            return compiled(*arguments)

        return run

    monkeypatch.setattr(jax, "jit", recording)
    settings = {"steps": 60, "n_envs": 3, "prioritized": True, "n_steps": 2, "device": device}
    rl.run(small_recipe("rl_toolkit/CartPole-v1", **settings), episodes=1)
    assert any("unique_indices = true" in text for text in texts)
    assert not any("unique_indices = false" in text for text in texts)
    assert all("tf.aliasing_output" in text for text in texts)


def test_the_last_write_to_a_repeated_row_is_kept(device):
    table, rows = rl.zeros((4, 2), device=device), rl.tensor([[3, 1], [3, 9]], device=device)
    values = rl.arange(8.0, device=device).reshape(2, 2, 2)
    assert put_rows(table, rows, values).tolist() == [[0, 0], [2, 3], [0, 0], [6, 7]]
