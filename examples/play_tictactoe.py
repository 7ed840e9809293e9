"""Play tic-tac-toe against an agent in the terminal: python play_tictactoe.py [RUN]

Needs the `games` extra. Without a run folder, it first trains an agent for a few seconds.
"""

import sys

import rl_toolkit as rl

GAME = "classic/tictactoe-v3"


def person(obs, mask):
    marks = obs["observation"].reshape(9, 2)
    cells = ["X" if mine else "O" if its else str(i + 1) for i, (mine, its) in enumerate(marks)]
    print("", *(" ".join(cells[i : i + 3]) for i in (0, 3, 6)), sep="\n")
    free = [str(i + 1) for i in range(9) if mask[i]]
    while (answer := input("You are X. Which square? ").strip()) not in free:
        print("Choose one of", ", ".join(free))
    return int(answer) - 1


agent = rl.load(sys.argv[1]) if sys.argv[1:] else rl.run(GAME, steps=30_000).agent


def announce(step):
    if step.terminated:
        print({1: "You win.", 0: "A draw.", -1: "You lose."}[step.reward])


# You move first in the first game, and second in the second.
rl.evaluate(person, GAME, episodes=2, opponent=agent, on_step=announce, progress=False)
