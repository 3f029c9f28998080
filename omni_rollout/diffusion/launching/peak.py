"""The most memory that tensors take at once, counted as they come and go. On the meta device it costs none."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def peak_bytes(work: Callable[[], Any]) -> int:
    """Of the tensors that `work` makes. Of kernels' workspaces, only a convolution's is counted."""
    with _FusedAttention(), _Ledger() as ledger:
        work()
    return ledger.most


class _Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.most, self._live = 0, dict[int, int]()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given and key not in self._live:
                self._live[key] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, key)
        # A convolution may copy its input, its weight and its output into a layout of its own.
        is_convolution = "conv" in operation.__name__ and "convert" not in operation.__name__
        copies = sum(x.nbytes for x in tree_leaves((args, result)) if isinstance(x, Tensor)) if is_convolution else 0
        self.most = max(self.most, sum(self._live.values()) + copies)
        return result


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
