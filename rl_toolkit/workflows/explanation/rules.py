"""`Rules`, a small decision tree that can be printed and used as a policy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from rl_toolkit.agents import inputs
from rl_toolkit.agents.base import BaseAgent, codec_of, to_user_action, without_gaps
from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.codecs.base import ActionCodec
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.explanation.inputs import Input


class Condition(NamedTuple):
    """Holds where the input equals `value`, or else where it is at most that."""

    input: Input
    value: float
    equals: bool

    def holds(self, parts: Sequence[Array]) -> Array:
        values = self.input.values(parts).astype(float)
        return np.asarray(values == self.value if self.equals else values <= self.value)

    def __str__(self) -> str:
        return f"{self.input.name} {'is' if self.equals else '<='} {self.input.text_of(self.value)}"


class Split(NamedTuple):
    condition: Condition
    yes: Node
    no: Node


class Leaf(NamedTuple):
    """Encoded actions in order of preference. The first legal one is taken."""

    actions: Array


Node = Split | Leaf


def legality(codec: ActionCodec, actions: Array, mask: Array) -> Array:
    """Return whether each row of `mask` allows each encoded action, shape (rows, actions)."""
    index = codec.split(actions)[1] if isinstance(codec, ContinuousCodec) else actions
    return np.asarray(mask[:, index.reshape(len(actions), -1)].all(2))


def action_text(agent: BaseAgent, encoded: Array) -> str:
    def text(x: Raw) -> str:
        if isinstance(x, dict):
            return ", ".join(f"{key}={text(part)}" for key, part in x.items())
        if isinstance(x, np.ndarray):
            return text(x.item() if x.size == 1 else x.tolist())
        if isinstance(x, list | tuple):
            return f"({', '.join(map(text, x))})"
        return f"{x:.3g}" if isinstance(x, float) and not agent.spec.labels else str(x)

    return text(to_user_action(agent, np.asarray(encoded)[None]))


class Rules:
    """A decision tree that imitates an agent. Print it, or call it as a policy.

    It is a function of `(obs, mask)`, as `evaluate` and `estimate` take, and it never returns an
    action that the mask rules out.
    """

    def __init__(self, root: Node, agent: BaseAgent) -> None:
        self._root, self._agent = root, agent

    @property
    def n_leaves(self) -> int:
        """The number of leaves in the tree."""

        def count(node: Node) -> int:
            return 1 if isinstance(node, Leaf) else count(node.yes) + count(node.no)

        return count(self._root)

    def __call__(self, obs: Raw, mask: Raw = None) -> Raw:
        """Return the action for one observation, or for one row of a table."""
        parts, single = inputs.observations(self._agent.spec, obs)
        if not single:
            raise InputError("The rules take one observation at a time, not a batch.")
        joint = action_codec(codec_of(self._agent).space, None)
        if isinstance(mask, np.ndarray) and mask.shape == (joint.n,):
            # A function is given masks in the columns of an agent that has no `branching`.
            (mask,) = cast(Array, masks_for(codec_of(self._agent), mask[None].astype(bool)))
        legal = inputs.mask(self._agent, obs, mask, 1, single)
        return to_user_action(self._agent, choose(self._root, self._agent, parts, legal))

    def __str__(self) -> str:
        return "\n".join(self._lines(self._root))

    def __repr__(self) -> str:
        return str(self)

    def _lines(self, node: Node) -> Iterator[str]:
        if isinstance(node, Leaf):
            first, *others = (action_text(self._agent, x) for x in node.actions)
            yield f"choose {first}" + (f" (if not allowed: {', '.join(others)})" if others else "")
            return
        keyword = "if"
        while isinstance(node, Split):
            yield f"{keyword} {node.condition}:"
            yield from (f"    {x}" for x in self._lines(node.yes))
            node, keyword = node.no, "elif"
        yield "else:"
        yield from (f"    {x}" for x in self._lines(node))


def choose(node: Node, agent: BaseAgent, parts: Sequence[Array], mask: Array | None) -> Array:
    """Return the tree's encoded action for a batch of one observation."""
    while isinstance(node, Split):
        node = node.yes if node.condition.holds(parts)[0] else node.no
    if mask is None:
        return node.actions[:1]
    codec = codec_of(agent)
    if len(allowed := node.actions[legality(codec, node.actions, mask)[0]]):
        return np.asarray(allowed[:1])
    mask = np.array(without_gaps(agent, tensor(mask, device=agent.device), 1))
    first_legal: Array = codec.sample(np.zeros((1, *codec.shape)), mask)
    if isinstance(codec, ContinuousCodec):
        first_legal[0, : codec.size] = node.actions[0, : codec.size]
    return first_legal
