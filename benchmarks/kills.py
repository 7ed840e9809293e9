"""Kills runs at seeded random points, and resumes them: python benchmarks/kills.py [KILLS]

Each process ends with no clean-up, as `kill -9` ends it, in turn at a random update or at a
random call among the writes.
"""

import itertools
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import rl_toolkit as rl
from rl_toolkit.storage import archive

KILLED = 137
RECIPE = rl.Recipe(
    "CartPole-v1",
    steps=4000,
    net_arch=[16],
    learning_starts=100,
    buffer_size=1500,
    prioritized=True,
    eval_every=700,
    eval_episodes=2,
    log_every=300,
    checkpoint_every=400,
)


def victim(out, during, count):
    calls = itertools.count()

    def tick():
        if next(calls) == count:
            os._exit(KILLED)

    class Updates(rl.Callback):
        def on_update(self, trainer, result):
            tick()

    def write_in_halves(arrays, path, metadata, write=archive.save_file):
        write(arrays, path, metadata)
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        tick()
        path.write_bytes(whole)

    if during == "writes":
        archive.save_file = write_in_halves
        sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove") and tick())
    rl.run(RECIPE, out, resume=True, callbacks=[Updates()] * (during == "updates"), episodes=1)


def outcome(out):
    trainer = rl.run(RECIPE, out, resume=True, episodes=1).trainer
    rows = [{k: v for k, v in row.items() if "second" not in k} for row in trainer.history]
    agents = trainer.agent, rl.load(out)
    return rows, [np.asarray(x).tobytes() for agent in agents for x in agent.state_dict().values()]


def main(wanted):
    generator, kills, runs, different = random.Random(0), 0, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        expected = outcome(Path(folder, "whole"))
        while kills < wanted:
            runs, status = runs + 1, KILLED
            out = Path(folder, str(runs))
            while status == KILLED and kills < wanted:
                during, most = [("updates", 600), ("writes", 50)][kills % 2]
                status = subprocess.run(
                    [sys.executable, __file__, out, during, str(generator.randrange(most))]
                ).returncode
                kills += status == KILLED
                if status not in (0, KILLED):
                    sys.exit(f"A resumed run failed with status {status}.")
            different += outcome(out) != expected
    print(f"{kills} kills in {runs} runs; {different} runs differ from the uninterrupted one")
    sys.exit(bool(different))


if __name__ == "__main__":
    if len(sys.argv) == 4:
        victim(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 200)
