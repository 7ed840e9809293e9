"""The compiled functions that choose actions, and the quick way to call them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_toolkit.agents.heads import Prediction, head_of
from rl_toolkit.agents.losses import best_action
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.jit import Jit
from rl_toolkit.autodiff.tensor import Tensor, tensor, where
from rl_toolkit.autodiff.trees import flatten, map_leaves
from rl_toolkit.envs.actions import actions_of
from rl_toolkit.errors import DivergenceError
from rl_toolkit.nn.modes import Mode, inference
from rl_toolkit.program.ir import Array, Shape

if TYPE_CHECKING:
    from rl_toolkit.agents.agent import DQNAgent

compiled = functools.cache(Jit)


def predict(agent: DQNAgent, parts: Sequence[Tensor], mode: Mode = Mode.EVAL) -> Prediction:
    space = agent._observation_space
    with inference(mode):
        x = agent.encoder(space.join(iter(parts)) if space else parts[0])
        return head_of(agent.config).predict(agent.model, x)


def q_values(agent: DQNAgent, parts: Sequence[Tensor], mode: Mode = Mode.EVAL) -> Tensor:
    return predict(agent, parts, mode).q


def distribution(agent: DQNAgent, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return head_of(agent.config).distribution(predict(agent, parts).outputs)


def choose(
    agent: DQNAgent,
    parts: Sequence[Tensor],
    mask: Tensor | None,
    epsilon: Any = None,
    mode: Mode = Mode.EVAL,
) -> Tensor:
    """The number of the best legal action, or with probability `epsilon` of a random one."""
    q = q_values(agent, parts, mode)
    message = "A Q-value is not finite: the observation has NaN or inf, or the weights diverged."
    ensure(q.isfinite(), DivergenceError, message)
    if epsilon is not None:
        draws = agent.stream.uniform((len(q), 1 + q.shape[1]))
        q = where(draws[:, :1] < epsilon, draws[:, 1:], q)
    return best_action(q, mask)


class Eager:
    """Stands in for a compiled call when `jit` is off."""

    def __init__(
        self, function: Callable[..., Any], device: str, arguments: tuple[Any, ...]
    ) -> None:
        self._function, self._device = function, device
        self._given = map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, arguments)
        leaves: list[Any] = []
        flatten(self._given, leaves)
        self.arguments = [x for x in leaves if isinstance(x, np.ndarray)]
        self.runner = self
        self.results: list[Any] = []

    def current(self) -> bool:
        return True

    def run(self) -> None:
        leaves: list[Any] = []
        flatten(self._function(*as_tensors(self._given, self._device)), leaves)
        self.results = [x.numpy() for x in leaves]


def as_tensors(tree: Any, device: str) -> Any:
    return map_leaves(lambda x: tensor(x, device=device) if isinstance(x, np.ndarray) else x, tree)


def call(agent: DQNAgent, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(agent, *arguments)`, compiled if the agent's settings say so."""
    if agent.config.jit:
        return compiled(function, agent.config.threads)(agent, *arguments)
    return function(agent, *as_tensors(arguments, agent.device))


def prepare(agent: DQNAgent, function: Callable[..., Any], *arguments: Any) -> Any:
    """The same call, to be run many times with its array arguments filled in place."""
    if agent.config.jit:
        return compiled(function, agent.config.threads).call_for(agent, *arguments)
    return Eager(function, agent.device, (agent, *arguments))


class Chooser:
    """Calls `choose` with the least Python between calls. For one thread at a time."""

    def __init__(self, mode: Mode = Mode.EVAL) -> None:
        self._mode = mode
        self._call: Any = None

    def choose(
        self,
        agent: DQNAgent,
        parts: Sequence[Any],
        mask: Array | None,
        epsilon: float = 0.0,
        lanes: int = 0,
    ) -> Any:
        """Action numbers, in an array that the next call may overwrite.

        The parts must be valid, with `lanes` rows, or for 0 with no batch axis. Whether there is
        a mask, and an epsilon, must be the same on every call.
        """
        call = self._call
        if call is None or not call.current():
            call = self._prepare(agent, parts, mask, epsilon, lanes)
        staged = call.arguments
        if len(parts) == 1:
            staged[0][...] = parts[0]
        else:
            for place, part in zip(staged, parts, strict=False):
                place[...] = part
        if mask is not None:
            staged[len(parts)][...] = mask
        if epsilon:
            staged[-1][...] = epsilon
        call.run()
        return call.runner.results[0]

    def _prepare(
        self, agent: DQNAgent, parts: Sequence[Any], mask: Array | None, epsilon: float, lanes: int
    ) -> Any:
        space = agent._observation_space
        blanks = (
            space.zeros(lanes or 1) if space else [np.array(parts[0], np.float32, ndmin=1)[None]]
        )
        legal = None if mask is None else np.ones((lanes or 1, mask.shape[-1]), bool)
        call = prepare(agent, choose, blanks, legal, np.zeros(()) if epsilon else None, self._mode)
        self._call = call if agent.config.jit else None  # An eager call would keep the agent alive.
        return call


class SingleActor:
    """`act` for one observation. Each thread has its own."""

    def __init__(self, agent: DQNAgent) -> None:
        self.shape: Shape | None = None
        """Any array of this shape is a valid observation, and so needs no more checks."""
        self._layout: Any = None
        self._choosers: dict[bool, Chooser] = {}
        self._actions: Any = range(sys.maxsize)
        if space := agent._action_space:
            table = actions_of(space).table
            self._actions = table if space.shape else table.tolist()

    def expect(self, agent: DQNAgent, first: Array, mask: Array | None) -> None:
        """Get ready for an observation that has been checked. Without spaces, shapes may vary."""
        space, layout = (
            agent._observation_space,
            (first.shape, None if mask is None else mask.shape),
        )
        if layout != self._layout:
            self._layout, self._choosers = layout, {True: Chooser(), False: Chooser()}
            plain = mask is None and (
                space is None or (not space.children and space.storage.kind == "f")
            )
            self.shape = first.shape[1:] if plain else None

    def act(self, agent: DQNAgent, parts: Sequence[Any], mask: Any, epsilon: float) -> Any:
        action = self._actions[
            self._choosers[not epsilon].choose(agent, parts, mask, epsilon).item()
        ]
        return action if type(action) is int else action.copy()


def stage(call: Any, arrays: Any) -> None:
    """Fill all of a prepared call's arguments."""
    leaves: list[Any] = []
    flatten(arrays, leaves)
    for staged, leaf in zip(call.arguments, leaves, strict=True):
        staged[...] = leaf
