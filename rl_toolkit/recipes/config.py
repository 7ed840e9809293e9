"""`TrainConfig`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.errors import InputError
from rl_toolkit.settings import Settings, conflict, fields_of, setting

MAX_EPISODE_STEPS = 10_000
NO_DATASET_IN_PQN = "PQN learns from its own latest steps, so it cannot use a dataset."


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """How experience is gathered and learned from. Step counts are summed over environments."""

    batch_size: int = setting(
        64, "Transitions per update; sequences, if a memory learns from replay", 1, 2**20
    )
    buffer_size: int = setting(100_000, "Transitions that replay holds", 1)
    stacked_frames: int | None = setting(
        None,
        "Frames along an observation's first axis, each stored once; by default as the wrappers "
        "say",
        1,
        1024,
    )
    learning_starts: int = setting(1000, "Steps of random actions before the first update", 0)
    train_freq: int = setting(
        2, "Steps between rounds of updates; with q_lambda, the rollout's size", 1
    )
    gradient_steps: int = setting(1, "Updates per round; -1 means one per step", -1, 10**6)
    target_update_interval: int = setting(250, "Steps between syncs of the target", 1)
    tau: float = setting(1.0, "How far a sync moves the target", high=1, above=0)
    final_learning_rate: float | None = setting(None, "Decay the learning rate linearly to this", 0)
    exploration_initial_eps: float = setting(1.0, "Epsilon at the start", 0, 1)
    exploration_final_eps: float = setting(0.05, "Epsilon after its decay", 0, 1)
    exploration_fraction: float = setting(
        0.2, "The share of the run over which epsilon decays", 0, 1
    )
    exploration_hold: int = setting(
        1, "The most steps that a random action is held; short holds are the likeliest", 1, 1000
    )
    exploration_waits: bool = setting(
        False, "Put off epsilon's decay while all episodes have had the same return"
    )
    n_steps: int = setting(3, "Steps in a return before it bootstraps", 1, 64)
    cut_traces: bool = setting(False, "End a return before the next exploring action")
    sequence_length: int = setting(16, "Steps of each sequence that a memory learns from", 1, 4096)
    burn_in: int = setting(0, "Steps before those, which only warm the state", 0, 4096)
    prioritized: bool = setting(False, "Prioritized replay")
    priority_alpha: float = setting(0.5, "Exponent of priorities", 0, 1)
    priority_beta: float = setting(
        0.4, "Initial exponent of importance weights, which rises to 1", 0, 1
    )
    q_lambda: float | None = setting(
        None, "Learn from rollouts with Q(lambda) returns, without replay or target", 0, 1
    )
    n_epochs: int = setting(2, "Passes over each rollout, with q_lambda", 1, 1000)
    offline: bool = setting(False, "Learn from the dataset alone, so that steps count updates")
    pretrain_updates: int = setting(2000, "Updates on demonstrations before the first step", 0)
    dataset_share: float = setting(0.25, "The demonstrations' share of each batch", high=1, above=0)
    opponents: int = setting(8, "How many earlier clones self-play keeps", 1, 1000)
    reward_scale: float = setting(1.0, "Multiply rewards by this, for learning only", above=0)
    reward_clip: float | None = setting(
        None, "Then clip them to this size, for learning only", above=0
    )
    n_envs: int = setting(1, "Environments to step together", 1, 4096)
    vectorization: Literal["auto", "sync", "async"] = setting(
        "auto",
        "How to step several; auto takes a native form where it is quicker, async uses processes",
    )
    eval_every: int = setting(5000, "Steps between evaluations; 0 means never", 0)
    eval_episodes: int = setting(10, "Episodes per evaluation", 1, 10**6)
    eval_min_steps: int = setting(
        0, "Play further episodes until an evaluation has lasted this many steps", 0, 10**6
    )
    eval_paired: bool = setting(False, "Give every evaluation the same episodes, to compare fairly")
    eval_max_steps: int | None = setting(
        None, "Cap on an evaluation episode; by default the time limit, or 10,000", 1
    )
    eval_epsilon: float = setting(0.0, "The chance of a random action during evaluation", 0, 1)
    eval_in_turns: bool = setting(
        False, "Evaluate on the training environment, between its episodes; never make a second"
    )
    info_keys: tuple[str, ...] = setting((), "Values of an episode's last info to log")
    select_by: str | None = setting(
        None, "The info key whose largest mean chooses the best agent; min:KEY for the smallest"
    )
    target_return: float | None = setting(None, "Finish once an evaluation reaches this")
    time_budget: float | None = setting(None, "Pause after this many seconds", above=0)
    keep: Literal["best", "last"] = setting("best", "Which agent is agent.safetensors")
    checkpoint_every: int | None = setting(
        None, "Steps between checkpoints; by default by time; 0 means only on stopping", 0
    )
    log_every: int | None = setting(
        None, "Steps between rows of metrics; by default 1,000, or a thousandth of a longer run", 1
    )
    log_layer_norms: bool = setting(False, "Log each parameter's gradient norm")
    tensorboard: bool = setting(False, "Also write TensorBoard events to the run folder")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.select_by and not self.eval_every:
            raise InputError("`select_by` chooses among evaluations, so `eval_every` cannot be 0.")
        if self.select_by and not criterion_of(self.select_by).key:
            raise InputError("`select_by` needs a key of info, as in min:cost.")
        if self.gradient_steps == 0:
            raise InputError(
                "`gradient_steps` must be -1 or at least 1: with 0, nothing is learned."
            )
        if self.q_lambda is not None and self.offline:
            raise conflict(NO_DATASET_IN_PQN, q_lambda=self.q_lambda)
        if self.q_lambda is not None and self.prioritized:
            raise conflict(
                "PQN has no replay to prioritize.", prioritized=True, q_lambda=self.q_lambda
            )
        if self.q_lambda is not None and self.train_freq < self.batch_size:
            raise conflict(
                f"a PQN rollout of {self.train_freq} steps cannot fill a batch of "
                f"{self.batch_size}. The setting train_freq is the size of a rollout.",
                batch_size=self.batch_size,
                train_freq=self.train_freq,
                q_lambda=self.q_lambda,
            )


class Criterion(NamedTuple):
    key: str
    sign: int
    """1 if more is better, and -1 if less is."""


def criterion_of(select_by: str) -> Criterion:
    direction, colon, key = select_by.partition(":")
    if colon and (sign := {"min": -1, "max": 1}.get(direction.strip().lower())):
        return Criterion(key.strip(), sign)
    return Criterion(select_by, 1)


def logged_info_keys(config: TrainConfig) -> tuple[str, ...]:
    """The keys of `info` that the settings name."""
    chosen = [criterion_of(config.select_by).key] if config.select_by else []
    return tuple(dict.fromkeys([*config.info_keys, *chosen]))


def check_together(agent: DQNConfig, training: TrainConfig) -> None:
    """Refuse settings of the agent and of training that have no meaning together."""
    if (q_lambda := training.q_lambda) is None:
        return
    if agent.head != "scalar":
        reason = "PQN mixes expected returns, so it has no target for a distribution."
        raise conflict(reason, head=agent.head, q_lambda=q_lambda)
    if agent.munchausen:
        reason = "Munchausen DQN takes its policy from a target network, and PQN has none."
        raise conflict(reason, munchausen=True, q_lambda=q_lambda)
    if training.n_steps not in (1, TrainConfig.n_steps):
        reason = "PQN's Q(lambda) returns already mix all lengths."
        raise conflict(reason, n_steps=training.n_steps, q_lambda=q_lambda)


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
