"""Self-play: python benchmarks/games.py [NAME ...]

Auto's settings for games were tuned on seeds from 100 up. Needs: pip install ".[games]"
"""

import functools
import sys
import time

from timing import report, run_named

# isort: split
import numpy as np
from pettingzoo.classic.connect_four.connect_four import env as connect_four_game
from pettingzoo.classic.tictactoe.tictactoe import env as tictactoe_game

import rl_toolkit as rl

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def losing_lines(agent):
    """How many games the agent loses, of all that can be played against it, in each seat."""

    def has_won(squares):
        return any(squares.issuperset(line) for line in LINES)

    @functools.cache
    def after(own, other, own_turn):
        free = [i for i in range(9) if i not in own | other]
        if has_won(own) or has_won(other) or not free:
            return int(has_won(other))
        if not own_turn:
            return sum(after(own, other | {i}, True) for i in free)
        board = np.array([[i in own, i in other] for i in range(9)], "int8").reshape(3, 3, 2)
        obs = {"observation": board, "action_mask": np.isin(range(9), free)}
        return after(own | {agent.act(obs)}, other, False)

    return [after(frozenset(), frozenset(), first) for first in (True, False)]


def tictactoe():
    for seed in range(3):
        began = time.perf_counter()
        lines = losing_lines(rl.run(tictactoe_game, steps=500_000, seed=seed).agent)
        detail = f"{lines} by seat, {time.perf_counter() - began:.0f} s"
        report(f"losing lines with seed {seed}", sum(lines), 0, detail, at_most=True)


def completes_four(stones, row, column):
    def run(down, across):
        places = ((row + k * down, column + k * across) for k in range(1, 5))
        return next(k for k, (i, j) in enumerate([*places, (-1, -1)]) if not holds(i, j))

    def holds(i, j):
        return 0 <= i < 6 and 0 <= j < 7 and stones[i, j]

    return any(run(a, b) + run(-a, -b) >= 3 for a, b in ((0, 1), (1, 0), (1, 1), (1, -1)))


def careful_player(seed):
    """It takes any winning move, or else blocks an immediate loss, or else moves at random."""
    generator = np.random.default_rng(seed)

    def move(obs, mask):
        board, legal = obs["observation"], np.flatnonzero(mask)
        rows = 5 - board.sum((0, 2))
        for side in 0, 1:
            for column in legal:
                if completes_four(board[:, :, side], rows[column], column):
                    return column
        return generator.choice(legal)

    return move


def win_rate(agent, opponent, game=connect_four_game):
    return float((rl.evaluate(agent, game, 1000, seed=1, opponent=opponent).returns > 0).mean())


def connect_four():
    began = time.perf_counter()
    agent = rl.run(connect_four_game, steps=1_000_000).agent
    detail = f"{time.perf_counter() - began:.0f} s"
    report("wins against a random player", win_rate(agent, None), 0.98, detail)
    report("wins against one that wins and blocks", win_rate(agent, careful_player(0)), 0.7)


if __name__ == "__main__":
    run_named([tictactoe, connect_four], sys.argv[1:])
