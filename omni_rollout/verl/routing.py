"""Putting our balancer and client in the place of verl's. verl-omni's config has no key for verl's router plugin."""

import functools
import inspect
import pkgutil
from collections.abc import Container
from typing import Any

import ray

from omni_rollout.api.options import Options
from omni_rollout.base.upstream import patch
from omni_rollout.verl.placement import StepShape
from omni_rollout.verl.recovery.client import SurvivesReplicas
from omni_rollout.verl.whole_config import NAME, ROLLOUT, setting

SERVERS = "verl.workers.rollout.llm_server"


def step_shape(config: Any) -> StepShape | None:
    """From a trainer's whole config. None where verl's own choice of a replica stays."""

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

        (balancer := GroupBalancer({"replica": None}, StepShape(1, 2))).acquire_server(f"{GROUP}/1/1")
        balancer.remove_servers(balancer.get_known())
        pkgutil.resolve_name(f"{SERVERS}:LLMServerClient._acquire_server")
    except (ImportError, AttributeError, TypeError) as error:
        return str(error)
    if len(inspect.signature(make_balancer).parameters) != 1 or not inspect.iscoroutinefunction(make_balancer):
        return "LLMServerManager makes its balancer in another way"
    if inspect.iscoroutinefunction(make_client):
        return "LLMServerManager makes its client in another way"
    return None


@functools.cache
def route_our_way() -> str | None:
    """Patch verl's manager, or else say why not."""
    if reason := what_has_moved():
        return reason
    from omni_rollout.verl.balancer import GroupBalancer, NamesGroups

    manager = pkgutil.resolve_name(f"{SERVERS}:LLMServerManager")
    make_balancer, make_client = manager._init_global_load_balancer, manager.get_client

    async def _init_global_load_balancer(self: Any) -> None:
        rollout = setting(self.config, ROLLOUT)
        is_users_own = getattr(self, "_load_balancer_cls", None) or rollout.get("router_config_path")
        if rollout.get("name") != NAME or is_users_own:
            await make_balancer(self)
            return
        servers = dict(zip(self.server_addresses, self.server_handles, strict=True))
        is_hashed = rollout.get("full_determinism") and "full_determinism" in _arguments_of_verls_balancer()
        options = {"full_determinism": True} if is_hashed else {}
        self.global_load_balancer = ray.remote(GroupBalancer).remote(servers, step_shape(self.config), **options)
        self.has_our_balancer = True

    def get_client(self: Any, *args: Any, **kwargs: Any) -> Any:
        client = make_client(self, *args, **kwargs)
        if setting(self.config, f"{ROLLOUT}.name") != NAME:
            return client
        is_ours = getattr(self, "has_our_balancer", False)
        mixins = (NamesGroups, SurvivesReplicas) if is_ours and step_shape(self.config) else (SurvivesReplicas,)
        client.__class__ = type(type(client).__name__, (*mixins, type(client)), {})
        limit = setting(self.config, f"{ROLLOUT}.engine_kwargs.omni_rollout.max_restarts")
        client.sets_replicas_aside, client.max_losses = is_ours, Options().max_restarts if limit is None else limit
        return client

    patch(manager, "_init_global_load_balancer", _init_global_load_balancer)
    patch(manager, "get_client", get_client)
    return None


def _arguments_of_verls_balancer() -> Container[str]:
    from omni_rollout.verl.balancer import VerlsBalancer

    return inspect.signature(VerlsBalancer.__init__).parameters
