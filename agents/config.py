"""`DQNConfig`, the settings of an agent's network, loss and optimizer."""

from dataclasses import dataclass
from typing import Literal

from rl_toolkit.settings import Settings, conflict, setting

_CONV_SETTINGS = ("cnn", "random_shift", "conv_norm", "conv_filters", "conv_kernel")
_LAYER_SETTINGS = ("net_arch", "policy_arch", "embedding_size", "activation", "layer_norm")
NETWORK_SETTINGS = (
    *_LAYER_SETTINGS,
    *_CONV_SETTINGS,
    "dueling",
    "noisy",
    "n_critics",
    "goal_difference",
    "fourier_features",
)
OPTIMIZER_SETTINGS = ("optimizer", "optimizer_eps", "weight_decay")
HEAD_SETTINGS = ("head", "n_atoms", "n_quantiles", "n_cosines")
ENCODER_SETTINGS = ("normalize_obs", "standardizer", "image_layout", "join_obs")
SET_SETTINGS = ("set_obs", "max_items", "item_actions")


class _Unset(float):
    """A default value that can be told apart from the same number given by a user."""


@dataclass(frozen=True, kw_only=True)
class DQNConfig(Settings):
    """The settings of an agent's network, and of how it learns from one batch.

    Both kinds of agent take it, since an actor-critic is Q-learning too.
    """

    net_arch: tuple[int, ...] | None = setting(
        None,
        "Hidden layer widths; by default 64,64 for vectors, 128 for images, 512 for the Nature CNN",
        1,
        65_536,
    )
    activation: Literal["relu", "tanh", "elu", "gelu", "silu", "leaky_relu", "gelu_exact"] = (
        setting("relu", "The hidden layers' activation")
    )
    layer_norm: bool = setting(False, "Apply LayerNorm in each hidden layer")
    cnn: Literal["nature", "compact"] = setting(
        "nature", "The convolutions for large images: the Nature CNN, or a small one for a CPU"
    )
    random_shift: int = setting(
        0, "In updates, shift each large image at random by up to this many pixels", 0, 16
    )
    conv_norm: bool = setting(False, "Apply LayerNorm over channels after each convolution")
    conv_filters: int = setting(16, "Filters in the convolution for small images", 1, 4096)
    conv_kernel: int = setting(3, "Kernel size of the convolution for small images", 1, 64)
    dueling: bool = setting(False, "Dueling network: separate value and advantage outputs")
    recurrent: Literal["none", "gru", "lstm"] = setting(
        "none", "Recurrent layer after the first hidden layer, with the same width"
    )
    branching: bool = setting(False, "Action branching: Q-values per action component")
    noisy: bool = setting(False, "NoisyNet: explore through learned noise in the weights")
    noisy_sigma: float = setting(0.5, "Initial noise scale of noisy layers", 0)
    head: Literal["scalar", "categorical", "quantile", "implicit"] = setting(
        "scalar", "The mean return (DQN), or its distribution (C51, QR-DQN or IQN)"
    )
    n_atoms: int = setting(51, "Atoms of the categorical head", 2, 1024)
    v_min: float | None = setting(_Unset(-10), "The categorical head's lowest return")
    v_max: float | None = setting(_Unset(10), "The categorical head's highest return")
    n_quantiles: int = setting(
        32, "Quantiles of the quantile head, or samples of the implicit one", 1, 1024
    )
    n_cosines: int = setting(64, "Cosine features of the implicit head", 1, 1024)
    learning_rate: float = setting(1e-3, "The default optimizer's learning rate", 0, 1e38)
    optimizer: Literal["adam", "adamw", "radam", "rmsprop"] = setting(
        "adam", "The default optimizer"
    )
    optimizer_eps: float = setting(1e-8, "The default optimizer's epsilon", above=0)
    weight_decay: float = setting(0.01, "The weight decay of the optimizer adamw", 0)
    gamma: float = setting(0.99, "Discount factor", 0, 1)
    max_grad_norm: float | None = setting(
        10.0, "Limit on the gradients' global norm, or none", above=0
    )
    loss: Literal["huber", "mse"] = setting("huber", "The scalar head's loss")
    huber_delta: float = setting(1.0, "The error at which Huber losses turn linear", above=0)
    double: bool = setting(True, "Double DQN: the online network picks the next action")
    munchausen: bool = setting(False, "Munchausen DQN: add the scaled log-policy to rewards")
    munchausen_alpha: float = setting(0.9, "Scale of the Munchausen bonus", 0, 1)
    munchausen_temperature: float = setting(0.03, "Temperature of the Munchausen policy", above=0)
    munchausen_clip: float = setting(-1.0, "Lower limit of Munchausen's scaled log-policy", high=0)
    conservative: float = setting(
        0.0, "Weight of the conservative Q-learning (CQL) penalty, or of behaviour cloning", 0
    )
    policy_arch: tuple[int, ...] | None = setting(
        None, "Hidden layer widths of an actor-critic's policy; by default net_arch", 1, 65_536
    )
    embedding_size: int = setting(
        0, "Width of an actor-critic's state and state-action embeddings (SALE), or 0", 0, 32_768
    )
    n_critics: int = setting(2, "Q-networks of an actor-critic", 1, 64)
    pessimism: float = setting(1.0, "Bootstrap from the lowest critic (1) or their mean (0)", 0, 1)
    policy_delay: int = setting(2, "Updates of the critics for each update of the policy", 1, 1000)
    target_policy_noise: float = setting(
        0.2, "Standard deviation of the noise on next actions, whose range counts as -1 to 1", 0
    )
    target_noise_clip: float = setting(0.5, "Limit on the noise on next actions", 0)
    saturation_penalty: float = setting(
        0.0, "Penalty on a policy's squared outputs before tanh, relative to the critic's slope", 0
    )
    max_entropy: bool = setting(False, "SAC: a stochastic policy, with a bonus for its entropy")
    target_entropy: float = setting(-1.0, "The entropy per component that SAC's bonus is tuned for")
    normalize_obs: bool = setting(False, "Standardise Box observations by running statistics")
    standardizer: Literal["classic", "unit_free"] = setting(
        "classic", "The formula of normalize_obs; unit_free suits inputs of any size, and images"
    )
    normalize_returns: bool = setting(False, "Standardise the targets adaptively, as PopArt does")
    return_normalizer: Literal["classic", "bounded", "reward"] = setting(
        "classic",
        "The formula of normalize_returns; bounded clips targets to possible returns, and reward "
        "also scales by the rewards' size",
    )
    image_layout: Literal["auto", "channels_first", "channels_last", "frames_last", "flat"] = (
        setting("auto", "Where an image has its channels; flat makes it a vector")
    )
    join_obs: bool = setting(True, "Join a Dict's vectors; if not, your own model gets them by key")
    goal_difference: bool = setting(
        False, "Also give the network desired_goal minus achieved_goal, and its magnitude"
    )
    fourier_features: int = setting(
        0, "Also give the network sines and cosines of Box vectors, at so many frequencies", 0, 16
    )
    set_obs: tuple[str, ...] = setting(
        (), "Parts of the observation whose rows are an unordered set; . is all of it"
    )
    max_items: int | None = setting(
        None,
        "Rows that a Sequence is padded to in training; by default from random play",
        1,
        65_536,
    )
    item_actions: bool = setting(False, "Action i chooses row i of the first set in set_obs")
    jit: bool = setting(True, "Compile the agent; turn off to debug your own model or loss")
    threads: int = setting(1, "Threads for the update of a large network", 1, 256)

    def __post_init__(self) -> None:
        unset = [x for x in ("v_min", "v_max") if isinstance(getattr(self, x), _Unset)]
        super().__post_init__()
        unset += [x for x in ("v_min", "v_max") if getattr(self, x) is None]
        adaptive = self.normalize_returns and len(unset) == 2
        for name in unset:
            object.__setattr__(self, name, None if adaptive else float(getattr(DQNConfig, name)))
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            reason = f"the lowest return, {self.v_min}, must be below the highest, {self.v_max}."
            raise conflict(reason, v_min=self.v_min, v_max=self.v_max)
        if adaptive and self.head == "categorical" and self.return_normalizer == "reward":
            reason = "the atoms follow the spread of the returns, which that formula does not use."
            raise conflict(reason, return_normalizer=self.return_normalizer, head=self.head)
        if self.item_actions and self.recurrent != "none":
            reason = "a recurrent layer is told the last action, and a row's number means nothing."
            raise conflict(reason, item_actions=True, recurrent=self.recurrent)
        if self.loss == "mse" and self.head != "scalar":
            reason = "a distributional head has a loss of its own."
            raise conflict(reason, loss=self.loss, head=self.head)
