"""`export_onnx`."""

from collections.abc import Sequence

import numpy as np

from rl_toolkit.agents import policy
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.branches import branches_of
from rl_toolkit.agents.memory import blank_memory
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.autodiff.tracing import Trace
from rl_toolkit.devices.base import Task
from rl_toolkit.envs.actions import actions_of
from rl_toolkit.envs.spaces import MASK_KEY, Space
from rl_toolkit.errors import InputError, require
from rl_toolkit.program.ir import BOOL, Type
from rl_toolkit.program.loops import unrolled
from rl_toolkit.storage.atomic import PathLike, replacing
from rl_toolkit.version import __version__

OPSET, IR_VERSION = 18, 8
_OUTPUTS = ("q_values", "action", "next_state")


def _trace(
    agent: DQNAgent, space: Space, action_space: Space, size: int
) -> tuple[list[str], Task, list[Tensor]]:
    trace, actions, inputs = Trace(), actions_of(action_space, agent.config.branching), {}
    blank = blank_memory(agent.model, size)
    taken = (*_OUTPUTS[:2], "mask") if blank is None else (*_OUTPUTS, "mask", "state")
    with scope(trace=trace):
        for path, leaf in space.leaves():
            name = ".".join(map(str, path if space.kind == "dict" else ("obs", *path)))
            name = f"obs.{name}" if name in taken else name
            inputs[name] = trace.argument(Type((size, *leaf.shape), leaf.storage), agent.device)
        parts, mask, memory = list(inputs.values()), inputs.get(MASK_KEY), None
        if mask is None and agent.spec.masked:
            mask = inputs["mask"] = trace.argument(Type((size, actions.n), BOOL), agent.device)
        if mask is not None and mask.shape != (size, actions.n):
            raise InputError("Only a mask with one entry per action can be exported.")
        if blank is not None:
            memory = inputs["state"] = trace.argument(Type(blank.shape, blank.dtype), agent.device)
        prediction, state = policy.think(agent, parts, memory)
        q = agent.units.to_environment(prediction.q)
        numbers = branches_of(actions).best(q, mask)
        table = tensor(actions.table.astype(np.int64), device=agent.device)
        outputs = [q, take_rows(table, numbers.reshape(-1)).reshape(size, *action_space.shape)]
        if (remembered := policy.remember(agent, state, numbers)) is not None:
            outputs.append(remembered)
        return list(inputs), *trace.finish(outputs)


def export_onnx(agent: DQNAgent, path: PathLike) -> None:
    """Write the greedy policy, from any batch of raw observations to `q_values` and `action`.

    An agent that was trained with masks gets the input `mask`. One with a memory gets `state`,
    which is zeros at an episode's start, and gives `next_state`.
    """
    onnx = require("onnx", "onnx", "Exporting")
    from rl_toolkit.interop.onnx_graph import BATCH_SIZES, FIXED_BATCH, Graph, element_type

    if not isinstance(agent, DQNAgent) or agent.spec.spaces is None:
        raise InputError("Exporting needs an agent that knows its spaces, as `for_env` makes.")
    spaces = agent.spec.spaces
    (names, task, cells), (_, twin, twins) = (_trace(agent, *spaces, size) for size in BATCH_SIZES)
    if task.n_writes:
        raise InputError(
            "This model changes its state even in eval mode, so it cannot be exported."
        )
    if [x.shape for x in cells] != [x.shape for x in twins]:
        raise InputError(FIXED_BATCH)
    graph, program = Graph(names[0]), unrolled(task.program)
    results = graph.lower(
        program, unrolled(twin.program), [*names, *(graph.array(x.numpy()) for x in cells)]
    )
    for name, result in zip(_OUTPUTS, results, strict=False):
        graph.node("Identity", result, name=name)

    def declared(names: Sequence[str], types: Sequence[Type]) -> list[object]:
        info = onnx.helper.make_tensor_value_info
        return [
            info(name, element_type(x.dtype), ["batch", *x.shape[1:]])
            for name, x in zip(names, types, strict=False)
        ]

    outputs = declared(_OUTPUTS, [program.types[i] for i in program.outputs])
    model = onnx.helper.make_model(
        onnx.helper.make_graph(
            graph.nodes, "policy", declared(names, program.inputs), outputs, graph.initializers
        ),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="rl-toolkit",
        producer_version=__version__,
    )
    onnx.checker.check_model(model)
    with replacing(path) as partial:
        partial.write_bytes(model.SerializeToString())
