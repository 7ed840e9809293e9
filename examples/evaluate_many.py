"""Rank saved agents on the same episodes: python evaluate_many.py ENV RUN_OR_AGENT_FILE ..."""

import statistics
import sys
from collections import Counter

import rl_toolkit as rl

env, *paths = sys.argv[1:]
rows = []
for path in paths:
    actions = Counter()

    def count(transition, actions=actions):
        actions[str(transition.action)] += 1

    result = rl.evaluate(rl.load(path), env, episodes=50, seed=1, on_step=count)
    success = statistics.fmean(bool(info.get("is_success")) for info in result.infos)
    rows.append((result.mean, success, path, dict(actions.most_common(3))))

for mean, success, path, actions in sorted(rows, key=lambda row: -row[0]):
    print(f"{path}: mean return {mean:.2f}, {success:.0%} success, most used actions {actions}")
