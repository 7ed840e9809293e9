"""The source of an offline run. All its experience is there already, so a step only counts."""

from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.devices import Device
from rl_toolkit.envs.kinds import Info
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.training.present import Present
from rl_toolkit.training.sources.base import Episode, Needs, Source


class OfflineSource(Source):
    is_compiled, acts = True, False

    def __init__(self, spaces: Spaces, masked: bool, needs: Needs) -> None:
        super().__init__(spaces, needs.present(spaces, 1, masked))

    def stepping(self) -> LoopSteps:
        return [PreparedCall(_count, self.now)]

    def advancing(self) -> LoopSteps:
        return []

    def take_episodes(self) -> list[tuple[int, Episode]]:
        return []

    def infos(self) -> list[Info]:
        return []

    def restart(self) -> None:
        self.disturbed = False

    def follow(self, device: Device) -> None:
        self.now.to(device)


def _count(now: Present) -> None:
    now.count.assign(now.count + 1)
