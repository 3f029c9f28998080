"""The ops that vLLM's layers and CPU worker look for in its native library, which the CUDA wheel lacks."""

import functools

import torch
from vllm.model_executor.layers import utils as layer_utils

from omni_rollout.base.upstream import patch

# Layers look these up when they are built, and then run their PyTorch branch.
NEVER_CALLED = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick")


@functools.cache
def register_ops() -> torch.library.Library:
    """The ops last as long as the library does, which the cache keeps."""
    library = torch.library.Library("_C", "FRAGMENT")
    for name in NEVER_CALLED:
        library.define(f"{name}(Tensor(a!) out, Tensor input) -> ()")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    library.define("greedy_argmax(Tensor logits) -> Tensor")
    library.impl("greedy_argmax", lambda logits: logits.argmax(-1).view(-1), "CPU")
    # On a processor with AMX, linear layers would pack their weights for a native kernel. There is no hook for this.
    patch(layer_utils, "check_cpu_sgl_kernel", lambda *_: False)
    return library
