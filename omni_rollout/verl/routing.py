"""Putting our balancer in the place of verl's. verl-omni's config has no key for verl's router plugin."""

import functools
import inspect
import pkgutil
from typing import Any

import ray

from omni_rollout.base.upstream import patch
from omni_rollout.verl.placement import StepShape
from omni_rollout.verl.whole_config import NAME, setting

SERVERS = "verl.workers.rollout.llm_server"


def step_shape(config: Any) -> StepShape | None:
    """From a trainer's whole config. None where verl's own routing stays."""

    def rollout(key: str) -> Any:
        return setting(config, f"actor_rollout_ref.rollout.{key}")

    is_ours = rollout("name") == NAME and rollout("val_kwargs.pipeline") is not None
    groups = setting(config, "data.gen_batch_size") or setting(config, "data.train_batch_size")
    if not is_ours or not groups or (rollout("n") or 1) == 1 or rollout("router_config_path"):
        return None
    return StepShape(groups, rollout("n"), rollout("engine_kwargs.omni_rollout.exact_batch") or 1)


def what_has_moved() -> str | None:
    """Why this verl cannot take our balancer."""
    try:
        manager = pkgutil.resolve_name(f"{SERVERS}:LLMServerManager")
        make_balancer, make_client = manager._init_global_load_balancer, manager.get_client
        from omni_rollout.verl.balancer import GROUP, GroupBalancer

        GroupBalancer({"replica": None}, StepShape(1, 2)).acquire_server(f"{GROUP}/1/1")
    except (ImportError, AttributeError, TypeError) as error:
        return str(error)
    if len(inspect.signature(make_balancer).parameters) != 1 or not inspect.iscoroutinefunction(make_balancer):
        return "LLMServerManager makes its balancer in another way"
    if inspect.iscoroutinefunction(make_client):
        return "LLMServerManager makes its client in another way"
    return None


@functools.cache
def keep_groups_together() -> str | None:
    """Patch verl's manager, or else say why not."""
    if reason := what_has_moved():
        return reason
    from omni_rollout.verl.balancer import GroupBalancer, NamesGroups

    manager = pkgutil.resolve_name(f"{SERVERS}:LLMServerManager")
    make_balancer, make_client = manager._init_global_load_balancer, manager.get_client

    async def _init_global_load_balancer(self: Any) -> None:
        if getattr(self, "_load_balancer_cls", None) or (shape := step_shape(self.config)) is None:
            await make_balancer(self)
            return
        servers = dict(zip(self.server_addresses, self.server_handles, strict=True))
        self.global_load_balancer = ray.remote(GroupBalancer).remote(servers, shape)
        self.keeps_groups_together = True

    def get_client(self: Any, *args: Any, **kwargs: Any) -> Any:
        client = make_client(self, *args, **kwargs)
        if getattr(self, "keeps_groups_together", False):
            client.__class__ = type(type(client).__name__, (NamesGroups, type(client)), {})
        return client

    patch(manager, "_init_global_load_balancer", _init_global_load_balancer)
    patch(manager, "get_client", get_client)
    return None
