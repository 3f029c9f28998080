"""The kinds of weight update. `Supervisor.update` takes each through three steps: check, transfer and commit."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omni_rollout.base.errors import TransferFailed
from omni_rollout.server.supervisor import Supervisor
from omni_rollout.weights.address import SyncLink, is_listening
from omni_rollout.weights.report import raise_failures
from omni_rollout.weights.transports import Offer, Transfer, broadcast, shared_memory
from omni_rollout.weights.transports.bucket_protocol import SENDER_GONE

SIGNS_IN_A_TIMEOUT = 4


@dataclass
class AdapterRemoval:
    supervisor: Supervisor

    async def check(self) -> None:
        """Nothing can make it pointless."""

    async def transfer(self) -> list[Any]:
        return await self.supervisor.rpc("remove_adapter")


@dataclass
class OfferedUpdate:
    """From our own sender, which listens before it offers, and says what it will send."""

    supervisor: Supervisor
    link: SyncLink
    offer: Offer
    is_checked: bool = False

    async def check(self) -> None:
        if not await asyncio.to_thread(is_listening, self.offer.rendezvous or self.link.path(0)):
            raise TransferFailed(SENDER_GONE, changed_nothing=True)
        if not self.is_checked:
            self.is_checked = True
            raise_failures(await self.supervisor.rpc("check_offer", self.offer.model_dump(mode="json")))

    async def transfer(self) -> list[Any]:
        transfer = Transfer(link=self.link, offer=self.offer, sender_was_seen=True)
        return await _start_transfer(self.supervisor, transfer)

    @contextlib.contextmanager
    def keeping_the_sender_waiting(self) -> Iterator[None]:
        """Running samples may take longer than the sender's deadline, which each sign of life puts off."""

        async def give_signs() -> None:
            transport = broadcast if self.offer.rendezvous else shared_memory
            while True:
                await asyncio.sleep(self.link.timeout / SIGNS_IN_A_TIMEOUT)
                await asyncio.to_thread(transport.give_sign_of_life, self.offer, self.link)

        signs = asyncio.create_task(give_signs())
        try:
            yield
        finally:
            signs.cancel()


@dataclass
class VerlUpdate:
    """verl's sender makes its call first and listens afterwards, so only one that was seen can have gone."""

    supervisor: Supervisor
    link: SyncLink
    peft_config: dict[str, Any] | None
    was_seen: bool = False
    was_received: bool = False

    async def check(self) -> None:
        if not (is_there := is_listening(self.link.path(0))) and self.was_seen:
            raise TransferFailed(SENDER_GONE, changed_nothing=True)
        self.was_seen = is_there

    async def transfer(self) -> list[Any]:
        transfer = Transfer(link=self.link, peft_config=self.peft_config, sender_was_seen=self.was_seen)
        reports, self.was_received = await _start_transfer(self.supervisor, transfer), True
        return reports


@dataclass
class ReplayedUpdate:
    """From files on the server's machine."""

    supervisor: Supervisor
    files: list[str]
    peft_config: dict[str, Any] | None = None

    async def check(self) -> None:
        """Nothing can make it pointless."""

    async def transfer(self) -> list[Any]:
        deadline = self.supervisor.engine.config.options.launch_timeout
        return await self.supervisor.rpc("replay_update", self.files, self.peft_config, deadline=deadline)


async def _start_transfer(supervisor: Supervisor, transfer: Transfer) -> list[Any]:
    return await supervisor.rpc(
        "receive_transfer", transfer.model_dump(mode="json"), deadline=transfer.link.whole_timeout
    )
