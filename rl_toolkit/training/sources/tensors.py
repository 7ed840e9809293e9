"""Experience from a tensor environment, which steps inside the compiled loop."""

import numpy as np

from rl_toolkit.agents.actions import own_actions
from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.indexing import put_rows
from rl_toolkit.autodiff.prepared import Execution, PreparedCall, call
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, host_array, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.autodiff.variable import Variable, lazy_zeros
from rl_toolkit.devices import Device
from rl_toolkit.envs.attributes import attributes, set_attributes
from rl_toolkit.envs.kinds import Info
from rl_toolkit.envs.tensors import conforming
from rl_toolkit.envs.tensors.adapters import Rules
from rl_toolkit.envs.tensors.purity import require_pure
from rl_toolkit.envs.tensors.simulation import Simulation, by_lane, key_from
from rl_toolkit.errors import EnvError, InputError
from rl_toolkit.program.ir import INT64
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.draws import reach_of
from rl_toolkit.training.present import Present
from rl_toolkit.training.seeds import derive_seeds
from rl_toolkit.training.sources.base import Episode, Needs, Source


def rows_of(tree: Tree, rows: range) -> list[Tree]:
    """From a tree of tensors, a tree of copies for each of these rows."""
    leaves: list[Tensor] = []
    treedef = trees.flatten(tree, leaves)
    columns = [host_array(x)[: rows.stop].copy() for x in leaves]
    return [trees.unflatten(treedef, (x[row] for x in columns)) for row in rows]


class _EpisodeLog(Stateful):
    """Episodes that have ended since the last pause. The last row takes what is not to be kept."""

    def __init__(self, capacity: int, example: Tree) -> None:
        self.count, leaves = Variable(0, INT64), list[Tensor]()
        self._treedef = trees.flatten(example, leaves)
        self._columns = tuple(lazy_zeros((capacity + 1, *x.shape[1:]), x.dtype) for x in leaves)

    def __execution__(self) -> Execution:
        return Execution(device=self.count.device)

    def add(self, ended: Tensor, record: Tree) -> None:
        counts = self.count + ended.cumsum(0)
        for column, values in zip(self._columns, trees.leaves_of(record), strict=True):
            column.assign(put_rows(column, where(ended, counts, len(column)) - 1, values))
        self.count.assign(counts[-1])

    def take(self) -> list[tuple[int, Episode]]:
        if not (count := int(self.count)):
            return []
        self.count.assign(0)
        *figures, infos = trees.unflatten(self._treedef, iter(self._columns))
        steps, returns, lengths = (host_array(x)[:count].tolist() for x in figures)
        infos = rows_of(infos, range(count)) if infos else [None] * count
        return list(zip(steps, map(Episode, returns, lengths, infos), strict=True))


class _World(Stateful):
    """The source's tensor code. With the agent's `jit` off, a debugger can step into it."""

    _unlisted = frozenset({"_agent"})

    def __init__(self, agent: AgentParts, simulation: Simulation, now: Present) -> None:
        self._agent, self.simulation, self.now = agent, simulation, now
        self.log = _EpisodeLog(reach_of(now.lanes) * now.lanes, self._record())

    def __execution__(self) -> Execution:
        return Execution(self._agent.config.jit, device=self.now.device)

    def _record(self) -> Tree:
        now, info = self.now, self.info()
        return now.count.broadcast_to((now.lanes,)), now.returns, now.lengths, info

    def info(self) -> Info:
        return self.simulation.info(self.simulation.state)

    def step(self) -> None:
        now, simulation = self.now, self.simulation
        state, reward, terminated, truncated = simulation.outcome(
            own_actions(now.numbers, now.actions)
        )
        parts, mask = simulation.look(state)
        if now.next_mask is not None:
            now.next_mask.assign(conforming.legal(mask, now.actions, ~(terminated | truncated)))
        simulation.enter(state, simulation.elapsed + 1)
        places = [now.reward, now.terminated, now.truncated, *now.next_obs]
        for place, value in zip(places, [reward, terminated, truncated, *parts], strict=True):
            place.assign(value)

    def advance(self) -> None:
        call(_EpisodeLog.add, self.log, self.now.ended(), self._record())
        self.restart(self.now.ended())

    def restart(self, lanes: Tensor) -> None:
        now, simulation = self.now, self.simulation
        simulation.restart(lanes)
        parts, mask = simulation.look(simulation.state)
        if now.mask is not None:
            now.mask.assign(by_lane(lanes, conforming.legal(mask, now.actions, lanes), now.mask))
        for place, part in zip(now.obs, parts, strict=True):
            place.assign(by_lane(lanes, part, place))
        for total in now.returns, now.lengths:
            total.assign(where(lanes, 0, total))


class TensorSource(Source):
    is_compiled = True

    def __init__(
        self, agent: AgentParts, rules: Rules, lanes: int, seed: int, needs: Needs
    ) -> None:
        simulation = Simulation(rules.env, lanes, rules.limit)
        _, mask = simulation.look(simulation.state)
        now = needs.present(simulation.spaces, lanes, mask is not None)
        super().__init__(simulation.spaces, now)
        self._env, self._world = rules.env, _World(agent, simulation, now)
        self._seed = seed
        self._begin(seed)
        require_pure(rules.env)

    def _begin(self, seed: int) -> None:
        seeds = range(seed, seed + self.now.lanes)
        self._world.simulation.seed([key_from(np.random.default_rng(x)) for x in seeds])
        self._world.restart(self.now.real.detach())
        self.now.forget()
        self.disturbed = False

    def stepping(self) -> LoopSteps:
        return [PreparedCall(_World.step, self._world)]

    def advancing(self) -> LoopSteps:
        return [PreparedCall(_World.advance, self._world)]

    def take_episodes(self) -> list[tuple[int, Episode]]:
        return self._world.log.take()

    def infos(self) -> list[Info]:
        return rows_of(call(_World.info, self._world), range(self.now.lanes))

    def restart(self) -> None:
        self._begin(derive_seeds(1, self._seed, self.now.step)[0])

    def recover(self, error: BaseException) -> None:
        now = self.now
        self.disturbed |= bool((now.ended() & (now.lengths > 0)).any())  # A start has failed.
        if isinstance(error, EnvError):
            error.args = (f"At step {now.step + now.lanes}: {error}",)

    def follow(self, device: Device) -> None:
        self._world.to(device)

    def state(self) -> Document:
        env = {"state": self._world.simulation.state_dict(), "attributes": attributes(self._env)}
        return super().state() | {"simulation": None if self.disturbed else env}

    def load(self, state: Document) -> str | None:
        super().load(state)
        try:
            if saved := state.get("simulation"):
                self._world.simulation.load_state_dict(saved["state"])
                set_attributes(self._env, saved["attributes"])
                return None
            problem = "it had failed, or was stepped in Python"
        except InputError:
            problem = "its state now has another form"
        self.disturbed = True
        return (
            f"The environment cannot be restored exactly: {problem}. Going on from a new episode."
        )
