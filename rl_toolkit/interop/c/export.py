"""Exports an agent's policy as a C source file and header."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

from rl_toolkit.agents.agent import Agent
from rl_toolkit.autodiff.stateful import variables_in
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.errors import InputError
from rl_toolkit.interop.c.rendering import Renderer, Value, in_array
from rl_toolkit.interop.c.syntax import INDENT, Code, comment_text, converted, identifier
from rl_toolkit.interop.policy_program import Q_OUTPUT, STATE_OUTPUT, PolicyProgram, policy_program
from rl_toolkit.program.ir import FLOAT32, FLOAT64, INT64, Type
from rl_toolkit.storage.atomic import PathLike, write_text
from rl_toolkit.version import __version__

_FLOAT_TYPES = {FLOAT32: "float", FLOAT64: "double"}


class _Parameter(NamedTuple):
    kind: str
    name: str
    type: Type
    about: str

    def __str__(self) -> str:
        return f"const {self.kind} *{self.name}"

    def value(self) -> Value:
        plain, dtype = in_array(lambda: self.name, self.type), self.type.dtype
        if dtype.kind == "f":
            return plain
        return Value(self.type, lambda index: converted(plain.at(index), INT64, dtype))


def export_c(agent: Agent, path: PathLike) -> None:
    """Write the greedy policy of `agent` as C99, to the .c file `path` and a .h file beside it.

    For policy.c and Box observations, a DQN gets `void policy_q_values(const float *obs, float *q)`
    and `int policy_act(const float *obs)`. An actor-critic gets `void policy_act(const float *obs,
    float *action)`. The functions need only libm, and keep no state.
    """
    source = Path(path)
    if not re.fullmatch(r"[A-Za-z][\w .+-]*\.c", source.name, re.ASCII):
        raise InputError(
            f"The functions are named after '{source.name}', so it must begin with a letter, end "
            "in .c, and have only ASCII letters, digits, spaces and ._+- in between."
        )
    policy = _Policy(agent, identifier(source.stem))
    header = source.with_suffix(".h")
    texts = {source: policy.source(header.name), header: policy.header()}
    for file, text in texts.items():
        write_text(file, text)


def _parameters(traced: PolicyProgram) -> list[_Parameter]:
    found: list[_Parameter] = []
    for name, type_ in zip(traced.names, traced.program.inputs, strict=False):
        kind, shape = _FLOAT_TYPES.get(type_.dtype, "int"), list(type_.shape[1:])
        if name == traced.mask:
            found.append(_Parameter("unsigned char", "mask", type_, f"{shape}; 0 if illegal"))
        elif name == "state" and STATE_OUTPUT in traced.outputs:
            about = f"{shape}; all zeros at an episode's start, and updated by each action"
            found.append(_Parameter(kind, name, type_, about))
        else:
            own = name if re.match(r"obs(\.|$)", name) else f"obs {name}"
            about = f"{comment_text(name)}, {shape or [1]}" + (", row by row" if shape[1:] else "")
            found.append(_Parameter(kind, identifier(own, [x.name for x in found]), type_, about))
    return found


def _action_parameters(traced: PolicyProgram) -> list[_Parameter]:
    found: list[_Parameter] = []
    for name, output in zip(traced.outputs, traced.program.outputs, strict=True):
        if name not in (Q_OUTPUT, STATE_OUTPUT):
            type_, own = traced.program.types[output], identifier(name, [x.name for x in found])
            about = f"{comment_text(name)}, {list(type_.shape[1:]) or [1]}"
            found.append(_Parameter(_FLOAT_TYPES.get(type_.dtype, "int"), own, type_, about))
    return found


class _Policy:
    def __init__(self, agent: Agent, name: str) -> None:
        self._agent, self._name, self._macro = agent, name, name.upper()
        self._traced = traced = policy_program(agent, 1, float_boxes=True)
        self._parameters = _parameters(traced)
        types = {
            x: traced.program.types[i]
            for x, i in zip(traced.outputs, traced.program.outputs, strict=True)
        }
        self._q, self._state = types.get(Q_OUTPUT), types.get(STATE_OUTPUT)
        self._actions = _action_parameters(traced)
        self._returns_action = types.get("action") == Type((1,), INT64)
        self._seen = [x for x in self._parameters if x.name not in ("mask", "state")]

    def _signatures(self) -> tuple[str, str]:
        valuing, acting = list(map(str, self._seen)), list(map(str, self._seen))
        if self._traced.mask:
            acting.append("const unsigned char *mask")
        if self._state:
            valuing.append("const float *state")
            acting.append("float *state")
        if not self._returns_action:
            acting += [f"{x.kind} *{x.name}" for x in self._actions]
        return (
            f"void {self._name}_q_values({', '.join([*valuing, 'float *q'])})",
            f"{'int' if self._returns_action else 'void'} {self._name}_act({', '.join(acting)})",
        )

    def header(self) -> str:
        macro, (valuing, acting) = self._macro, self._signatures()
        notes = [f"{x.name}: {x.about}" for x in self._parameters]
        notes += [f"{x.name}: {x.about}" for x in self._actions if len(self._actions) > 1]
        if table_schema := self._agent.spec.table_schema:
            for name, _, labels in table_schema.columns:
                kind = f"as its index in {comment_text(labels)}" if labels else "as a number"
                notes.append(f"The column {comment_text(name)} comes {kind}.")
        if labels := self._agent.spec.labels:
            notes.append(f"The action is an index into {comment_text(labels)}.")
        sizes = {x.name.upper(): x.type.size for x in self._parameters}
        sizes |= {"Q": self._q.size} if self._q else {}
        sizes |= {x.name.upper(): x.type.size for x in self._actions}
        about_q = f"/* The expected return of each action, legal or not. */\n{valuing};\n"
        lines = [
            f"/* A greedy policy, written by rl-toolkit {__version__}. It takes raw observations.",
            " *",
            *(f" * {note}" for note in notes),
            " */",
            f"#ifndef {macro}_H\n#define {macro}_H\n",
            *(f"#define {macro}_{x}_SIZE {n}" for x, n in sizes.items()),
            '\n#ifdef __cplusplus\nextern "C" {\n#endif\n',
            *([about_q] if self._q else []),
            f"/* The best legal action, as the environment takes it. */\n{acting};\n",
            "#ifdef __cplusplus\n}\n#endif\n\n#endif\n",
        ]
        return "\n".join(lines)

    def source(self, header: str) -> str:
        code, traced = Code(), self._traced
        renderer = Renderer(code)
        paths: dict[Tensor, str] = {x: k for k, x in variables_in(self._agent).items()}
        cells = [renderer.known(x.numpy(), paths.get(x, "")) for x in traced.cells]
        results = renderer.render(traced.program, [*(x.value() for x in self._parameters), *cells])
        outputs = self._outputs()
        for value, (name, kind) in zip(results, outputs, strict=True):
            exact = kind == _FLOAT_TYPES.get(value.type.dtype)
            renderer.write(value, name, "" if exact else f"({kind})")
        statements = code.statements()
        unused = [x.name for x in self._parameters if not re.search(rf"\b{x.name}\[", statements)]
        listed = [*map(str, self._parameters), *(f"{kind} *{name}" for name, kind in outputs)]
        parts = [
            f'#include "{header}"\n\n#include <math.h>\n#include <stdint.h>',
            *code.definitions(),
            _function(
                f"static void evaluate({', '.join(listed)})",
                *(f"(void){name};" for name in unused),
                textwrap.dedent(statements),
            ),
            *self._entries(),
        ]
        return "\n\n".join(parts) + "\n"

    def _outputs(self) -> list[tuple[str, str]]:
        """Return the name and the C type of each array that `evaluate` fills."""
        outputs = [(x.name, x.kind) for x in self._actions]
        outputs = [("q", "float"), *outputs] if self._q else outputs
        return [*outputs, ("next", "float")] if self._state else outputs

    def _entries(self) -> list[str]:
        macro, (valuing, acting) = self._macro, self._signatures()
        names = [*(x.name for x in self._parameters), *(name for name, _ in self._outputs())]
        call = f"evaluate({', '.join(names)});"
        actions = [f"{x.kind} {x.name}[{macro}_{x.name.upper()}_SIZE];" for x in self._actions]
        state = [f"float next[{macro}_STATE_SIZE];"] if self._state else []
        act = [f"float q[{macro}_Q_SIZE];"] if self._q else []
        act += [*(actions if self._returns_action else []), *state, call]
        if self._state:
            act.append(f"for (int i = 0; i < {macro}_STATE_SIZE; i++) state[i] = next[i];")
        if self._returns_action:
            act.append("return action[0];")
        no_mask = f"static const unsigned char mask[{macro}_MASK_SIZE] = {{0}};"
        value = [*([no_mask] if self._traced.mask else []), *actions, *state, call]
        return [*([_function(valuing, *value)] if self._q else []), _function(acting, *act)]


def _function(signature: str, *lines: str) -> str:
    return f"{signature} {{\n" + textwrap.indent("\n".join(lines), INDENT) + "\n}"
