"""Ulysses sequence parallelism: a rank has some of the tokens in a block, and all tokens of some heads in attention.

The group and the exchange are vllm-omni's. Its plans for each model are not used: they attend to the padding of an
uneven split or refuse one, FLUX has none, and exact mode runs diffusers' modules.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import Tensor, nn
from vllm_omni.diffusion.distributed.parallel_state import get_sp_group

from omni_rollout.base.quiet import hide
from omni_rollout.base.upstream import patched
from omni_rollout.diffusion.model.all_to_all import HEADS, TOKENS, by_head, by_token
from omni_rollout.pipelines.sequence_split import SequenceSplit


class Ulysses:
    """Of one transformer."""

    def __init__(self, plan: SequenceSplit) -> None:
        self._plan, self._group = plan, get_sp_group().ulysses_group
        self._degree, self._rank = self._group.size(), self._group.rank()
        # Compiled blocks read the counts off these shapes. Integers would be constants of their graphs.
        self._all = self._own = torch.empty(0)
        self._cut_arguments: dict[str, Any] = {}

    def split_engines(self, transformer: Any) -> None:
        transformer._sp_plan = None
        hide("vllm_omni.diffusion.registry", "no transformer with _sp_plan found")
        for module in transformer.modules():
            if hasattr(module, "skip_sequence_parallel"):
                module.skip_sequence_parallel = True
        for layer, has_own_queries in self._split_blocks(transformer):
            kernel = getattr(layer, self._plan.kernel)
            setattr(layer, self._plan.kernel, _ExchangedKernel(kernel, self, has_own_queries))

    def split_trainers(self, transformer: nn.Module) -> None:
        for layer, has_own_queries in self._split_blocks(transformer):
            layer.forward = partial(_with_exchanged_backend, self, has_own_queries, layer.forward)

    def attend(self, kernel: Callable[..., Tensor], heads: tuple[Tensor, ...], has_own_queries: bool) -> Tensor:
        """`kernel` sees each token once, in its usual place, so no sum changes its order."""
        query, key, value = heads
        split = self._own.shape[0], self._all.shape[0]
        of_queries = split if has_own_queries else (0, 0)
        degree = self._degree
        answer = kernel(by_head(query, *of_queries, degree), *(by_head(x, *split, degree) for x in (key, value)))
        return by_token(answer, query.shape[TOKENS], *of_queries, degree)[:, :, : query.shape[HEADS]]

    def _split_blocks(self, transformer: nn.Module) -> list[tuple[Any, bool]]:
        """Hooks run outside a block's compiled `forward`. Returns the attention layers that must exchange."""
        plan = self._plan
        blocks = [block for name in plan.blocks for block in transformer.get_submodule(name).children()]
        for block in blocks:
            names = list(inspect.signature(type(block).forward).parameters)[1:]
            block.register_forward_pre_hook(partial(self._enter, names, block is blocks[0]), with_kwargs=True)
        blocks[-1].register_forward_hook(self._leave)
        return [(getattr(block, name), name not in plan.whole_queries) for block in blocks for name in plan.attention]

    def _enter(self, names: list[str], is_first: bool, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if is_first:
            stream = arguments[self._plan.stream]
            total = stream.shape[-2]
            own = -(-total // self._degree)
            self._all = stream.new_empty(total, 0)
            # An uneven split repeats the last token, and attention drops the copies.
            self._own = torch.arange(self._rank * own, (self._rank + 1) * own, device=stream.device).clamp(
                max=total - 1
            )
            self._cut_arguments = self._plan.for_each_token(arguments, self._cut)
            arguments[self._plan.stream] = self._cut(stream, -2)
        return (), arguments | self._cut_arguments

    def _cut(self, tensor: Tensor, axis: int) -> Tensor:
        before = tensor.shape[axis] - len(self._all)
        return tensor.index_select(axis, torch.cat([torch.arange(before, device=tensor.device), before + self._own]))

    def _leave(self, _: nn.Module, __: Any, result: Any) -> Any:
        place, self._cut_arguments = self._plan.place, {}
        own = (result if place is None else result[place]).contiguous()
        pieces = [torch.empty_like(own) for _ in range(self._degree)]
        torch.distributed.all_gather(pieces, own, self._group)
        whole = torch.cat(pieces, -2).narrow(-2, 0, len(self._all)).contiguous()
        return whole if place is None else (*result[:place], whole, *result[place + 1 :])


def _for_all_keys(mask: Tensor | None, keys: int) -> Tensor | None:
    """Only text is ever masked, so a block that makes its mask for this rank's tokens ends it with ones."""
    if mask is None:
        return None
    return mask.index_select(-1, torch.arange(keys, device=mask.device).clamp(max=mask.shape[-1] - 1))


class _ExchangedKernel(nn.Module):
    def __init__(self, usual: nn.Module, ulysses: Ulysses, has_own_queries: bool) -> None:
        super().__init__()
        self.usual, self.ulysses, self.has_own_queries = usual, ulysses, has_own_queries

    def forward(self, query: Tensor, key: Tensor, value: Tensor, metadata: Any = None, **options: Any) -> Tensor:
        def kernel(*heads: Tensor) -> Tensor:
            if metadata is not None:
                metadata.attn_mask = _for_all_keys(metadata.attn_mask, heads[1].shape[TOKENS])
            return self.usual(*heads, metadata, **options)

        return self.ulysses.attend(kernel, (query, key, value), self.has_own_queries)


def _with_exchanged_backend(
    ulysses: Ulysses, has_own_queries: bool, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """diffusers' attention has no module to replace, and looks its backend up at each call."""
    name, usual = _AttentionBackendRegistry.get_active_backend()
    has_attended = False

    def exchanged(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        nonlocal has_attended
        has_attended = True

        def kernel(*heads: Tensor) -> Tensor:
            if "attn_mask" in options:
                options["attn_mask"] = _for_all_keys(options["attn_mask"], heads[1].shape[TOKENS])
            return usual(*heads, **options)

        return ulysses.attend(kernel, (query, key, value), has_own_queries)

    with patched(_AttentionBackendRegistry, "_backends", _AttentionBackendRegistry._backends | {name: exchanged}):
        result = forward(*args, **kwargs)
    if not has_attended:
        raise RuntimeError("exact mode with ulysses_degree needs an attention layer that uses diffusers' backends")
    return result
