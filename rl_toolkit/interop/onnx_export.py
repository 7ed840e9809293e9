"""Exports an agent's policy as an ONNX model."""

import json
from collections.abc import Sequence

from rl_toolkit.agents.agent import Agent
from rl_toolkit.errors import InputError, import_optional
from rl_toolkit.interop.policy_program import policy_program
from rl_toolkit.program.ir import Type
from rl_toolkit.storage.atomic import PathLike, atomic_path
from rl_toolkit.version import __version__

OPSET, IR_VERSION = 18, 8


def export_onnx(agent: Agent, path: PathLike) -> None:
    """Write the greedy policy of `agent` to the ONNX file `path`, for batches of raw observations.

    The outputs are a DQN's `q_values`, and `action`, or `action.KEY` for each part of a Dict or
    Tuple. An agent that was trained with masks also takes `mask`. A recurrent one takes `state`,
    which is zeros at the start of an episode, and returns `next_state`.
    """
    onnx = import_optional("onnx", "onnx", "Exporting")
    from rl_toolkit.interop.onnx_graph import BATCH_SIZES, FIXED_BATCH, Graph, element_type

    (program, names, cells, _, output_names), twin = (
        policy_program(agent, size) for size in BATCH_SIZES
    )
    if [x.shape for x in cells] != [x.shape for x in twin.cells]:
        raise InputError(FIXED_BATCH)
    graph = Graph(names[0])
    results = graph.lower(program, twin.program, [*names, *(graph.array(x.numpy()) for x in cells)])
    for name, result in zip(output_names, results, strict=False):
        graph.node("Identity", result, name=name)

    def declared(names: Sequence[str], types: Sequence[Type]) -> list[object]:
        info = onnx.helper.make_tensor_value_info
        return [
            info(name, element_type(x.dtype), ["batch", *x.shape[1:]])
            for name, x in zip(names, types, strict=False)
        ]

    outputs = declared(output_names, [program.types[i] for i in program.outputs])
    inputs = declared(names, program.inputs)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.initializers),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="rl-toolkit",
        producer_version=__version__,
    )
    if table_schema := agent.spec.table_schema:
        onnx.helper.set_model_props(model, {"legend": json.dumps(table_schema.to_json())})
    onnx.checker.check_model(model)
    with atomic_path(path) as partial:
        partial.write_bytes(model.SerializeToString())
