"""The record of what a policy holds."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from omni_rollout.weights.lora import LoraPair


@dataclass(frozen=True)
class Held:
    """What is known of one base tensor."""

    checksum: int | None = None
    checkpoints_checksum: int | None = None
    replaced: Literal["the checkpoint's", "an update's"] | None = None
    """Where the adapter has its own value for the tensor, the one that was there before."""

    @property
    def is_checkpoints(self) -> bool:
        return self.checksum == self.checkpoints_checksum


class AdaptedLayer(NamedTuple):
    name: str
    layer: Any
    pair: LoraPair
    checksums: tuple | None
    """Of the whole pair, of which this rank may hold a shard. None if it adds nothing."""


@dataclass
class Loaded:
    awaited: set[str]
    """Names that have never been written."""
    dirty: set[str] = field(default_factory=set)
    """Names that an update has written, and has not ended well."""
    unchecked: set[str] = field(default_factory=set)
    """Names that were written, and could not be read back."""
    base: dict[str, Held] = field(default_factory=dict)
    adapter: list[AdaptedLayer] = field(default_factory=list)
    changes: int = 0
    """It grows before anything is written, so a failed update that leaves it alone has done no harm."""
    base_changes: int = 0
    last_delta: int | None = None
    """`changes` as a delta sync left it. The next delta fits only if nothing has come in between."""

    @property
    def untrusted(self) -> set[str]:
        return self.awaited | self.dirty

    @property
    def replaced(self) -> list[str]:
        return [name for name, held in self.base.items() if held.replaced]

    def __getitem__(self, name: str) -> Held:
        return self.base.get(name, Held())

    def note(self, name: str, **facts: Any) -> None:
        self.base[name] = Held(**vars(self[name]) | facts)

    def begin_writing(self, names: set[str]) -> None:
        self.changes += 1
        self.base_changes += 1
        self.awaited -= names
        self.dirty |= names

    def trust(self, names: set[str]) -> None:
        self.dirty -= names
