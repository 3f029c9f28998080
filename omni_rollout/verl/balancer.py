"""verl's load balancer and client, changed to keep the samples of one prompt on one replica."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import ray
from verl.workers.rollout import llm_server

from omni_rollout.api.config import is_validation
from omni_rollout.base.upstream import patch
from omni_rollout.sampling.noise import key_of
from omni_rollout.verl.group_order import train_group_by_group
from omni_rollout.verl.placement import GroupPlacement, StepShape
from omni_rollout.verl.whole_config import NAME, setting

GROUP = "group"
# In the commit of verl that verl-omni pins, this is already an actor's class.
_BALANCER = llm_server.GlobalRequestLoadBalancer
VerlsBalancer: Any = getattr(_BALANCER, "__ray_actor_class__", _BALANCER)


class GroupBalancer(VerlsBalancer):
    """Counting, adding and removing replicas, and any request that names no group, are left to verl."""

    def __init__(self, servers: dict[str, Any], shape: StepShape) -> None:
        super().__init__(servers)
        self._placement = GroupPlacement(shape)

    def acquire_server(self, request_id: str) -> tuple[str, Any]:
        kind, *group = str(request_id).split("/")
        if kind == GROUP and len(group) == 2 and self._inflight_requests:
            step, prompt = group
            self._request_id_to_server[request_id] = self._placement.place(step, prompt, self._inflight_requests)
        return super().acquire_server(request_id)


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


def step_shape(config: Any) -> StepShape | None:
    """From a trainer's whole config. None where verl's own routing stays."""

    def rollout(key: str) -> Any:
        return setting(config, f"actor_rollout_ref.rollout.{key}")

    is_ours = rollout("name") == NAME and rollout("val_kwargs.pipeline") is not None
    groups = setting(config, "data.gen_batch_size") or setting(config, "data.train_batch_size")
    if not is_ours or not groups or (rollout("n") or 1) == 1 or rollout("router_config_path"):
        return None
    return StepShape(groups, rollout("n"), rollout("engine_kwargs.omni_rollout.exact_batch") or 1)


@functools.cache
def keep_groups_together() -> None:
    """verl-omni's trainers make their manager and its client with no hook for either, so the manager is patched."""
    manager = llm_server.LLMServerManager
    make_balancer, make_client = manager._init_global_load_balancer, manager.get_client

    def shape_of(self: Any) -> StepShape | None:
        return None if getattr(self, "_load_balancer_cls", None) else step_shape(self.config)

    async def _init_global_load_balancer(self: Any) -> None:
        if (shape := shape_of(self)) is None:
            await make_balancer(self)
            return
        servers = dict(zip(self.server_addresses, self.server_handles, strict=True))
        self.global_load_balancer = ray.remote(GroupBalancer).remote(servers, shape)
        self.keeps_groups_together = True
        if shape.unit > 1 and setting(self.config, "trainer.use_v1"):
            train_group_by_group()

    def get_client(self: Any, *args: Any, **kwargs: Any) -> Any:
        client = make_client(self, *args, **kwargs)
        if getattr(self, "keeps_groups_together", False):
            client.__class__ = type(type(client).__name__, (NamesGroups, type(client)), {})
        return client

    patch(manager, "_init_global_load_balancer", _init_global_load_balancer)
    patch(manager, "get_client", get_client)
