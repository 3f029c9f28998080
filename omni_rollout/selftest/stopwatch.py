"""Timing one function, with the device's work for it."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from omni_rollout.base.devices import wait_for


class Stopwatch:
    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._device, self._seconds = function, device, 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wait_for(self._device)
        started = time.perf_counter()
        result = self._function(*args, **kwargs)
        wait_for(self._device)
        self._seconds += time.perf_counter() - started
        return result

    def lap(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds
