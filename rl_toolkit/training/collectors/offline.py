"""The source of an offline run. All its experience is there already, so a step only counts."""

from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.devices import Device
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import Info
from rl_toolkit.training.collectors.base import Collector, Episode, Needs
from rl_toolkit.training.step_state import StepState


class OfflineSource(Collector):
    is_compiled, acts = True, False

    def __init__(self, spaces: Spaces, masked: bool, needs: Needs) -> None:
        super().__init__(spaces, needs.present(spaces, 1, masked))

    def build_env_steps(self) -> LoopSteps:
        return [PreparedCall(_count, self.current)]

    def build_reset_steps(self) -> LoopSteps:
        return []

    def take_episodes(self) -> list[tuple[int, Episode]]:
        return []

    def infos(self) -> list[Info]:
        return []

    def restart(self) -> None:
        self.needs_reset = False

    def follow(self, device: Device) -> None:
        self.current.to(device)


def _count(current: StepState) -> None:
    current.count.assign(current.count + 1)
