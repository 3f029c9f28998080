"""A Ray cluster of one's own that talks to nothing beyond this machine."""

import contextlib
import functools
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omni_rollout.base.environment import changed_environment

LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Ray's default of 15 starves the engine whenever anything else runs.
    "RAY_worker_niceness": "0",
}
_homes = contextlib.ExitStack()


def start_local_ray(**options: Any) -> None:
    """`ray.init(**options)` for a new cluster on loopback. Stop it with `ray.shutdown()`."""
    with guarded_environment():
        import ray
        from ray._private import ray_constants

        # Read once, when Ray is first imported, which the caller may have done already.
        ray_constants.ENABLE_RAY_CLUSTER = False
        runtime_env = dict(options.pop("runtime_env", None) or {})
        runtime_env["env_vars"] = {"HOME": os.environ["OMNI_ROLLOUT_HOME"], **runtime_env.get("env_vars", {})}
        ray.init(**{"address": "local", "include_dashboard": False, **options}, runtime_env=runtime_env)


def environment_to_join() -> dict[str, str]:
    """In this environment, another program's `ray.init()` joins the cluster that `start_local_ray` started."""
    import ray

    home = str(Path.home())
    with guarded_environment():
        return {**os.environ, "HOME": home, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}


@contextlib.contextmanager
def guarded_environment() -> Iterator[None]:
    """The environment in which to start Ray's own processes.

    Ray asks cloud metadata addresses where it is running, even with usage statistics off, unless it finds
    ~/ray_bootstrap_config.yaml. So they get a scratch home holding that file, and actors get the real one back.
    """
    scratch = _scratch_home()
    changes = {**LOOPBACK_ONLY, "OMNI_ROLLOUT_HOME": str(Path.home()), "HOME": str(scratch)}
    if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        # Otherwise Ray keeps its token under HOME, and an actor would look in the wrong one.
        changes["RAY_AUTH_TOKEN_PATH"] = str(scratch / "auth_token")
    with changed_environment(changes):
        yield


@functools.cache
def _scratch_home() -> Path:
    """One for the life of the process, since Ray reads a token only once. Only this user can open it."""
    scratch = Path(_homes.enter_context(tempfile.TemporaryDirectory(prefix="omni-rollout-home-")))
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    (scratch / "auth_token").write_text(secrets.token_hex(32))
    return scratch
