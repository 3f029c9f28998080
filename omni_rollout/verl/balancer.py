"""verl's load balancer and client, changed to keep a prompt's samples on one replica, and to pass over a lost one."""

import zlib
from collections.abc import Mapping
from typing import Any

import ray
from verl.workers.rollout import llm_server

from omni_rollout.api.config import is_validation
from omni_rollout.sampling.noise import key_of
from omni_rollout.verl.placement import GroupPlacement, StepShape

GROUP = "group"
# In the commit of verl that verl-omni pins, this is already an actor's class.
_BALANCER = llm_server.GlobalRequestLoadBalancer
VerlsBalancer: Any = getattr(_BALANCER, "__ray_actor_class__", _BALANCER)


class GroupBalancer(VerlsBalancer):
    """Counting, adding and removing replicas, and any request that names no group, are left to verl."""

    def __init__(self, servers: dict[str, Any], shape: StepShape | None, **options: Any) -> None:
        super().__init__(servers, **options)
        self._placement = GroupPlacement(shape) if shape else None
        self._away: dict[str, tuple[Any, Any]] = {}
        """The handle of each replica that is set aside, and the call that ends when it is back."""

    def acquire_server(self, request_id: str) -> tuple[str, Any]:
        self._readmit()
        if self._placement and (group := _step_and_prompt(request_id)) and self._inflight_requests:
            self._request_id_to_server[request_id] = self._placement.place(*group, self._inflight_requests)
        return super().acquire_server(request_id)

    def set_aside(self, server_id: str, lost_request: str) -> None:
        if self._placement and (group := _step_and_prompt(lost_request)):
            self._placement.take_back(*group, server_id)
        if (server := self._servers.get(server_id)) is not None:
            super().remove_servers([server_id])
            self._away[server_id] = server, server.until_back.remote(waits_for_an_update=True)

    def remove_servers(self, server_ids: list[str]) -> None:
        """One that the trainer removes stays out when it is back."""
        for server_id in server_ids:
            self._away.pop(server_id, None)
        super().remove_servers(server_ids)

    def get_known(self) -> list[Any]:
        """The handles of all replicas, with those that are set aside."""
        return [*self._servers.values(), *(server for server, _ in self._away.values())]

    def _readmit(self) -> None:
        for server_id, (server, back) in list(self._away.items()):
            if ray.wait([back], timeout=0)[0]:
                del self._away[server_id]
                # One that has given up comes back too, so that its cause reaches the trainer.
                if server_id not in self._servers:
                    super().add_servers({server_id: server})


class NamesGroups:
    """Before any of verl's client classes. The id goes only to the balancer: the replica is sent a fresh one."""

    config: Any

    async def generate(self, request_id: str, **arguments: Any) -> Any:
        named = group_id(arguments, self.config.actor_rollout_ref.rollout.val_kwargs)
        return await super().generate(named or request_id, **arguments)  # type: ignore[misc]


def group_id(arguments: Mapping[str, Any], val_kwargs: Mapping[str, Any]) -> str | None:
    """None in validation, whose samples have nothing to share."""
    settings = arguments.get("sampling_params") or {}
    if is_validation(settings, val_kwargs):
        return None
    images = arguments.get("image_data")
    pixels = [zlib.crc32(x.tobytes()) for x in images if hasattr(x, "tobytes")] if isinstance(images, list) else None
    prompt = key_of(arguments.get("prompt_ids"), arguments.get("extra_prompt_ids"), pixels)
    return f"{GROUP}/{settings.get('global_steps')}/{prompt}"


def _step_and_prompt(request_id: str) -> tuple[str, str] | None:
    kind, *group = str(request_id).split("/")
    return (group[0], group[1]) if kind == GROUP and len(group) == 2 else None
