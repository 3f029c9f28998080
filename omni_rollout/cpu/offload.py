"""Sleep for a CPU worker, whose weights have nowhere to go but the disk."""

import tempfile
from collections.abc import Iterable

import torch
from torch import Tensor

from omni_rollout.cpu.heap import return_freed_memory


class Offload:
    """Making one moves the tensors' bytes to a scratch file, and gives their memory back to the system."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # /tmp is often memory itself.
        self._file = tempfile.TemporaryFile(dir="/var/tmp")  # noqa: SIM115
        self._layouts = [(tensor, tensor.shape, tensor.stride()) for tensor in tensors]
        for tensor, _, _ in self._layouts:
            self._file.write(tensor.detach().flatten().view(torch.uint8).numpy().data)
        self._file.flush()
        self.freed_bytes = self._file.tell()
        for tensor, _, _ in self._layouts:
            tensor.data = tensor.new_empty(0)
        return_freed_memory()

    def restore(self) -> None:
        with self._file:
            self._file.seek(0)
            for tensor, shape, strides in self._layouts:
                values = tensor.new_empty(shape.numel())
                self._file.readinto(values.view(torch.uint8).numpy().data)
                tensor.data = tensor.new_empty_strided(shape, strides).copy_(values.view(shape))
