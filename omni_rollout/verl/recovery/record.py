"""What a replica's next process must know. It is in a folder on the replica's node, which goes with the run."""

import json
import shutil
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from omni_rollout.weights.fingerprint import Fingerprint

FILE = "record.json"


class SyncedUpdate(BaseModel):
    """One of the trainer's updates. Each holds the whole base, or the whole adapter."""

    kind: Literal["base", "frozen base", "adapter"]
    """A frozen base is sent once, before an adapter, and is the checkpoint's."""
    peft_config: dict[str, Any] | None = None
    folder: str | None = None
    """Where the trainer's worker is to keep a copy."""
    files: list[str] = []
    """That copy, if it was made."""
    restarts: int
    """The replica's, when the update began."""
    was_missed: bool = False
    """Then `ReplicaRecord.fingerprint` does not describe it."""

    @property
    def holds_base_tensors(self) -> bool:
        config = self.peft_config or {}
        return bool(config.get("modules_to_save")) or config.get("bias", "none") != "none"

    def remove_files(self) -> None:
        if self.folder is not None and Path(self.folder).exists():
            shutil.rmtree(self.folder)


class ReplicaRecord(BaseModel):
    folder: Path = Field(exclude=True)
    has_launched: bool = False
    restarts: int = 0
    deaths_in_a_row: int = 0
    cause_of_death: str | None = None
    is_cause_new: bool = False
    """A process that is killed leaves the cause of the death before."""
    given_up: str | None = None
    metrics_address: tuple[str, int] | None = None

    asleep: frozenset[str] = frozenset()
    """As the trainer has asked, whether or not there is an engine to sleep."""
    paused: bool = False
    cancelled: bool = False
    global_steps: int | None = None

    policy_version: int = 0
    fingerprint: str | None = None
    base: SyncedUpdate | None = None
    adapter: SyncedUpdate | None = None
    pending_lora: dict[str, Any] | None = None
    """verl-omni's asynchronous trainer announces an adapter's config ahead of the update."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (file := folder / FILE).exists():
            return cls(folder=folder)
        return cls(folder=folder, **json.loads(file.read_bytes()))

    def change(self, **values: Any) -> None:
        if any(getattr(self, name) != value for name, value in values.items()):
            for name, value in values.items():
                setattr(self, name, value)
            (unfinished := self.folder / f"{FILE}.new").write_text(self.model_dump_json())
            unfinished.replace(self.folder / FILE)

    def add(self, update: SyncedUpdate) -> None:
        """A call that Ray repeats may bring the same update again."""
        slot = "adapter" if update.kind == "adapter" else "base"
        replaced = getattr(self, slot)
        self.change(**{slot: update}, pending_lora=None, policy_version=self.policy_version + update.was_missed)
        if replaced is not None and replaced.folder != update.folder:
            replaced.remove_files()

    def caught_up(self, fingerprint: str | None) -> None:
        """The engine now holds every update, and has this fingerprint."""
        updates = {"base": self.base, "adapter": self.adapter}
        held = {slot: update.model_copy(update={"was_missed": False}) for slot, update in updates.items() if update}
        self.change(fingerprint=fingerprint, **held)

    def misfit(self, fingerprint: str) -> str | None:
        """Why weights with this fingerprint, made from the checkpoint and the kept files, are not the trainer's."""
        for update in filter(None, (self.base, self.adapter)):
            if update.was_missed and not update.files and update.kind != "frozen base":
                return f"it missed the trainer's last {update.kind}, of which there is no copy"
        if self.fingerprint is None:
            return None
        held, due = Fingerprint.parse(fingerprint), Fingerprint.parse(self.fingerprint)
        missed_base = self.base is not None and self.base.was_missed
        missed_adapter = self.adapter is not None and self.adapter.was_missed
        # An adapter may bring base tensors of its own.
        replaces_base = missed_adapter and self.adapter is not None and self.adapter.holds_base_tensors
        if held.base != due.base and not missed_base and not replaces_base:
            return "the trainer has changed the base weights, and there is no copy of them"
        if held.adapter != due.adapter and not missed_adapter:
            return "its copy of the trainer's adapter is missing or damaged"
        return None
