"""`Agent`, the methods that `DQNAgent` and `ActorCriticAgent` have in common."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self, cast

import numpy as np

from rl_toolkit import nn, optim
from rl_toolkit.agents import inputs
from rl_toolkit.agents.action_selection import select_actions
from rl_toolkit.agents.actor import Actor, SingleActor, layout_of
from rl_toolkit.agents.base import (
    AgentSpec,
    BaseAgent,
    LossFunction,
    mark_masked,
    sets_of,
    spec_for_data,
    to_user_actions,
)
from rl_toolkit.agents.builder import (
    CustomParts,
    build_agent,
    check_settings,
    completed,
    default_optimizer,
    reconfigure,
)
from rl_toolkit.agents.call_cache import CallCache
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import check_layouts
from rl_toolkit.agents.networks import Features
from rl_toolkit.agents.serialization import save_agent
from rl_toolkit.agents.update import (
    UpdateResult,
    apply_gradients,
    as_update_result,
    loss_without_side_effects,
)
from rl_toolkit.aliases import released_names
from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.prepared import as_tensors, call
from rl_toolkit.autodiff.stateful import reseed
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.devices import find_device
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.factory import opened_env
from rl_toolkit.envs.inspection import warn_of_ignored_parts
from rl_toolkit.envs.spaces import Space
from rl_toolkit.envs.types import EnvLike, Raw
from rl_toolkit.errors import InputError, expect_instance
from rl_toolkit.optim.serialization import init_state
from rl_toolkit.replay.batch import Batch
from rl_toolkit.settings import parse_number
from rl_toolkit.storage.atomic import PathLike


class Agent(BaseAgent):
    """Bundles a model, an optimizer and a device. A target network is a clone of the agent."""

    _unlisted = frozenset({"_local"})
    _local: CallCache

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | None = None,
        device: str | None = None,
        config: DQNConfig | None = None,
        *,
        seed: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> None:
        config = DQNConfig() if config is None else config
        expect_instance("config", config, DQNConfig)
        optimizer = default_optimizer(config) if optimizer is None else optimizer
        expect_instance("model", model, nn.Module)
        expect_instance("optimizer", optimizer, optim.Optimizer)
        place = model.device if device is None else find_device(device)
        super().__init__(model, optimizer, config, loss_fn)
        check_settings(self, config)
        self.to(place)
        init_state(optimizer, model)
        if seed is not None:
            reseed(self, seed)

    @classmethod
    def for_env(
        cls,
        env: EnvLike | Dataset,
        config: DQNConfig | None = None,
        *,
        model: nn.Module | None = None,
        features: Features | None = None,
        optimizer: optim.Optimizer | None = None,
        device: str | None = None,
        seed: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> Self:
        """Return a new agent whose network fits an environment's observations and actions.

        Args:
            env: An environment, an id, a factory, a PettingZoo game or a `Dataset`.
            config: The settings of the network and the update, as a `DQNConfig`.
            model: A module that replaces the whole built-in network.
            features: A function from the input's shape, or a dict of shapes, to a feature
                extractor. The extractor returns (batch, width), and the built-in head goes on top
                of it.
            optimizer: The optimizer, by default the one that `config` describes.
            device: The device of the agent, by default the CPU.
            seed: The seed of the initial weights and of the agent's random numbers.
            loss_fn: A function `(agent, batch, target)` that replaces `td_loss`.
        """
        if model is not None and features is not None:
            raise InputError("Give `model`, which is the whole network, or `features`, not both.")
        config = DQNConfig() if config is None else config
        expect_instance("config", config, DQNConfig)
        if isinstance(env, Dataset):
            spec = spec_for_data(episodes_of(env))
        else:
            with opened_env(env) as made:
                config = completed(config, made)
                spec = AgentSpec(spaces := spaces_of(made, sets_of(config)))
                warn_of_ignored_parts(made, spaces.observations)
        check_layouts(cast(Space, spec.observations), config)
        custom = CustomParts(model=model, features=features, optimizer=optimizer, loss_fn=loss_fn)
        spec = replace(spec, network=custom.network)
        return build_agent(cls, spec, config, custom, device=device, seed=seed)

    def act(self, obs: Raw, epsilon: float = 0.0, mask: Raw = None) -> Raw:
        """Choose an epsilon-greedy action.

        Args:
            obs: One observation, or a batch of them. For a team, a dict by player, as `mask` and
                the result then are.
            epsilon: The probability of a random legal action instead of the best one.
            mask: One boolean per action, true where it is legal. It is required if the agent was
                trained with masks that are not part of the observation.

        Returns:
            The action in the environment's own structure and units, with a batch axis if `obs` has
            one.
        """
        actor = self._local.actor
        plain = actor and type(obs) is np.ndarray and obs.shape == actor.unchecked_shape
        if actor and plain and mask is None and 0 <= epsilon <= 1:
            return actor.act((obs,), epsilon)

        epsilon = parse_number("epsilon", epsilon, float, 0, 1)
        parts, single = inputs.observations(self.spec, obs)
        legal = inputs.mask(self, obs, mask, len(parts[0]), single)
        if single:
            if actor is None or actor.layout != layout_of(parts, legal):
                actor = self._local.actor = SingleActor(self, parts, legal)
            action = actor.act(parts if legal is None else [*parts, legal], epsilon)
            return inputs.as_answer(self.spec, obs, action)
        exploration = np.array(epsilon) if epsilon else None
        index = call(select_actions, self, parts, legal, None, exploration).action
        return to_user_actions(self, index.numpy())

    def actor(self, n: int | None = None) -> Actor:
        """Return an `Actor` that plays one episode at a time, or `n` episodes at once.

        The actor holds a recurrent agent's state, so the agent itself has no episode in progress.
        """
        return Actor(self, n)

    def update(self, batch: Batch, target: Agent) -> UpdateResult:
        """Take one gradient step on `batch`, bootstrapping from `target`.

        Return an `UpdateResult`.
        """
        return as_update_result(self._local.update(self, batch, _peer(target)))

    def loss(self, batch: Batch, target: Agent) -> Tensor:
        """Return the differentiable scalar loss that `update` minimises for `batch` and `target`.

        The agent's running statistics and random state change only once you differentiate this
        loss.
        """
        tensors = as_tensors(inputs.batch(self, batch), self.device)
        return loss_without_side_effects(self, tensors, _peer(target))

    def apply(self, grads: Gradients) -> None:
        """Clip the gradients `grads` and take one optimizer step, as `update` does."""
        apply_gradients(self, grads)

    def sync(self, source: Agent, tau: float = 1.0) -> None:
        """Move the weights a fraction `tau` of the way to those of `source` (a Polyak update).

        The default is a hard copy. The optimizer and the random state are not copied.
        """
        tau = parse_number("tau", tau, float, 0, 1)
        self._local.sync(self, _peer(source), tau)
        if source.spec.masked:
            mark_masked(self)

    def clone(self, seed: int | None = None) -> Self:
        """Return a copy with its own model, optimizer and random state, reseeded if `seed` is
        given.
        """
        twin = super().clone()
        if seed is not None:
            reseed(twin, seed)
        return twin

    def save(self, path: PathLike) -> None:
        """Write the agent and its optimizer to the safetensors file `path`, for `rl.load`."""
        save_agent(self, path)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "config" and hasattr(self, "spec"):  # Once it is built.
            reconfigure(self, value)
        if name == "spec":
            self._local = CallCache()  # What `act` had prepared was for the old one.
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=CallCache())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, {self.optimizer!r}, device='{self.device}')"


def _peer(other: object) -> Agent:
    if not isinstance(other, Agent):
        raise InputError(
            f"Expected another agent, such as `agent.clone()`, not {type(other).__name__}."
        )
    return other


__getattr__ = released_names(__name__)
