"""All that differs between the releases of vllm-omni, and the one way in which upstream's code is changed."""

import contextlib
import functools
import importlib.metadata
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

from packaging.version import Version

from omni_rollout.base.errors import EngineError, InputError

TESTED = ("0.27", "0.28", "0.30", "0.32")
"""Oldest first. `make test-upstream` runs each."""
OLDEST_TESTED_RAY = "2.57"
NEEDED = {
    **dict.fromkeys(("An autoregressive policy", "MiniMaxH3Pipeline", "MiniMaxH3ModularPipeline"), "0.30"),
    "MiniMaxH3Ref2VA": "0.30",
    "LTX-2 from an image": "0.28",
}
"""The oldest release that serves each."""
PLACES: dict[str, dict[str, str | None]] = {
    "build_app": {"0.27": "vllm.entrypoints.openai.api_server", "0.30": "vllm.entrypoints.launchers.app"},
    "output_loop": {
        "0.27": "vllm_omni.entrypoints.async_omni",
        "0.30": "vllm_omni.entrypoints.async_omni_base",
        "0.32": None,
    },
}
"""The module of each, from a release on."""


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def release(package: str = "vllm") -> Version:
    """Such as 0.30. vllm-omni follows vLLM's numbers, and a build of it from git may have none of its own."""
    version = Version(installed(package) or "0")
    return Version(f"{version.major}.{version.minor}")


def fault() -> str | None:
    """Why the installed pair is known not to work."""
    if not (installed("vllm") and installed("vllm-omni")):
        return "vllm and vllm-omni are not both installed; install omni-rollout[engine]"
    if release() < Version(TESTED[0]):
        return f"vllm is at {installed('vllm')}, and {TESTED[0]} is the oldest that works"
    # Between two releases, a build from git is numbered after either.
    is_built = Version(installed("vllm-omni") or "0").is_devrelease
    # vllm-omni's release follows vLLM's by some weeks, and nothing is known of a pair that new.
    is_newer = release() > Version(TESTED[-1]) and release("vllm-omni") >= Version(TESTED[-1])
    if release("vllm-omni") != release() and not is_built and not is_newer:
        return f"vllm-omni {installed('vllm-omni')} does not go with vllm {release()}; install vllm-omni {release()}"
    return None


def untested() -> str | None:
    """A release that has not been tested is tried all the same."""
    if str(release()) in TESTED:
        return None
    return f"vLLM {installed('vllm')} is untested with this engine, which is tested on {', '.join(TESTED)}"


def serves(feature: str) -> bool:
    return release() >= Version(NEEDED.get(feature, "0"))


def require(feature: str, field: str) -> None:
    if not serves(feature):
        found = installed("vllm") or "none"
        raise InputError(f"{feature} needs vllm and vllm-omni {NEEDED[feature]} or later, and this has {found}", field)


def has_older_diffusers() -> bool:
    """That of vllm-omni 0.27, which keeps given timesteps, and has other schedules for Z-Image and LTX-2."""
    return release("diffusers") < Version("0.40")


@functools.cache
def keeps_fractions_of_a_second() -> bool:
    """In the positions of Qwen2.5-VL's video. transformers 5.14 drops them, and 5.19 does not."""
    from transformers import Qwen2_5_VLModel

    interval = inspect.signature(Qwen2_5_VLModel.get_vision_position_ids).parameters["time_interval"]
    return isinstance(interval.default, float)


def diffusers_dtype(dtype: Any) -> dict[str, Any]:
    """The option of `from_pretrained`, whose old name is deprecated."""
    return {"torch_dtype" if has_older_diffusers() else "dtype": dtype}


def module_of(name: str) -> Any:
    """None where this release has no such thing."""
    since = [place for first, place in PLACES[name].items() if Version(first) <= release()]
    return pkgutil.resolve_name(since[-1]) if since and since[-1] else None


def patch(owner: Any, name: str, value: Any) -> Any:
    """Replace an attribute, and return the old one. Setting one that has gone would do nothing, in silence."""
    if not hasattr(owner, name):
        whose = getattr(owner, "__name__", type(owner).__name__)
        raise EngineError(
            f"{whose} has no {name} to patch, with vllm-omni {installed('vllm-omni')}; run `omni-rollout doctor`"
        )
    usual = getattr(owner, name)
    setattr(owner, name, value)
    return usual


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For what belongs to the whole process, such as a module's global."""
    usual = patch(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)


class SharedPatch:
    """In force while anyone holds it. Two engines in one process may end in either order."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager]) -> None:
        self._make, self._holders, self._lock, self._undo = make, 0, threading.Lock(), contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._undo.enter_context(self._make())
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()
