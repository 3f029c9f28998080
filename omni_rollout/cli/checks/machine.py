"""Checks of the installation and the machine."""

import importlib.metadata
import importlib.util
import os
import shutil
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.version import Version

from omni_rollout.base import upstream
from omni_rollout.base.findings import Finding
from omni_rollout.base.upstream import installed
from omni_rollout.verl.versions import misfits, standing

PACKAGE = "omni-rollout"
SHOWN = ("vllm", "vllm-omni", "torch", "diffusers", "transformers", "peft", "ray")
LEAST_SHARED_MEMORY = 2**30


def check_versions() -> Iterator[Finding]:
    faults = []
    for requirement in map(Requirement, importlib.metadata.requires(PACKAGE) or ()):
        if requirement.marker is not None:
            continue
        version = installed(requirement.name)
        if version is None:
            faults.append(f"{requirement.name} is not installed; run uv pip install '{requirement}'")
        elif not requirement.specifier.contains(version, prereleases=True):
            faults.append(f"{requirement.name} is at {version}; run uv pip install '{requirement}'")
    faults += [*filter(None, [upstream.fault()]), *misfits()]
    yield from (Finding("FAIL", "versions", fault) for fault in faults)
    if trainers := standing():
        yield trainers
    if not faults:
        listed = ", ".join(f"{name} {installed(name)}" for name in SHOWN)
        if not upstream.untested():
            yield Finding("ok", "versions", f"tested: {listed}")
        else:
            tested = ", ".join(upstream.TESTED)
            yield Finding("warn", "versions", f"untested: {listed}. vllm-omni {tested} are tested; run selftest first")
    if upstream.release("ray") < Version(upstream.OLDEST_TESTED_RAY):
        yield Finding("warn", "versions", f"ray is at {installed('ray')}, and {upstream.OLDEST_TESTED_RAY} is tested")
    if unserved := [feature for feature in upstream.NEEDED if not upstream.serves(feature)]:
        needs = ", ".join(f"{feature} ({upstream.NEEDED[feature]})" for feature in unserved)
        yield Finding("ok", "versions", f"only these need another vllm-omni: {needs}")


def check_device() -> Iterator[Finding]:
    import torch

    if torch.accelerator.is_available():
        yield Finding("ok", "device", f"{torch.accelerator.device_count()} x {torch.accelerator.current_accelerator()}")
    elif os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        yield Finding("FAIL", "device", "CUDA_VISIBLE_DEVICES is empty, which vLLM mistakes for a GPU; unset it")
    elif shutil.which("nvidia-smi"):
        yield Finding("warn", "device", "torch sees no GPU beside an NVIDIA driver; install a torch that suits it")
    else:
        yield Finding("ok", "device", "no accelerator: the engine runs on the CPU, which suits only tiny models")


def check_plugins() -> Iterator[Finding]:
    ours = importlib.metadata.distribution(PACKAGE).entry_points
    names = sorted({entry.name for entry in ours if entry.group.startswith("vllm")})
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and not set(names) <= set(allowed.split(",")):
        yield Finding("FAIL", "plugins", f"VLLM_PLUGINS leaves out ours; unset it, or add {','.join(names)}")
        return
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        yield Finding("FAIL", "plugins", "VLLM_TARGET_DEVICE=cpu makes vLLM skip platform plugins; unset it")
        return

    from vllm_omni.platforms import current_omni_platform

    platform = type(current_omni_platform).__name__
    if platform.startswith("Unspecified"):
        yield Finding("FAIL", "plugins", f"vllm-omni found no platform; reinstall {PACKAGE} for its entry points")
    else:
        yield Finding("ok", "plugins", f"vllm-omni runs on {platform}")


def check_verl() -> Iterator[Finding]:
    if importlib.util.find_spec("verl") is None:
        return
    policy = os.environ.get("VERL_USE_EXTERNAL_PLUGINS", "auto").strip().lower()
    if policy != "auto" and "omni_rollout" not in map(str.strip, policy.split(",")):
        yield Finding("FAIL", "verl", "VERL_USE_EXTERNAL_PLUGINS leaves ours out; unset it, or add omni_rollout")
        return
    # verl itself says nothing when a plugin fails to load.
    importlib.import_module("omni_rollout.verl.plugin")
    importlib.import_module("omni_rollout.verl.replica")
    yield Finding("ok", "verl", f"verl {importlib.import_module('verl').__version__} knows rollout.name=omni_rollout")


def check_shared_memory() -> Iterator[Finding]:
    free = shutil.disk_usage("/dev/shm").free
    message = f"/dev/shm has {free / 2**30:.2f} GiB free"
    if free < LEAST_SHARED_MEMORY:
        advice = "Ray and weight buckets need 1 GiB or more; in Docker, pass --shm-size=16g"
        yield Finding("warn", "shared memory", f"{message}, and {advice}")
    else:
        yield Finding("ok", "shared memory", message)
