"""Where to compute when the caller does not say."""

from typing import Any

import torch


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def default_dtype() -> str:
    """For commands. A server's own default is bfloat16 everywhere, as a trainer's is."""
    return "bfloat16" if torch.accelerator.is_available() else "float32"


def gpu_id(device: torch.device) -> str:
    """The same in every process, however each numbers its GPUs. Empty for any other device."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def platform_setting(platform: Any, name: str, default: Any) -> Any:
    """A setting that only some platforms have. It is read off the class: an instance answers None to any name."""
    return getattr(type(platform), name, default)


def wait_for(device: torch.device) -> None:
    """Until its work is done. After an error that poisons a GPU's context, this raises every time."""
    if device.type != "meta":
        torch.get_device_module(device).synchronize(device)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Numbers, or a tensor of the host's. A plain copy would wait for all of the device's work."""
    host = values if isinstance(values, torch.Tensor) else torch.tensor(values, dtype=dtype, device="cpu")
    return host.to(device, non_blocking=True)
