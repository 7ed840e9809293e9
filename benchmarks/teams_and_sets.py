"""Scores on teams and sets: python benchmarks/teams_and_sets.py [TASK ...]

The auto recipe was tuned on the first four tasks, with seeds from 100 up.
Needs: pip install mpe2 lbforaging
"""

import functools
import statistics
import sys
from pathlib import Path

from timing import report_tasks

# isort: split
from suite import sets, teams

import rl_toolkit as rl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from set_envs import Knapsack, Routing, nearest_neighbour

SEEDS, EPISODES = (1, 2, 3), 300


def team_return(env, steps, seed):
    return rl.run(env, steps=steps, seed=seed, episodes=1000, team_reward=True).evaluation.mean


def knapsack(seed):
    def share(epsilon):
        infos = rl.evaluate(agent, Knapsack(100, 100), EPISODES, epsilon=epsilon).infos
        return statistics.fmean(x["share"] for x in infos)

    agent = rl.run(Knapsack, seed=seed, episodes=1, item_actions=True).agent
    random = share(1)
    return (share(0) - random) / (1 - random)


def routing(seed):
    """Return the length of nearest-neighbour's tours over that of the agent's."""
    agent = rl.run(Routing, seed=seed, episodes=1, item_actions=True).agent
    nearest, ours = (rl.evaluate(x, Routing(20), EPISODES).mean for x in (nearest_neighbour, agent))
    return nearest / ours


def normalised(task, seed, size=None, **settings):
    """Return the score on instances of `size`, where random play gets 0 and the task's rule 1."""
    agent, env = rl.run(task, seed=seed, episodes=1, **settings).agent, task(size) if size else task
    random, best, ours = (
        rl.evaluate(policy, env, EPISODES, epsilon=epsilon).mean
        for policy, epsilon in ((agent, 1), (task.rule, 0), (agent, 0))
    )
    return (ours - random) / (best - random)


def held_out(task, **settings):
    return functools.partial(normalised, task, **settings), 0.9


SPREAD, FORAGING = "mpe2:mpe/simple_spread_v4", "lbforaging:Foraging-8x8-2p-2f-coop-v3"
# A function from the seed to the score, and the mean score to reach.
TASKS = {
    "spread": (functools.partial(team_return, SPREAD, 1_000_000), -11),
    "foraging": (functools.partial(team_return, FORAGING, 2_000_000), 0.45),
    "knapsack": (knapsack, 0.95),
    "routing": (routing, 1),
    "channels": held_out(teams.Channels),
    "signal": held_out(teams.Signal),
    "gate": held_out(teams.Gate, team_reward=True, steps=200_000),
    "exits": held_out(teams.Exits, team_reward=False),
    "scheduling": held_out(sets.Scheduling, size=40, item_actions=True),
    "packing": held_out(sets.Packing, size=100, item_actions=True),
    "outlier": held_out(sets.Outlier, size=30, item_actions=True),
    "coins": held_out(sets.Coins),
    "load": held_out(sets.Load),
}

if __name__ == "__main__":
    report_tasks(TASKS, SEEDS, sys.argv[1:])
