"""Each observation is the number of its step, so a sequence shows where it came from."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rl_toolkit as rl

LENGTH, BURN_IN, CAPACITY = 4, 2, 12


def filled(lengths, **options):
    """Episode e counts from 100 e. The last one is still in progress."""
    replay, steps = rl.ReplayBuffer(CAPACITY, 0, sequence_length=LENGTH, **options), []
    for episode, length in enumerate(lengths):
        for t in range(length):
            at, ends = 100.0 * episode + t, t == length - 1 and episode < len(lengths) - 1
            replay.add(np.float32([at]), t % 2, at, np.float32([at + 1]), False, ends)
            steps.append(at)
    return replay, set(steps[-CAPACITY:])


@given(st.lists(st.integers(1, 15), min_size=1, max_size=5), st.sampled_from([1, 3]))
def test_a_sequence_stays_within_its_episode_and_what_is_held(lengths, n_steps):
    replay, held = filled(lengths, burn_in=BURN_IN, n_steps=n_steps)
    batch = replay.sample(16)
    history, obs = batch.history, np.reshape(batch.obs, (LENGTH, 16))
    seen = np.ravel(history.steps.obs)
    np.testing.assert_array_equal(seen[history.position], np.ravel(batch.obs))
    np.testing.assert_array_equal(
        seen[history.position + 16 * (1 if batch.steps is None else batch.steps)],
        np.ravel(batch.next_obs),
    )
    counts = np.reshape(batch.weight, (LENGTH, 16)) > 0
    for i, first in enumerate(obs[0]):
        following = [x for x in first + np.arange(LENGTH) if x in held]
        assert obs[counts[:, i], i].tolist() == following
        before = np.asarray(history.burn_in.obs)[np.asarray(history.burn_in.valid)[:, i], i, 0]
        assert before.tolist() == [x for x in first + np.arange(-BURN_IN, 0) if x in held]


def test_every_step_is_learned_from():
    replay, held = filled([2, 9, 1])
    batch = replay.sample(300)
    assert set(np.ravel(batch.obs)[np.asarray(batch.weight) > 0]) == held
    assert np.mean(batch.weight) == pytest.approx(1)


def test_a_burn_in_needs_a_sequence():
    with pytest.raises(rl.InputError, match="sequence_length"):
        rl.ReplayBuffer(10, burn_in=2)
