"""`TrainConfig` and `RunConfig`, the settings of training and of a whole run."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.errors import InputError
from rl_toolkit.settings import Settings, conflict, fields_of, setting

MAX_EPISODE_STEPS = 10_000
ACTOR_CRITICS = ("td3", "sac")
NO_DATASET_IN_PQN = "PQN learns from its own latest steps, so it cannot use a dataset."
NO_RECURRENT_EXPLORING = "replay holds the recurrent states of one agent, and exploring takes two."


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """The settings for collecting experience and learning from it.

    Step counts are summed over all sub-environments.
    """

    batch_size: int = setting(64, "Transitions per update, or sequences if recurrent", 1, 2**20)
    buffer_size: int = setting(100_000, "Capacity of the replay buffer, in transitions", 1)
    stacked_frames: int | None = setting(
        None, "Frames in a stacked observation; by default read from the wrappers", 1, 1024
    )
    learning_starts: int = setting(1000, "Steps of random actions before the first update", 0)
    train_freq: int = setting(2, "Steps between rounds of updates; PQN's rollout size", 1)
    gradient_steps: int = setting(1, "Updates per round; -1 means one per step", -1, 10**6)
    target_update_interval: int = setting(250, "Steps between target network updates", 1)
    tau: float = setting(1.0, "Polyak coefficient of a target update; 1 copies", high=1, above=0)
    final_learning_rate: float | None = setting(None, "Decay the learning rate linearly to this", 0)
    exploration_initial_eps: float = setting(1.0, "Epsilon at the start", 0, 1)
    exploration_final_eps: float = setting(0.05, "Epsilon after its decay", 0, 1)
    exploration_fraction: float = setting(0.2, "Share of the run in which epsilon decays", 0, 1)
    exploration_hold: int = setting(
        1,
        "Most steps that a random action is repeated (ez-greedy); short runs are likeliest",
        1,
        1000,
    )
    exploration_waits: bool = setting(False, "Delay epsilon's decay while all returns are equal")
    explore: bool = setting(False, "Directed exploration, for rewards that random actions miss")
    auto_explore: bool = setting(False, "Use directed exploration while all returns are equal")
    action_noise: float = setting(
        0.1, "Standard deviation of the noise on continuous actions, whose range is -1 to 1", 0
    )
    final_action_noise: float | None = setting(None, "Decay the action noise linearly to this", 0)
    n_steps: int = setting(3, "Rewards in an n-step return before it bootstraps", 1, 64)
    cut_traces: bool = setting(False, "End an n-step return before an exploratory action")
    auto_gamma: bool = setting(False, "Choose gamma during the run, if it starts at its default")
    her: bool = setting(False, "Hindsight experience replay, for observations with a goal")
    absorbing_failures: bool = setting(
        False, "With her, an episode that terminates away from the goal pays its last cost for ever"
    )
    team_reward: bool = setting(False, "A team's players learn from the sum of their rewards (VDN)")
    sequence_length: int = setting(16, "Steps in a recurrent agent's training sequence", 1, 4096)
    burn_in: int = setting(
        0, "Steps before a sequence that only update the recurrent state", 0, 4096
    )
    prioritized: bool = setting(False, "Prioritized experience replay (PER)")
    priority_alpha: float = setting(0.5, "Exponent of priorities", 0, 1)
    priority_beta: float = setting(0.4, "Importance weights' exponent, which rises to 1", 0, 1)
    q_lambda: float | None = setting(None, "PQN: Q(lambda) on rollouts, without replay", 0, 1)
    n_epochs: int = setting(2, "Passes over each rollout in PQN", 1, 1000)
    offline: bool = setting(False, "Offline RL: learn from the dataset alone; steps count updates")
    holdout: float = setting(
        0.0, "Share of episodes that offline RL keeps for its estimate", 0, 0.9
    )
    pretrain_updates: int = setting(2000, "Updates on demonstrations before the first step", 0)
    dataset_share: float = setting(0.25, "Share of demonstrations in each batch", high=1, above=0)
    opponents: int = setting(8, "How many earlier clones self-play keeps", 1, 1000)
    reward_scale: float = setting(1.0, "Multiply rewards by this, for learning only", above=0)
    reward_clip: float | None = setting(None, "Clip scaled rewards, for learning only", above=0)
    terminal_on_life_loss: bool = setting(
        False, "Count a drop in info's lives as the end of an episode, for learning only"
    )
    n_envs: int = setting(1, "Sub-environments to step together", 1, 4096)
    vectorization: Literal["auto", "sync", "async"] = setting(
        "auto",
        "How to step sub-environments; async uses processes, auto a faster native form",
    )
    overlap: bool = setting(False, "Update on a second thread while the environment steps")
    eval_every: int = setting(5000, "Steps between evaluations; 0 means never", 0)
    eval_episodes: int = setting(10, "Episodes per evaluation", 1, 10**6)
    eval_min_steps: int = setting(
        0, "Add episodes until an evaluation has this many steps", 0, 10**6
    )
    eval_paired: bool = setting(False, "Give every evaluation the same episodes, to compare fairly")
    eval_max_steps: int | None = setting(
        None, "Cap on an evaluation episode; by default the time limit, or 10,000", 1
    )
    eval_epsilon: float = setting(0.0, "The probability of a random action during evaluation", 0, 1)
    eval_in_turns: bool = setting(False, "Evaluate on the training environment between episodes")
    info_keys: tuple[str, ...] = setting((), "Keys of an episode's last info to log")
    select_by: str | None = setting(
        None, "The info key whose largest mean chooses the best agent; min:KEY for the smallest"
    )
    target_return: float | None = setting(None, "Finish once an evaluation's mean reaches this")
    time_budget: float | None = setting(None, "Pause after this many seconds", above=0)
    keep: Literal["best", "last"] = setting("best", "Which agent to save as agent.safetensors")
    checkpoint_every: int | None = setting(
        None, "Steps between checkpoints; by default timed; 0 saves only on stopping", 0
    )
    log_every: int | None = setting(
        None, "Steps between rows of metrics; by default 1,000, or a thousandth of a longer run", 1
    )
    log_layer_norms: bool = setting(False, "Log each parameter's gradient norm")
    tensorboard: bool = setting(False, "Also write TensorBoard events to the run folder")
    track: Literal["mlflow", "wandb"] | None = setting(
        None, "Also log settings, metrics and the final agent to mlflow or wandb"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.select_by and not self.eval_every:
            raise InputError("`select_by` chooses among evaluations, so `eval_every` cannot be 0.")
        if self.select_by and not criterion_of(self.select_by).key:
            raise InputError("`select_by` needs a key of info, as in min:cost.")
        if self.gradient_steps == 0:
            raise InputError("`gradient_steps` must be -1 or at least 1; with 0 nothing learns.")
        if self.holdout and not self.offline:
            raise conflict("only an `offline` run holds episodes out.", holdout=self.holdout)
        if self.q_lambda is not None and self.offline:
            raise conflict(NO_DATASET_IN_PQN, q_lambda=self.q_lambda)
        if self.q_lambda is not None and self.prioritized:
            reason = "PQN has no replay to prioritize."
            raise conflict(reason, prioritized=True, q_lambda=self.q_lambda)
        if self.q_lambda is not None and self.her:
            reason = "PQN learns from the returns of real episodes, and has no replay to relabel."
            raise conflict(reason, her=True, q_lambda=self.q_lambda)
        if self.terminal_on_life_loss and self.her:
            reason = "relabelling decides anew where an episode ends."
            raise conflict(reason, terminal_on_life_loss=True, her=True)
        if self.q_lambda is not None and self.auto_gamma:
            reason = "`gamma` is chosen from the episodes in replay, and PQN has none."
            raise conflict(reason, auto_gamma=True, q_lambda=self.q_lambda)
        for name in "explore", "auto_explore":
            if self.q_lambda is not None and getattr(self, name):
                reason = "the exploration agent learns from replay, and PQN has none."
                raise conflict(reason, **{name: True}, q_lambda=self.q_lambda)
        if self.q_lambda is not None and self.overlap:
            reason = "PQN collects each rollout with the weights that the last one led to."
            raise conflict(reason, overlap=True, q_lambda=self.q_lambda)
        if self.q_lambda is not None and self.train_freq < self.batch_size:
            size, batch = self.train_freq, self.batch_size
            reason = f"a PQN rollout of {size} steps (train_freq) cannot fill a batch of {batch}."
            raise conflict(reason, batch_size=batch, train_freq=size, q_lambda=self.q_lambda)


class Criterion(NamedTuple):
    """The `info` key of `select_by`, with sign 1 if more is better and -1 if less is."""

    key: str
    sign: int


def criterion_of(select_by: str) -> Criterion:
    direction, colon, key = select_by.partition(":")
    if colon and (sign := {"min": -1, "max": 1}.get(direction.strip().lower())):
        return Criterion(key.strip(), sign)
    return Criterion(select_by, 1)


def logged_info_keys(config: TrainConfig) -> tuple[str, ...]:
    """Return the keys of `info` that `info_keys` and `select_by` name."""
    chosen = [criterion_of(config.select_by).key] if config.select_by else []
    return tuple(dict.fromkeys([*config.info_keys, *chosen]))


def check_together(agent: DQNConfig, training: TrainConfig) -> None:
    """Refuse settings of the agent and of training that have no meaning together."""
    if training.explore and agent.recurrent != "none":
        raise conflict(NO_RECURRENT_EXPLORING, explore=True, recurrent=agent.recurrent)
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
    algo: Literal["dqn", "c51", "qrdqn", "iqn", "mdqn", "rainbow", "pqn", "td3", "sac"] = setting(
        "dqn",
        "The algorithm, a preset of the other settings; by default td3 for continuous actions",
    )
    steps: int = setting(100_000, "Total environment steps", 1)
    seed: int = setting(0, "Seed of the weights, environment, exploration and replay", 0, 2**63 - 1)
    device: str = setting("cpu", "The device: cpu, cuda, cuda:N or xla:cpu")
    model: str | None = setting(
        None, "module:factory, which is given the input shape and the number of actions"
    )
    dataset: str | None = setting(None, "Recorded transitions to learn from: a file or a Minari id")
    features: str | None = setting(None, "module:function that builds your feature extractor")
    loss_fn: str | None = setting(None, "module:function that is your loss, in place of td_loss")
    exploration: str | None = setting(None, "module:function that replaces epsilon-greedy")
    reward_bonus: str | None = setting(None, "module:function whose result is added to rewards")


FIELDS = fields_of(RunConfig) | fields_of(DQNConfig) | fields_of(TrainConfig)
# The settings that name a function of the user's. In Python they may be the function itself.
FUNCTIONS = ("features", "loss_fn", "exploration", "reward_bonus")
NESTED = {
    "env_kwargs": 'Arguments of gymnasium.make, as JSON or YAML: "{is_slippery: false}"',
    "wrappers": 'Wrappers, innermost first: "[{DiscretizeAction: {bins: 5}}, module:Own]"',
}
# The settings that may differ when a run is resumed.
MAY_CHANGE = {"device", "threads", "jit", "time_budget", "checkpoint_every", "tensorboard", "track"}
