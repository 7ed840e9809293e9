"""An agent's greedy policy as one pure program, which is what every export renders."""

from typing import NamedTuple

from rl_toolkit.agents.action_selection import Q_VALUES, select_actions
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.recurrent import zero_rnn_state
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.tracing import Trace
from rl_toolkit.envs.actions import action_indexer
from rl_toolkit.envs.spaces import MASK_KEY, Spaces
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import BOOL, FLOAT32, INT64, Program, Type
from rl_toolkit.program.loops import unroll_loops

OUTPUTS = ("q_values", "action", "next_state")


class PolicyProgram(NamedTuple):
    """A traced policy. Its inputs are `names`, then `cells`; its outputs begin `OUTPUTS`.

    Attributes:
        names: The names of the observation's leaves, followed by any `mask` and `state`.
        cells: The agent's weights and statistics that the program reads.
        mask: The name of the input that holds the action mask, or None.
    """

    program: Program
    names: list[str]
    cells: list[Tensor]
    mask: str | None


def spaces_to_export(agent: DQNAgent) -> Spaces:
    if not isinstance(agent, DQNAgent) or agent.spec.spaces is None:
        raise InputError("Exporting needs an agent that knows its spaces, as `for_env` makes.")
    return agent.spec.spaces


def policy_program(agent: DQNAgent, size: int, float_boxes: bool = False) -> PolicyProgram:
    """Trace the policy for a batch of `size`. With `float_boxes`, every Box input is float32."""
    space, action_space = spaces_to_export(agent)
    trace, actions, inputs = Trace(), action_indexer(action_space, agent.config.branching), {}
    blank = zero_rnn_state(agent.model, size)
    taken = (*OUTPUTS[:2], "mask") if blank is None else (*OUTPUTS, "mask", "state")
    with scope(trace=trace):
        for path, leaf in space.leaves():
            name = ".".join(map(str, path if space.kind == "dict" else ("obs", *path)))
            while name in taken or name in inputs:
                name = f"obs.{name}"
            as_float = float_boxes and leaf.kind == "box" and name != MASK_KEY
            type_ = Type((size, *leaf.shape), FLOAT32 if as_float else leaf.storage)
            inputs[name] = trace.argument(type_, agent.device)
        parts, rnn_state = list(inputs.values()), None
        if MASK_KEY not in inputs and agent.spec.masked:
            inputs["mask"] = trace.argument(Type((size, actions.n), BOOL), agent.device)
        mask_name = next((x for x in (MASK_KEY, "mask") if x in inputs), None)
        mask = inputs[mask_name] if mask_name else None
        if mask is not None and mask.shape != (size, actions.n):
            raise InputError("Only a mask with one entry per action can be exported.")
        if blank is not None:
            rnn_state = inputs["state"] = trace.argument(
                Type(blank.shape, blank.dtype), agent.device
            )

        index, next_state, extras = select_actions(agent, parts, mask, rnn_state)
        outputs = [extras[Q_VALUES], actions.to_actions(index).astype(INT64)]
        outputs += [] if next_state is None else [next_state]
        task, cells = trace.finish(outputs)
    if task.n_writes:
        raise InputError(
            "This model changes its state even in eval mode, so it cannot be exported."
        )
    return PolicyProgram(unroll_loops(task.program), list(inputs), cells, mask_name)
