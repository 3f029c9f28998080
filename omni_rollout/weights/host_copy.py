"""One copy of a model's weights on the host, of their own size, which is written only when they have changed."""

import contextlib
import itertools
import logging
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from omni_rollout.base.devices import wait_for
from omni_rollout.base.errors import EngineError

logger = logging.getLogger(__name__)

ALIGNMENT = 64
"""That of PyTorch's own tensors, by which some kernels choose their order of sums."""
SCRATCH = "/var/tmp"
"""/tmp is often memory itself."""


class HostCopy:
    def __init__(self, tensors: Iterable[Tensor], device: torch.device, in_memory: bool) -> None:
        """Unless it is `in_memory`, it is in a scratch file, which the system keeps in memory as far as it has room."""
        tensors = list(dict.fromkeys(tensors))
        starts = [0, *itertools.accumulate(-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors)]
        self.nbytes, self.copied_bytes, self.is_away = max(starts[-1], ALIGNMENT), 0, False
        self._device, self._in_memory = device, in_memory
        self._memory = mmap.mmap(-1, self.nbytes, mmap.MAP_PRIVATE) if in_memory else _scratch_file(self.nbytes)
        whole = torch.frombuffer(self._memory, dtype=torch.uint8)
        if in_memory and device.type == "cuda":
            _pin(whole, device, self)
        self._copies = {tensor: _like(tensor, whole[start:]) for tensor, start in zip(tensors, starts, strict=False)}
        self._stale = set(tensors)

    def mark_written(self, tensors: Iterable[Tensor] | None = None) -> None:
        """By default, all of them."""
        self._stale |= set(self._copies) if tensors is None else self._copies.keys() & set(tensors)

    def leave_device(self) -> None:
        """The tensors are then empty, and their memory is PyTorch's to give back."""
        if self.is_away:
            return
        self._save()
        self.is_away = True
        for tensor in self._copies:
            tensor.data = tensor.new_empty(0)
        self._let_go_of_pages()

    def return_to_device(self) -> None:
        if not self.is_away:
            return
        for tensor, copy in self._copies.items():
            tensor.data = copy.to(self._device, non_blocking=True, copy=True)
        wait_for(self._device)
        self.is_away = False
        self._let_go_of_pages()

    def replace_their_storage(self) -> None:
        """For tensors that stay on the host: their own memory is freed, one at a time."""
        for tensor, copy in self._copies.items():
            tensor.data = copy.copy_(tensor.detach())

    def _save(self) -> None:
        for tensor in self._stale:
            self._copies[tensor].copy_(tensor.detach(), non_blocking=True)
        wait_for(self._device)
        self.copied_bytes += sum(tensor.nbytes for tensor in self._stale)
        self._stale = set()

    def _let_go_of_pages(self) -> None:
        if not self._in_memory:
            self._memory.madvise(mmap.MADV_DONTNEED)


def _like(tensor: Tensor, memory: Tensor) -> Tensor:
    """With its order of dimensions, such as a convolution's channels last."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return memory[: tensor.nbytes].view(tensor.dtype).as_strided(tensor.shape, strides)


def _scratch_file(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile(dir=SCRATCH) as file:
        try:
            # Otherwise a full disk would kill the process when it writes.
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise EngineError(f"{SCRATCH} has no room for {size / 2**30:.1f} GiB of weights: {error}") from error
        return mmap.mmap(file.fileno(), size)


def _pin(memory: Tensor, device: torch.device, owner: HostCopy) -> None:
    """PyTorch's own pinned memory would be rounded up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(status := runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == 0:
        weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
        return
    logger.warning("The host's copy of the weights cannot be pinned (%s), so waking will be slower", status)
    # CUDA reports that error once more, with the next kernel.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
