"""The most memory that tensors take at once, counted as they come and go. On the meta device it costs none."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Peak(NamedTuple):
    """In bytes."""

    live: int = 0
    """Of the tensors that exist at once. With less than this, the work must fail."""
    reserved: int = 0
    """What an allocator takes for them if it reuses a freed block only for a tensor that fits in it."""


def peak_bytes(work: Callable[[], Any]) -> Peak:
    """Of the tensors that `work` makes. Of kernels' workspaces, only a convolution's is counted."""
    with _FusedAttention(), _Ledger() as ledger:
        work()
    return Peak(ledger.most, ledger.reserved)


class _Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.most = self.reserved = 0
        self._live: dict[Hashable, tuple[int, int]] = {}
        """Each tensor's size, and its block's."""
        self._free_blocks: list[int] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given and key not in self._live:
                self._allocate(key, storage.nbytes())
                weakref.finalize(storage, self._free, key)
        # A convolution may copy its input, its weight and its output into a layout of its own.
        if "conv" in operation.__name__ and "convert" not in operation.__name__:
            copies = [(object(), x.nbytes) for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
            for copy, size in copies:
                self._allocate(copy, size)
            for copy, _ in copies:
                self._free(copy)
        return result

    def _allocate(self, key: Hashable, size: int) -> None:
        # A small tensor would split a large block, and not take all of it.
        block = min((block for block in self._free_blocks if size <= block <= 2 * size), default=None)
        if block is None:
            self.reserved += size
        else:
            self._free_blocks.remove(block)
        self._live[key] = size, block or size
        self.most = max(self.most, sum(own for own, _ in self._live.values()))

    def _free(self, key: Hashable) -> None:
        self._free_blocks.append(self._live.pop(key)[1])


class _FusedAttention(TorchFunctionMode):
    """On the meta device, attention would hold every score at once."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip(("query", "key", "value"), args, strict=False)) | (kwargs or {})
        if function is F.scaled_dot_product_attention and given["query"].is_meta:
            return given["query"].new_empty(*given["query"].shape[:-1], given["value"].shape[-1])
        return function(*args, **kwargs or {})


def _storages(values: Any) -> dict[int, Any]:
    storages = (each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor))
    return {id(storage): storage for storage in storages}
