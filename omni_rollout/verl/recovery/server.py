"""The actor of a replica under verl. When its engine dies it ends its own process, and Ray starts another.

Until the new process has an engine with the trainer's weights, the replica is away: it refuses samples and updates, and
only notes the trainer's other calls. Ray repeats any of those that a death has cut short.
"""

import asyncio
import importlib
import logging
import os
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from omni_rollout.api.config import ServerConfig, with_checkpoint_loaded
from omni_rollout.api.failure import ReplicaLost
from omni_rollout.base.admission import until
from omni_rollout.base.errors import WeightSyncError
from omni_rollout.base.loop import Background
from omni_rollout.base.quiet import show_warnings
from omni_rollout.server.actor import RolloutServer
from omni_rollout.server.lifecycle import SLEEP_TAGS, Lifecycle
from omni_rollout.server.stats_logger import STATS_VARIABLE, show_stats
from omni_rollout.server.updates import ReplayedUpdate
from omni_rollout.verl.recovery.record import ReplicaRecord, SyncedUpdate
from omni_rollout.weights.lora_config import changes_base, plain_lora_config
from omni_rollout.weights.report import SyncReport

logger = logging.getLogger(__name__)

UNKNOWN_CAUSE = "its process was killed, crashed, or froze for health_timeout"
UPDATES_AROUND_A_WHOLE_STEP = 2


