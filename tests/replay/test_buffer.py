import copy
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rl_toolkit as rl
from rl_toolkit.replay import checkpoint
from rl_toolkit.replay.writer import RewardScaling, Writer


def filled(capacity, count, **options):
    replay = rl.ReplayBuffer(capacity, seed=0, **options)
    for i in range(count):
        replay.add([i], 0, 1.0, [i + 1], False, False)
    return replay


def test_windows_are_consecutive_and_stop_at_the_write_position():
    replay = filled(5, 7, n_steps=3, gamma=0.5)
    batch = replay.sample(200)
    assert len(replay) == 5
    found = set(zip(batch.obs[:, 0], batch.next_obs[:, 0], batch.steps, batch.reward, strict=True))
    assert found == {
        (2, 5, 3, 1.75),
        (3, 6, 3, 1.75),
        (4, 7, 3, 1.75),
        (5, 7, 2, 1.5),
        (6, 7, 1, 1),
    }


def test_a_jump_ends_a_window_and_inputs_are_copied():
    replay, state = rl.ReplayBuffer(9, seed=0, n_steps=3), np.zeros(1)
    for start in 0, 1, 7:
        state[:] = start
        replay.add(state, 0, 0, state + 1, False, False)
    batch = replay.sample(99)
    assert set(zip(batch.obs[:, 0], batch.next_obs[:, 0], strict=True)) == {(0, 2), (1, 2), (7, 8)}


@pytest.mark.parametrize(
    "change",
    [
        {"obs": [np.nan]},
        {"reward": np.inf},
        {"obs": [1, 2]},
        {"next_obs": {"a": 1}},
        {"next_mask": [1]},
        {"obs": [0.5]},
    ],
)
def test_a_bad_transition_is_refused_whole(change):
    replay = filled(5, 2)
    with pytest.raises(rl.InputError):
        replay.add(
            **{"obs": [2], "action": 0, "reward": 0, "next_obs": [3], "terminated": False} | change
        )
    assert len(replay) == 2


def test_an_empty_buffer_and_a_copy():
    with pytest.raises(rl.InputError, match="empty"):
        rl.ReplayBuffer(5).sample(1)
    replay = filled(5, 1)
    twin = copy.deepcopy(replay)
    twin.add([1], 0, 0, [2], False)
    assert (set(replay.sample(50).obs[:, 0]), set(twin.sample(50).obs[:, 0])) == ({0}, {0, 1})


def stacked_episodes(lengths, dtype="uint8"):
    count = 0
    for length in lengths:
        count += 1
        stack = [count] * 4
        for step in range(length):
            count += 1
            before, stack = stack, [*stack[1:], count]
            images = [
                (np.array(x)[:, None, None] % 250 * np.ones((16, 16))).astype(dtype)
                for x in (before, stack)
            ]
            yield images[0], count, 0.0, images[1], False, step == length - 1


@given(st.lists(st.integers(1, 9), min_size=1, max_size=60), st.booleans(), st.booleans())
def test_frames_are_rebuilt_exactly(lengths, tight, prioritized):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rl_toolkit.replay.frames._SPARE_BYTES", 0 if tight else 1 << 20)
        replay = rl.ReplayBuffer(40, seed=0, stacked_frames=4, prioritized=prioritized)
        given = {x[1]: x for x in stacked_episodes(lengths)}
        for transition in given.values():
            replay.add(*transition)
    batch = replay.sample(64)
    assert tight or len(replay) == min(40, len(given))
    np.testing.assert_array_equal(batch.obs, [given[x][0] for x in batch.action])
    np.testing.assert_array_equal(batch.next_obs, [given[x][3] for x in batch.action])


@pytest.mark.parametrize("dtype", ["uint8", "bool", "float32"])
def test_each_frame_is_stored_once_in_its_own_dtype(dtype):
    replay = rl.ReplayBuffer(50, stacked_frames=4)
    for transition in stacked_episodes([10, 10], dtype):
        replay.add(*transition)
    assert replay.sample(1).obs.dtype == dtype
    assert replay._sampler.storage.frames[0].count <= 22


def test_the_size_of_atari_replay_is_known_first(monkeypatch):
    monkeypatch.setattr("rl_toolkit.resources.memory", lambda: 10**9)
    stack = np.zeros((4, 84, 84), "uint8")
    tracemalloc.start()
    with pytest.raises(rl.InputError, match=r"needs 7\.[1-4] GB.*buffer_size"):
        rl.ReplayBuffer(10**6).add(stack, 0, 0, stack, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


ZEROS = np.zeros(2, "float32")


def test_a_save_writes_only_what_is_new(tmp_path):
    def opened(transition, **options):
        replay = rl.ReplayBuffer(30, stacked_frames=4, n_steps=3, prioritized=True, **options)
        replay.add(*transition)
        writer = Writer(replay._sampler.storage, RewardScaling(), 1)
        return replay, checkpoint.ReplayCheckpoint(
            tmp_path, replay._sampler, writer, replay._writer
        )

    first, *others = stacked_episodes([7] * 10)
    (replay, stored), saved = opened(first, seed=0), {"chunks": []}
    for count, transition in enumerate(others, 2):
        replay.add(*transition)
        if count % 10 == 0:
            earlier, saved = saved["chunks"], stored.state_dict()
            new = [x for x in saved["chunks"] if x not in earlier and x["ring"] == "rows"]
            assert sum(x["stop"] - x["start"] for x in new) == 10
    twin, stored = opened(first)
    stored.load_state_dict(saved)
    np.testing.assert_equal(vars(twin.sample(64)), vars(replay.sample(64)))


def prioritized(capacity, count):
    return filled(capacity, count, prioritized=True, priority_alpha=0.5, priority_eps=0)


def test_frequencies_match_probabilities():
    replay, priorities = prioritized(300, 40), np.arange(1, 41.0) ** 2
    replay.update_priorities(np.arange(40), priorities)
    batches = [replay.sample(7, beta=0.5) for _ in range(6000)]
    counts = np.bincount(np.concatenate([batch.index for batch in batches]))
    expected = 42_000 * np.sqrt(priorities) / np.sqrt(priorities).sum()
    assert ((counts - expected) ** 2 / expected).sum() < 72  # Chi-squared with 39 degrees, at 0.1%.
    batch = batches[0]
    np.testing.assert_allclose(
        batch.weight, ((batch.index.min() + 1) / (batch.index + 1)) ** 0.5, rtol=1e-5
    )


def test_a_part_filled_tree_stays_exact():
    replay, generator = prioritized(1000, 333), np.random.default_rng(0)
    for _ in range(2000):
        replay.update_priorities(
            generator.integers(333, size=32) // 2 * 2, 10 ** generator.uniform(-9, 9, 32)
        )
    tree = replay._sampler.tree
    assert tree.total().item() == pytest.approx(tree.levels[0].numpy().sum(), rel=1e-14)
    assert tree.find(rl.tensor(np.array([1 - 1e-16, 1.0]))).tolist() == [332, 332]
    batch = replay.sample(5000)
    assert batch.index.max() < 333
    assert 0 < batch.weight.min() <= batch.weight.max() <= 1


@pytest.mark.parametrize(
    ("index", "priority"), [(1, np.nan), (1, -1), (1, np.inf), (5, 1), (-1, 1)]
)
def test_a_bad_priority_leaves_the_tree_unchanged(index, priority):
    replay = prioritized(10, 5)
    replay.sample(1)
    before = replay._sampler.tree.state_dict()
    with pytest.raises(rl.InputError):
        replay.update_priorities([0, index], [9, priority])
    np.testing.assert_equal(replay._sampler.tree.state_dict(), before)


def test_a_new_entry_gets_the_largest_priority():
    replay = prioritized(10, 2)
    replay.update_priorities([0, 1], [4, 1])
    replay.add([2], 0, 0, [3], False)
    replay.sample(1)
    assert replay._sampler.tree.levels[0][:4].tolist() == [2, 1, 2, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8", "bool"])
def test_steps_are_stored_alike_in_whatever_form_they_come(dtype):
    forms = [lambda x: x, np.ndarray.tolist, lambda x: np.repeat(x, 2)[::2]]
    replays = [rl.ReplayBuffer(7, seed=0, n_steps=3) for _ in range(3)]
    generator = np.random.default_rng(0)
    obs = np.zeros(2, dtype)
    for step in range(40):
        next_obs, ends = generator.integers(2, size=2).astype(dtype), generator.random(2) < 0.1
        for replay, form in zip(
            replays, [forms[0], forms[min(step, 1)], forms[step % 3]], strict=True
        ):
            replay.add(form(obs), step % 3, step / 2, form(next_obs), *ends)
        obs = next_obs if step % 5 else next_obs[::-1].copy()
    first, *others = (vars(replay.sample(64)) for replay in replays)
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"a": x}, lambda x: (x, 3)])
@pytest.mark.parametrize(
    "fault",
    [
        {"obs": np.array([0, np.nan], "float32")},
        {"next_obs": np.array([np.inf, 0], "float32")},
        {"next_obs": np.zeros(1, "float32")},
        {"reward": np.nan},
        {"reward": np.ones(1)},
        {"action": [0, 1]},
    ],
)
def test_a_fault_after_many_usual_steps_is_refused(nest, fault):
    def add(obs=ZEROS, action=1, reward=0.5, next_obs=ZEROS):
        replay.add(nest(obs), action, reward, nest(next_obs), False)

    replay = rl.ReplayBuffer(9)
    for _ in range(3):
        add()
    with pytest.raises(rl.InputError):
        add(**fault)
    assert len(replay) == 3
