import gymnasium as gym
import numpy as np
import pytest

import rl_toolkit as rl
from rl_toolkit.envs.spaces import Space
from rl_toolkit.training.novelty import VisitCounts, is_repeat


def visits(path, episodes, valid=None):
    """Return the counts after a walk from the origin, and the cells of its steps."""
    path = np.array(path, np.float32).reshape(len(path), 1, -1)
    space = Space.of(gym.spaces.Box(-np.inf, np.inf, path.shape[2:]))
    counts = VisitCounts(space, [0 * path[0]], seed=0)
    steps = zip(path, episodes, valid or [True] * len(path), strict=True)
    cells = [
        counts.visit([rl.tensor(x)], rl.tensor([episode], np.int64), rl.tensor([ok], bool))
        for x, episode, ok in steps
    ]
    return counts, cells


def novelties(counts, cells):
    return [counts.novelty(x).mean().item() for x in cells]


def test_novelty_falls_with_the_root_of_the_count_and_is_0_within_an_episode():
    counts, cells = visits([4, 4, 4, 4, -4], episodes=[0, 1, 1, 2, 2])
    assert novelties(counts, cells) == pytest.approx([0.5, 0.5, 0, 0.5, 1])
    assert [is_repeat(x).item() for x in cells] == [False, False, True, False, False]
    assert [counts.rarity(x).item() for x in cells] == [0.25, 0.25, 0, 0.25, 0]


def test_rows_that_are_not_valid_are_not_counted():
    counts, cells = visits([4, 4, 4], episodes=[0, 1, 2], valid=[True, False, False])
    assert novelties(counts, cells[:1]) == [1]


def test_units_do_not_matter():
    path = np.random.default_rng(0).integers(-8, 8, (60, 2))
    found = [novelties(*visits(path * x, np.arange(60) // 9)) for x in (1, [2**20, 2**-20])]
    assert np.corrcoef(*found)[0, 1] > 0.999


def test_an_input_of_noise_does_not_hide_a_new_value_of_another():
    noise = np.random.default_rng(0).uniform(-1, 1, (400, 3))
    counts, cells = visits(np.c_[noise, np.arange(400) == 399], range(400))
    *usual, new = (counts.novelty(x)[0, -1].item() for x in cells[-20:])  # Of single inputs.
    assert new > 2 * np.mean(usual)


def test_cells_of_a_grid_that_was_outgrown_are_no_longer_novel():
    counts, cells = visits([1, 0.5, 40, 39, 1], episodes=range(5))
    before, _, far, _, after = novelties(counts, cells)
    assert before == 0 < far < after == 1


def test_a_single_input_stays_novel_when_another_outgrows_its_grid():
    counts, cells = visits([[0, 1], [0, 1], [3, 1], [0, 50]], episodes=range(4))
    assert counts.novelty(cells[2]).tolist() == [[0, 0, 0, 0, 1]]