class RestartingServer(RolloutServer):
    def __init__(self, folder: str, is_the_only_one: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        show_warnings()
        show_stats(os.environ.get(STATS_VARIABLE))
        self._record, self._is_the_only_one = ReplicaRecord.open(Path(folder)), is_the_only_one
        self._read = ServerConfig.read(self._config, self._model_config)
        self._is_away = self._record.has_launched
        self._lacks: str | None = None
        """Why it cannot come back before the trainer's next update."""
        self._returning: asyncio.Task | None = None
        self._updates_taken = 0
        self._background, self._changed = Background(), asyncio.Event()
        if self._is_away:
            self._take_over()
        self._supervisor.gate.listeners.append(self._note_state)

    @ray.method(max_task_retries=0)
    async def launch_server(self, *args: Any, **kwargs: Any) -> None:
        await super().launch_server(*args, **kwargs)
        self._record.change(has_launched=True)
        self._watch_this_process()

    async def serve_metrics(self, host: str, port: int = 0) -> tuple[str, int | None]:
        address = await super().serve_metrics(host, port)
        self._record.change(metrics_address=address)
        return address

    async def shutdown(self) -> None:
        self._record.change(given_up="the server has been shut down")
        await self._background.cancel()
        await super().shutdown()

    # A sample goes to another replica, and does not wait for Ray to restart this one.
    @ray.method(max_task_retries=0)
    async def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._check_present()
        return await super().generate(*args, **kwargs)

    @ray.method(max_task_retries=0)
    async def generate_group(self, *args: Any, **kwargs: Any) -> Any:
        self._check_present()
        return await super().generate_group(*args, **kwargs)

    async def until_back(self, waits_for_an_update: bool = False) -> str | None:
        """None once it serves. Otherwise why it will not, until the trainer's next update or ever."""

        def is_settled() -> bool:
            return bool(self._record.given_up or not self._is_away or (self._lacks and not waits_for_an_update))

        await until(is_settled, self._changed)
        return self._record.given_up or self._lacks

    async def give_up(self, cause: str) -> str:
        """Make the trainer's next call raise. Its agent loops would log a request's error, and go on."""
        self._give_up(f"{cause}. The last was replica {self._replica_rank}: {self._record.cause_of_death}")
        return str(self._record.given_up)

    async def why_given_up(self) -> str | None:
        return self._record.given_up

    async def sleep(self, **unknown: Any) -> None:
        self._supervisor.life.check_alive()
        if not self._read.rollout.free_cache_engine:
            return
        self._record.change(asleep=SLEEP_TAGS)
        if self._returning is not None:
            # A launch that is under way has memory to give back too.
            await asyncio.wait([self._returning])
        if self._supervisor.life.launched:
            await super().sleep(**unknown)

    async def wake_up(self, tags: Iterable[str] | None = None, **unknown: Any) -> None:
        self._supervisor.life.check_alive()
        self._record.change(asleep=Lifecycle(asleep=self._record.asleep).wake(tags).asleep)
        if self._supervisor.life.asleep:
            await super().wake_up(tags, **unknown)
        self._return_if_there_is_room()

    async def collective_rpc(
        self, method: str, timeout: float | None = None, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if method == "set_pending_lora_peft_config":
            self._record.change(pending_lora=plain_lora_config(*args, **kwargs or {}))
            if self._is_away:
                return []
        self._check_present()
        return await super().collective_rpc(method, timeout, args, kwargs)

    async def start_profile(self, profile_dir: str | None = None, **trainer_options: Any) -> None:
        if not self._is_away:
            await super().start_profile(profile_dir, **trainer_options)

    async def stop_profile(self, **unknown: Any) -> list[str]:
        return [] if self._is_away else await super().stop_profile(**unknown)

    async def get_totals(self) -> dict[str, float]:
        return await super().get_totals() | {"restarts": self._record.restarts}

    async def plan_update(self, peft_config: Any, base_sync_done: bool) -> SyncedUpdate:
        """The first of the three calls of a sync. It says what the update is, and where to keep any copy."""
        self._supervisor.life.check_alive()
        given = plain_lora_config(peft_config)
        lora = given if given and base_sync_done else self._record.pending_lora
        update = SyncedUpdate(kind="adapter" if lora else "base", peft_config=lora, restarts=self._record.restarts)
        if lora is None and given and not changes_base(given.get("init_lora_weights")):
            update.kind = "frozen base"
        # A base that is being trained is large, and the next update brings it anyway. Others can serve until then.
        elif self._read.options.max_restarts and (given or lora or self._is_away or self._is_the_only_one):
            update.folder = str(self._record.folder / uuid.uuid4().hex)
        return update

    async def take_update(self, update: SyncedUpdate, arguments: dict[str, Any]) -> SyncReport:
        """`arguments` are those of verl's `update_weights_from_ipc`."""
        self._check_present()
        if update.restarts != self._record.restarts:
            raise ReplicaLost("the process that began this update has died")
        lora = {"peft_config": update.peft_config, "base_sync_done": True} if update.kind == "adapter" else {}
        return await super().collective_rpc("update_weights_from_ipc", kwargs=arguments | lora)

    async def record_update(self, update: SyncedUpdate) -> None:
        self._supervisor.life.check_alive()
        self._record.add(update)
        if update.was_missed or update.restarts != self._record.restarts:
            self._is_away, self._lacks = True, None
            self._return_if_there_is_room()
            return
        self._updates_taken += 1
        if self._updates_taken >= UPDATES_AROUND_A_WHOLE_STEP:
            self._record.change(deaths_in_a_row=0)

    def _check_present(self) -> None:
        if self._record.given_up is None and self._is_away:
            raise ReplicaLost(f"replica {self._replica_rank} is being launched again")
        self._supervisor.life.check_alive()

    def _take_over(self) -> None:
        """From the process that has died."""
        record, limit = self._record, self._read.options.max_restarts
        cause = record.cause_of_death if record.is_cause_new else UNKNOWN_CAUSE
        deaths = record.deaths_in_a_row + 1
        record.change(restarts=record.restarts + 1, deaths_in_a_row=deaths, cause_of_death=cause, is_cause_new=False)
        kept = {name: getattr(record, name) for name in ("paused", "cancelled", "global_steps", "policy_version")}
        self._supervisor.gate.enter(replace(self._supervisor.life, **kept))
        if record.given_up or deaths > limit:
            name = f"replica {self._replica_rank}"
            self._give_up(f"{name} has died {deaths} time(s) in a row, and max_restarts is {limit}: {cause}")
            return
        logger.warning("Replica %d restarts (%d of %d in a row): %s", self._replica_rank, deaths, limit, cause)
        # The trainer's calls arrive during this launch, and Ray imports peft to unpickle their LoRA config.
        # Of two threads that are first to import transformers, one gets an empty module, so that is done before either.
        importlib.import_module("peft")
        self._config = with_checkpoint_loaded(self._config)
        self._watch_this_process()
        if record.metrics_address is not None:
            self._background.spawn(self.serve_metrics(*record.metrics_address))
        self._return_if_there_is_room()

    def _watch_this_process(self) -> None:
        self._background.spawn(self._supervisor.janitor.kill_this_process_if_silent(self._read.options.health_timeout))

    def _give_up(self, cause: str) -> None:
        if self._record.given_up is None:
            logger.error("The run cannot go on: %s", cause)
            self._record.change(given_up=cause)
        self._supervisor.watchdog.declare_dead(str(self._record.given_up))
        self._changed.set()

    def _note_state(self, life: Lifecycle) -> None:
        record = self._record
        if life.death is None:
            record.change(paused=life.paused, cancelled=life.cancelled, global_steps=life.global_steps)
            if not self._is_away:
                record.change(policy_version=life.policy_version, fingerprint=self._supervisor.fingerprint)
        elif record.has_launched and record.given_up is None:
            # At once, so that every caller sees the same thing: an actor that has died.
            record.change(cause_of_death=life.death, is_cause_new=True)
            self._supervisor.janitor.kill_processes()
            os._exit(1)

    def _return_if_there_is_room(self) -> None:
        """Until the trainer has woken all of a replica, the device's memory may still be the trainer's."""
        if self._is_away and not self._lacks and not self._record.asleep and self._returning is None:
            self._returning = self._background.spawn(self._return())

    async def _return(self) -> None:
        record = self._record
        try:
            await super().launch_server()
            while True:
                # The trainer may sync meanwhile.
                restoring = record.base, record.adapter
                lacks = await self._restore_weights()
                if restoring == (record.base, record.adapter):
                    break
        except Exception as error:
            self._supervisor.watchdog.declare_dead(f"its launch failed: {error!r}")
            raise
        finally:
            self._returning = None
        if lacks:
            self._lacks = f"replica {self._replica_rank} was launched again, and lacks the weights: {lacks}"
            logger.warning("%s. It waits for the trainer's next update", self._lacks)
        else:
            record.caught_up(self._supervisor.fingerprint)
            self._is_away = False
            logger.warning("Replica %d serves again, with version %d", self._replica_rank, record.policy_version)
        self._changed.set()

    async def _restore_weights(self) -> str | None:
        """Why they are not the trainer's, if they are not."""
        record, supervisor = self._record, self._supervisor
        updates = [update for update in (record.base, record.adapter) if update is not None]
        if not updates and self._read.weights_arrive_by_sync:
            return "the trainer has sent none yet"
        replays = [ReplayedUpdate(supervisor, update.files, update.peft_config) for update in updates]
        try:
            for replay in replays or [ReplayedUpdate(supervisor, [])]:
                report = await supervisor.update(replay, record.policy_version)
        except WeightSyncError as error:
            return str(error)
        return supervisor.life.weights_fault or record.misfit(report["fingerprint"])
