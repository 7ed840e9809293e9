"""Experience from a Gymnasium vector environment."""

from gymnasium.vector import AsyncVectorEnv

from rl_toolkit.autodiff.tensor import host_array
from rl_toolkit.envs.attributes import attributes, set_attributes
from rl_toolkit.envs.kinds import Info, Lanes, layers
from rl_toolkit.envs.vectors import Vector
from rl_toolkit.training.sources.base import Needs
from rl_toolkit.training.sources.gymnasium import GymnasiumSource, Snapshot


class VectorSource(GymnasiumSource):
    def __init__(self, env: Lanes, seed: int, needs: Needs) -> None:
        self._stepper = stepper = Vector(env, needs.branching)
        stepper.reset(seed)
        super().__init__(env, stepper, seed, needs)
        self._show(stepper, slice(None))
        self._real, self._ended = host_array(self.now.real), list[int]()

    def take_step(self) -> None:
        stepper, arrays = self._stepper, self._arrays
        self.disturbed = True
        outcome = stepper.step(stepper.actions[arrays.action])
        for place, part in zip(arrays.next_obs, outcome.obs, strict=True):
            place[...] = part
        if outcome.mask is not None:
            arrays.next_mask[...] = outcome.mask
        arrays.reward[...], self._real[...] = outcome.reward, outcome.real
        arrays.terminated[...], arrays.truncated[...] = outcome.terminated, outcome.truncated
        self._ended = outcome.ended.nonzero()[0].tolist()
        self.disturbed = bool(self._ended)

    def advance(self) -> None:
        for lane in self._ended:
            self._close_episode(lane)
        self._show(self._stepper, slice(None))
        self.disturbed = False

    def _info(self, lane: int) -> Info:
        return self._stepper.info(lane)

    def _reset(self, seed: int) -> None:
        self._stepper.count = self.now.step
        self._stepper.reset(seed)
        self._show(self._stepper, slice(None))

    def _snapshot(self) -> Snapshot | None:
        if self.disturbed:
            return None
        stepper = self._stepper
        try:
            members = stepper.ask_recorders("snapshot") if stepper.recorded else None
        except (EOFError, ConnectionError):
            return None  # A signal to the whole process group has ended the workers.
        return {
            "members": members,
            "attributes": [attributes(layer) for layer in layers(stepper.env)],
            "resetting": stepper.resetting,
        }

    def _restore(self, snapshot: Snapshot) -> str | None:
        stepper, inner = self._stepper, self._stepper.env.unwrapped
        if isinstance(snapshot, list):  # The same lanes were stepped in turn.
            snapshot = {"members": snapshot, "attributes": [], "resetting": stepper.resetting}
        stepper.count, stepper.resetting = self.now.step, snapshot["resetting"]
        for layer, values in zip(layers(stepper.env), snapshot["attributes"], strict=False):
            set_attributes(layer, values)
        if stepper.recorded and snapshot["members"]:
            return next(filter(None, stepper.ask_recorders("restore", snapshot["members"])), None)
        if stepper.recorded or isinstance(inner, AsyncVectorEnv):
            return "its workers keep no record of their episodes, as those made with `n_envs` do"
        # Gymnasium's native vector environments keep all their state in plain attributes.
        if type(inner).__module__.startswith("gymnasium."):
            return None
        return "it is a native vector environment"
