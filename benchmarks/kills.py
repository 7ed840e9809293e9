"""Kills runs at seeded random points, and resumes them: python benchmarks/kills.py [KILLS [TASK]]

Each process ends with no clean-up, as `kill -9` ends it: in turn at a random update, at a random
call among the writes, or in a random step, during which `overlap` has its second thread at work.
TASK is cartpole or atari.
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
from rl_toolkit.envs.stepping import SingleStepper
from rl_toolkit.storage import archive

KILLED = 137
SMALL = {"steps": 4000, "learning_starts": 100, "buffer_size": 1500, "log_every": 300}
SMALL |= {"eval_every": 700, "eval_episodes": 2, "checkpoint_every": 400}
TASKS = {
    "cartpole": lambda: rl.Recipe("CartPole-v1", net_arch=[16], prioritized=True, **SMALL),
    "atari": lambda: rl.Recipe.find("ALE/Breakout-v5", eval_max_steps=50, **SMALL),
}
# When to kill, and the most such moments that may pass first.
MOMENTS = [("updates", 600), ("writes", 50), ("steps", 1200)]


def victim(task, out, during, count):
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

    def step(*arguments, take=SingleStepper.step):
        tick()
        return take(*arguments)

    if during == "steps":
        SingleStepper.step = step
    if during == "writes":
        archive.save_file = write_in_halves
        sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove") and tick())
    callbacks = [Updates()] * (during == "updates")
    rl.run(TASKS[task](), out, resume=True, callbacks=callbacks, episodes=1)


def outcome(task, out):
    trainer = rl.run(TASKS[task](), out, resume=True, episodes=1).trainer
    rows = [{k: v for k, v in row.items() if "second" not in k} for row in trainer.history]
    agents = trainer.agent, rl.load(out)
    return rows, [np.asarray(x).tobytes() for agent in agents for x in agent.state_dict().values()]


def main(wanted=200, task="cartpole"):
    wanted = int(wanted)
    generator, kills, runs, different = random.Random(0), 0, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        expected = outcome(task, Path(folder, "whole"))
        while kills < wanted:
            runs, status = runs + 1, KILLED
            out = Path(folder, str(runs))
            while status == KILLED and kills < wanted:
                during, most = MOMENTS[kills % len(MOMENTS)]
                status = subprocess.run(
                    [sys.executable, __file__, task, out, during, str(generator.randrange(most))]
                ).returncode
                kills += status == KILLED
                if status not in (0, KILLED):
                    sys.exit(f"A resumed run failed with status {status}.")
            different += outcome(task, out) != expected
    print(f"{kills} kills in {runs} runs; {different} runs differ from the uninterrupted one")
    sys.exit(bool(different))


if __name__ == "__main__":
    if len(sys.argv) == 5:
        victim(*sys.argv[1:4], int(sys.argv[4]))
    else:
        main(*sys.argv[1:])
