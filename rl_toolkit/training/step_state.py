"""`StepState`: the step in progress, which the loop's parts hand to each other."""

import numpy as np

from rl_toolkit.autodiff.prepared import Execution
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, host_array, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices import Device
from rl_toolkit.envs.actions import ActionIndexer
from rl_toolkit.envs.spaces import Space
from rl_toolkit.program.ir import BOOL, FLOAT32, FLOAT64, INT64
from rl_toolkit.replay.schema import Transition


class StepState(Stateful):
    """But for the counts, each Variable has a row for each lane. Observations are in parts."""

    def __init__(
        self, space: Space, actions: ActionIndexer, n_envs: int, masked: bool, memory_width: int
    ) -> None:
        self.space, self.actions, self.n_envs = space, actions, n_envs
        self.count, self._last = Variable(0, INT64), Variable(-1, INT64)
        """Steps, summed over the lanes: those taken, and the most after which the loop goes on."""
        self.returns, self.lengths = (Variable(np.zeros(n_envs), x) for x in (FLOAT64, INT64))
        """Of the episodes in progress."""

        self.obs, self.next_obs = (tuple(map(Variable, space.zeros(n_envs))) for _ in range(2))
        self.mask, self.next_mask = (
            Variable(np.ones((n_envs, actions.n)), BOOL) if masked else None for _ in range(2)
        )
        self.memory, self.next_memory = (
            Variable(np.zeros((n_envs, memory_width)), FLOAT32) if memory_width else None
            for _ in range(2)
        )
        """Before the agent has seen `obs`, and after it has acted."""
        self.numbers = Variable(np.zeros((n_envs, *actions.shape)), INT64)
        """Of the actions to take."""
        self.explored = Variable(np.zeros(n_envs), BOOL)
        """Whether those are other than the greedy choice."""
        self.reward = Variable(np.zeros(n_envs), FLOAT64)
        self.terminated, self.truncated = (Variable(np.zeros(n_envs), BOOL) for _ in range(2))
        self.valid = Variable(np.ones(n_envs), BOOL)
        """False for a lane that spent the step on a reset."""

    @property
    def device(self) -> Device:
        return self.count.device

    def __execution__(self) -> Execution:
        """None of this is the user's code, so it is compiled whatever `jit` says."""
        return Execution(device=self.device)

    @property
    def step(self) -> int:
        return int(host_array(self.count))

    def pause_at(self, step: int) -> None:
        self._last.assign(step - 1)

    def is_running(self) -> Tensor:
        return self.count <= self._last

    def choices(self) -> Tensor | None:
        """The mask. A lane that waits for its reset may choose any action."""
        return None if self.mask is None else self.mask | ~self.mask.any(1, keepdims=True)

    def ended(self) -> Tensor:
        return self.terminated | self.truncated

    def transition(self) -> Transition:
        return Transition(
            obs=self.obs,
            action=self.actions.to_actions(self.numbers),
            reward=self.reward,
            next_obs=self.next_obs,
            terminated=self.terminated,
            truncated=self.truncated,
            mask=self.mask,
            next_mask=self.next_mask,
            memory=self.memory,
        )

    def move_on(self) -> Tensor:
        """Count the step, and stand where it led. Gives whether it ended any episode."""
        self.count.assign(self.count + self.n_envs)
        self.returns.assign(self.returns + where(self.valid, self.reward, 0))
        self.lengths.assign(self.lengths + self.valid)
        for part, following in zip(self.obs, self.next_obs, strict=True):
            part.assign(following)
        if self.mask is not None and self.next_mask is not None:
            self.mask.assign(self.next_mask)
        if self.memory is not None and self.next_memory is not None:
            self.memory.assign(where((self.valid & ~self.ended())[:, None], self.next_memory, 0))
        return self.ended().any()

    def forget(self) -> None:
        """All lanes begin new episodes."""
        for variable in self.returns, self.lengths, self.memory:
            if variable is not None:
                variable.assign(np.zeros(variable.shape))

    def in_memory(self) -> Transition:
        """As arrays, which on the processor change with each step. Actions are still numbers."""
        optional = self.mask, self.next_mask, self.memory
        mask, next_mask, memory = (x if x is None else host_array(x) for x in optional)
        return Transition(
            obs=list(map(host_array, self.obs)),
            action=host_array(self.numbers),
            reward=host_array(self.reward),
            next_obs=list(map(host_array, self.next_obs)),
            terminated=host_array(self.terminated),
            truncated=host_array(self.truncated),
            mask=mask,
            next_mask=next_mask,
            memory=memory,
        )
