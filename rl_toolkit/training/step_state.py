"""The environment step in progress, which the parts of the training loop pass to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_toolkit.agents.action_selection import PolicyOutput
from rl_toolkit.autodiff.prepared import Execution
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, host_array, where
from rl_toolkit.autodiff.trees import Tree, map_leaves
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.base import Device
from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.sets import NO_SETS, SetSettings, legal_in
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import Info
from rl_toolkit.errors import EnvError, InputError
from rl_toolkit.program.ir import BOOL, FLOAT64, INT64, DType, Shape, Type
from rl_toolkit.replay.schema import (
    INFO_PREFIX,
    LIVES,
    MASK,
    NEXT_MASK,
    RNN_STATE,
    RowSchema,
    Transition,
    mask_extras,
)
from rl_toolkit.replay.writer import Writer
from rl_toolkit.storage.archive import Document


class StepCounter(Stateful):
    """Counts a run's steps over all sub-environments, and tells the loop when to pause."""

    def __init__(self) -> None:
        self.count, self._last = Variable(0, INT64), Variable(-1, INT64)

    @property
    def device(self) -> Device:
        return self.count.device

    def __execution__(self) -> Execution:
        # None of this is user code, so it is compiled even with `jit` off.
        return Execution(device=self.device)

    @property
    def step(self) -> int:
        return int(host_array(self.count))

    @property
    def pause(self) -> int:
        return int(host_array(self._last)) + 1

    def pause_at(self, step: int) -> None:
        self._last.assign(step - 1)

    def is_running(self) -> Tensor:
        return self.count <= self._last

    def increment(self, steps: int = 1) -> None:
        self.count.assign(self.count + steps)

    def state_dict(self) -> Document:
        return {"count": self.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count.assign(state["count"])


@dataclass(frozen=True)
class PolicySpec:
    """What a collector must know of the policy: its encoding of actions, its extra columns, and
    which observations it takes as sets.
    """

    branching: bool | None = None
    extras: Mapping[str, Type] = field(default_factory=dict)
    sets: SetSettings = NO_SETS

    def schema(self, spaces: Spaces, masked: bool) -> RowSchema:
        """Return the schema of the rows that this policy produces in an environment."""
        space, actions = spaces.observations, action_codec(spaces.actions, self.branching)
        extras = mask_extras((actions.n,) if masked else None) | dict(self.extras)
        observed = tuple(Type(x.shape, x.storage) for x in space.parts)
        taken = tuple(Type(x.shape, x.storage if x.low else INT64) for x in spaces.actions.parts)
        return RowSchema(
            space.treedef, observed, taken, tuple(extras.items()), spaces.actions.treedef
        )


class StepState(StepCounter):
    """One transition for each sub-environment, in Variables with a row for each.

    The policy writes the action, the collector writes what it led to, and the writer stores it.

    Attributes:
        returns: The total reward of each running episode.
        lengths: The number of steps in each running episode.
        action: The encoded actions to take.
        valid: False for a sub-environment that spent the step on a reset.
        extras: Pairs of a name and a Variable, for the extra columns of `schema`.
        rnn_state: The recurrent state before the agent sees `obs`, or None.
        next_rnn_state: The recurrent state after it has acted, or None.
    """

    def __init__(self, spaces: Spaces, n_envs: int, masked: bool, policy: PolicySpec) -> None:
        super().__init__()
        self.spaces, self.space, self.n_envs = spaces, spaces.observations, n_envs
        self.schema = policy.schema(spaces, masked)
        self.actions = action_codec(spaces.actions, policy.branching)

        def zeros(dtype: DType, shape: Shape = ()) -> Variable:
            return Variable(np.zeros((n_envs, *shape)), dtype)

        self.returns, self.lengths = zeros(FLOAT64), zeros(INT64)
        self.obs, self.next_obs = (tuple(map(Variable, self.space.zeros(n_envs))) for _ in range(2))
        self.action, self.reward = zeros(self.actions.dtype, self.actions.shape), zeros(FLOAT64)
        self.terminated, self.truncated = zeros(BOOL), zeros(BOOL)
        self.valid = Variable(np.ones(n_envs), BOOL)
        extras = {name: zeros(x.dtype, x.shape) for name, x in self.schema.extras}
        self.extras = tuple(extras.items())
        self.mask, self.next_mask, self.rnn_state = map(extras.get, (MASK, NEXT_MASK, RNN_STATE))
        self.next_rnn_state = None if self.rnn_state is None else Variable(self.rnn_state)

    def legal_actions(self) -> Tensor | None:
        """Return the mask. A sub-environment that waits for its reset may take any action."""
        mask = None if self.mask is None else self.mask | ~self.mask.any(1, keepdims=True)
        return legal_in(self.spaces, self.space.join(self.obs), mask)

    def info_columns(self) -> dict[str, Variable]:
        """Return the extra columns that store entries of a step's `info`, by their keys."""
        stored = (x for x in self.extras if x[0] == LIVES or x[0].startswith(INFO_PREFIX))
        return {name.removeprefix(INFO_PREFIX): column for name, column in stored}

    def check_lives(self, info: Info) -> None:
        """Raise if replay stores the count of lives, but a step's `info` lacks it."""
        if LIVES not in info and self.schema.extra(LIVES):
            raise EnvError(f"`terminal_on_life_loss` needs `info[{LIVES!r}]`, but there is none.")

    def ended(self) -> Tensor:
        return self.terminated | self.truncated

    def set_policy_output(self, output: PolicyOutput) -> None:
        """Keep the policy's actions, its new state, and the extras that the schema declares."""
        self.action.assign(output.action.to(self.device))
        if self.next_rnn_state is not None and output.rnn_state is not None:
            self.next_rnn_state.assign(output.rnn_state.to(self.device))
        for name, column in self.extras:
            if name in output.extras:
                column.assign(output.extras[name].to(self.device))

    def _transition(self, action: Tree) -> Transition:
        outcome = self.reward, self.next_obs, self.terminated, self.truncated
        return Transition(self.obs, action, *outcome, dict(self.extras))

    def host_arrays(self) -> Transition:
        """Return the transition as arrays, with encoded actions. On the CPU they are live views."""
        return map_leaves(host_array, self._transition(self.action))

    def store(self, writer: Writer) -> Tensor:
        """Write the transition to replay, then `advance`."""
        writer.write(self._transition(self.actions.decode(self.action)), self.valid)
        return self.advance()

    def advance(self) -> Tensor:
        """Count the step and make `next_obs` the new `obs`. Return whether any episode ended."""
        self.count.assign(self.count + self.n_envs)
        self.returns.assign(self.returns + where(self.valid, self.reward, 0))
        self.lengths.assign(self.lengths + self.valid)
        for leaf, following in zip(self.obs, self.next_obs, strict=True):
            leaf.assign(following)
        if self.mask is not None and self.next_mask is not None:
            self.mask.assign(self.next_mask)
        if self.rnn_state is not None and self.next_rnn_state is not None:
            continues = self.valid & ~self.ended()
            self.rnn_state.assign(where(continues[:, None], self.next_rnn_state, 0))
        return self.ended().any()

    def clear_episodes(self) -> None:
        """Reset the totals and the recurrent state, because all episodes start again."""
        for variable in self.returns, self.lengths, self.rnn_state:
            if variable is not None:
                variable.assign(np.zeros(variable.shape))

    def _saved(self) -> dict[str, Variable | None]:
        totals: dict[str, Variable | None] = {"returns": self.returns, "lengths": self.lengths}
        return totals | {MASK: self.mask, RNN_STATE: self.rnn_state}

    def state_dict(self) -> Document:
        saved = {name: x if x is None else x.numpy() for name, x in self._saved().items()}
        return super().state_dict() | saved | {"obs": [leaf.numpy() for leaf in self.obs]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (n_envs := len(state["returns"])) != self.n_envs:
            raise InputError(f"The run had {n_envs} environments, but now has {self.n_envs}.")
        if (state["mask"] is None) != (self.mask is None):
            raise InputError("The run's environment has gained or lost its action masks.")
        super().load_state_dict(state)
        named = [(x, state[name]) for name, x in self._saved().items() if x is not None]
        for variable, saved in [*named, *zip(self.obs, state["obs"], strict=True)]:
            # The first release saved a single environment's arrays without a batch axis.
            variable.assign(np.reshape(saved, variable.shape))
