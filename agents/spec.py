"""What an agent was made for, and from."""

import json
from dataclasses import dataclass, field
from typing import Literal

from rl_toolkit.data.columns import Label
from rl_toolkit.data.legend import Legend
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.storage.archive import Document


@dataclass(frozen=True)
class Spec:
    spaces: Spaces | None = None
    """None for an agent that takes float arrays and gives action numbers."""
    masked: bool = False
    """Whether it has learned with action masks."""
    network: Literal["built-in", "features", "model"] = "model"
    """How much of the network is the user's own, and so must be passed to `load`."""
    origin: Document = field(default_factory=dict)
    """A recipe's names for its preset, model and environment."""
    legend: Legend | None = None
    """For an agent that learned from a table."""

    @property
    def labels(self) -> tuple[Label, ...]:
        """What it answers in, if not in numbers."""
        return self.legend.actions if self.legend else ()

    @property
    def observations(self) -> Space | None:
        return self.spaces.observations if self.spaces else None

    @property
    def actions(self) -> Space | None:
        return self.spaces.actions if self.spaces else None

    def to_document(self) -> Document:
        return {
            "spaces": [space.to_json() for space in self.spaces or ()],
            "masked": self.masked,
            "network": self.network,
            "origin": json.dumps(self.origin),  # As text, since its keys are the user's.
            "legend": self.legend and json.dumps(self.legend.to_json()),
        }

    @staticmethod
    def from_document(saved: Document) -> "Spec":
        spaces = Spaces(*map(Space.from_json, saved["spaces"])) if saved["spaces"] else None
        origin = dict(json.loads(saved["origin"]))
        legend = Legend.from_json(json.loads(saved["legend"])) if saved.get("legend") else None
        return Spec(spaces, bool(saved["masked"]), saved["network"], origin, legend)
