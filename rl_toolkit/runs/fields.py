"""The flat set of names that recipes and the command line share."""

from dataclasses import dataclass
from typing import Literal

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.settings import Settings, fields_of, setting


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    env: str | None = setting(None, "A Gymnasium id, module:id, or module:Class")
    algo: Literal["dqn", "c51", "qrdqn", "iqn", "mdqn", "rainbow", "pqn"] = setting(
        "dqn", "The preset"
    )
    steps: int = setting(100_000, "Environment steps in all", 1)
    seed: int = setting(
        0, "Seeds the weights, the environment, exploration and replay", 0, 2**63 - 1
    )
    device: str = setting("cpu", "cpu, cuda, cuda:N or xla:cpu")
    model: str | None = setting(
        None, "module:factory, which is given the input shape and the number of actions"
    )
    dataset: str | None = setting(None, "Logged steps to learn from: a file, or a Minari dataset")


FIELDS = fields_of(RunConfig) | fields_of(DQNConfig) | fields_of(TrainConfig)
NESTED = {
    "env_kwargs": 'Arguments of gymnasium.make, as JSON or YAML: "{is_slippery: false}"',
    "wrappers": 'Innermost first: "[{DiscretizeAction: {bins: 5}}, module:Own]"',
}
MAY_CHANGE = {"device", "threads", "jit", "time_budget", "checkpoint_every", "tensorboard"}
"""Those that need not stay the same when a run goes on."""
