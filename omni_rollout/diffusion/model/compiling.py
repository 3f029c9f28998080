"""Compiling a transformer's blocks, and noticing when a rollout compiles again or runs them eagerly."""

import contextlib
import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch._inductor import config as inductor_config
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.fx.experimental import _config as shape_config
from vllm import envs
from vllm_omni.diffusion.compile import regionally_compile

from omni_rollout.diffusion.model.fused_linear import fold_gelus, fused_linear
from omni_rollout.diffusion.model.plain_layers import use_plain_layers
from omni_rollout.weights.lora import expect_adapter

logger = logging.getLogger(__name__)

MOST_GRAPHS = 64
"""Of one kind of block. Past PyTorch's own limit of 8, a block runs eagerly for good."""
CAT_LIMITS = ("max_pointwise_cat_inputs", "max_complex_pointwise_cat_inputs")
CAT_IN_PLACE = {name: 1 for name in CAT_LIMITS if hasattr(inductor_config, name)}
"""The kernels that make the text's and the image's q, k and v then write them straight into the joint tensors.

The settings are private to PyTorch, and a release without one only copies more.
"""
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_in_this_process: Counter[str] = Counter()
"""Graphs belong to the process, and a second engine in it uses the first one's."""


class CompiledBlocks:
    def __init__(self, transformers: Iterable[nn.Module], od_config: Any, backend: Any = "inductor") -> None:
        _keep_cache_across_restarts()
        self.counts = Counter(compiled_graphs=0, compile_cache_hits=0, late_compiles=0, eager_blocks=0)
        options = {"backend": _counting(backend), "dynamic": od_config.diffusion_compile_dynamic}
        for transformer in transformers:
            if od_config.diffusion_compile_granularity == "full":
                transformer.forward = torch.compile(transformer.forward, **options)
            else:
                regionally_compile(transformer, **options)
            for block in filter(_is_compiled, transformer.modules()):
                # That switch asks for upstream's own kernels.
                if not envs.VLLM_BATCH_INVARIANT:
                    expect_adapter(block, fused_linear)
                    use_plain_layers(block)
                _count_eager_calls(block)

    @contextlib.contextmanager
    def running(self, late_for: Callable[[], str] | None = None) -> Iterator[None]:
        """Around forward passes. After the warm-up, `late_for` describes the samples that they are for."""
        before, hits = _in_this_process.copy(), _cache_hits()
        # With duck sizing, a graph holds only while sizes that were equal by chance stay equal.
        without_duck_sizing = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS), without_duck_sizing:
            yield
        new = _in_this_process - before
        if new["eager_blocks"] and not self.counts["eager_blocks"]:
            logger.warning(
                "Compiled blocks ran eagerly, which is slower. The counter eager_blocks says how often, "
                "and TORCH_LOGS=recompiles,graph_breaks says why"
            )
        if new["graphs"] and late_for is not None:
            self.counts["late_compiles"] += new["graphs"]
            logger.warning(
                "A rollout stalled to compile %d graph(s) for %s. The launch compiles for the sizes in "
                "rollout.pipeline and val_kwargs.pipeline; TORCH_LOGS=recompiles says what differed",
                new["graphs"],
                late_for(),
            )
        self.counts.update(
            compiled_graphs=new["graphs"], eager_blocks=new["eager_blocks"], compile_cache_hits=_cache_hits() - hits
        )


@functools.cache
def _counting(backend: Any) -> Callable[..., Any]:
    """The same function each time, since a graph is reused only under the backend that made it."""

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        fold_gelus(graph)
        with inductor_config.patch(CAT_IN_PLACE):
            compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
        _in_this_process["graphs"] += 1

        def counted(*arguments: Any) -> Any:
            _in_this_process["graph_calls"] += 1
            return compiled(*arguments)

        return counted

    return compile_graph


def _is_compiled(module: nn.Module) -> bool:
    # Under upstream's offloading, `forward` is a hook that calls the compiled one.
    return hasattr(getattr(module, "_omni_original_forward", module.forward), "_torchdynamo_orig_callable")


def _count_eager_calls(block: nn.Module) -> None:
    """Whatever made PyTorch give a block up, it then calls no graph."""
    calls_before = 0

    def begin(*_: Any) -> None:
        nonlocal calls_before
        calls_before = _in_this_process["graph_calls"]

    def end(*_: Any) -> None:
        _in_this_process["eager_blocks"] += _in_this_process["graph_calls"] == calls_before

    block.register_forward_pre_hook(begin)
    block.register_forward_hook(end)


def _cache_hits() -> int:
    return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]


def _keep_cache_across_restarts() -> None:
    """PyTorch's default is under /tmp, which a new job does not see. It writes that default to the variable itself."""
    if os.environ.get(CACHE_VARIABLE) in (None, default_cache_dir()):
        os.environ[CACHE_VARIABLE] = str(Path(envs.VLLM_CACHE_ROOT, "omni_rollout", "inductor"))
