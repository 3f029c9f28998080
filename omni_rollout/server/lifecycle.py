"""The one state machine for pause, sleep and updates, of a server and of a pool."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from omni_rollout.base.errors import EngineError, InputError, UnavailableError

SLEEP_TAGS = frozenset({"weights", "kv_cache"})


class State(enum.StrEnum):
    STARTING = "starting"
    SERVING = "serving"
    PAUSED = "paused"
    ASLEEP = "asleep"
    UPDATING = "updating"
    FAILED = "failed"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Lifecycle:
    """A transition returns the next state. Its owner does the work that goes with it."""

    owner: str = "server"
    launched: bool = False
    can_sleep: bool = True
    stopped: bool = False
    death: str | None = None
    weights_fault: str | None = None
    """Why the loaded weights may not be sampled from. A good update clears it."""
    paused: bool = False
    cancelled: bool = False
    asleep: frozenset[str] = frozenset()
    draining: bool = False
    """On the way to sleep, while the requests that came first still run."""
    updating: bool = False
    restoring: bool = False
    """Between the updates that together put a version back, the weights are no version's."""
    policy_version: int = 0
    global_steps: int | None = None

    def launch(self, can_sleep: bool, weights_fault: str | None = None) -> Self:
        return replace(self, launched=True, can_sleep=can_sleep, weights_fault=weights_fault or self.weights_fault)

    def die(self, cause: str) -> Self:
        return replace(self, death=self.death or cause)

    def stop(self) -> Self:
        return replace(self.die(f"the {self.owner} has been shut down"), stopped=True)

    def pause(self, cancel: bool) -> Self:
        return replace(self, paused=True, cancelled=cancel)

    def resume(self) -> Self:
        return replace(self, paused=False, cancelled=False)

    def sleep(self, drain: bool = False) -> Self:
        return replace(self, asleep=SLEEP_TAGS, draining=drain and not self.asleep) if self.can_sleep else self

    def wake(self, tags: Iterable[str] | None) -> Self:
        """None means all."""
        wanted = {tags} if isinstance(tags, str) else set(tags or SLEEP_TAGS)
        if not wanted <= SLEEP_TAGS:
            raise InputError(f"{sorted(wanted - SLEEP_TAGS)} are not among {sorted(SLEEP_TAGS)}", "tags")
        return replace(self, asleep=self.asleep - wanted)

    def begin_update(self) -> Self:
        return replace(self.wake("weights"), updating=True)

    def distrust_weights(self, fault: str | None) -> Self:
        return replace(self, weights_fault=fault)

    def commit(self, version: int, missing: int) -> Self:
        fault = f"{missing} tensors still await a full update" if missing else None
        return replace(self, policy_version=version, weights_fault=fault)

    def end_update(self) -> Self:
        return replace(self, updating=False)

    def restore(self, restoring: bool) -> Self:
        return replace(self, restoring=restoring)

    def at_step(self, global_steps: int | None) -> Self:
        return replace(self, global_steps=global_steps)

    def next_version(self, given: int | None) -> int:
        return self.policy_version + 1 if given is None else given

    @property
    def state(self) -> State:
        conditions = [
            (State.STOPPED, self.stopped),
            (State.FAILED, self.death),
            (State.STARTING, not self.launched),
            (State.UPDATING, self.updating or self.restoring),
            (State.ASLEEP, self.asleep),
            (State.FAILED, self.weights_fault),
            (State.PAUSED, self.paused),
        ]
        return next((state for state, holds in conditions if holds), State.SERVING)

    @property
    def holds_work(self) -> bool:
        is_changing = self.updating or self.restoring
        return not self.launched or self.paused or is_changing or (bool(self.asleep) and not self.draining)

    def check_alive(self) -> None:
        if self.death:
            raise (UnavailableError if self.stopped else EngineError)(self.death)

    def check_accepts(self) -> None:
        """Waiting would hang a caller that forgot to wake it. One that has cancelled expects no samples yet."""
        self.check_alive()
        if self.asleep and not self.cancelled:
            raise UnavailableError(f"the {self.owner} is asleep: wake_up {sorted(self.asleep)} first")

    def may_start(self) -> bool:
        """Whether accepted work may start now. It raises if that work must fail instead."""
        self.check_alive()
        if self.weights_fault and not self.holds_work:
            message = f"the {self.owner} will not generate until a good weight update: {self.weights_fault}"
            raise UnavailableError(message)
        return not self.holds_work
