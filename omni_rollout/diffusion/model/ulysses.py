"""Ulysses sequence parallelism: a rank has some of the tokens in a block, and all tokens of some heads in attention.

The group and the exchange are vllm-omni's. Its plans for each model are not used: they attend to the padding of an
uneven split or refuse one, FLUX has none, and exact mode runs diffusers' modules.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from vllm_omni.diffusion.distributed.comm import all_to_all_4D

from omni_rollout.pipelines.sequence_split import SequenceSplit

TOKENS, HEADS = 1, 2
"""Axes of queries, keys and values."""


class Ulysses:
    """Of one transformer."""

    def __init__(self, plan: SequenceSplit, group: Any) -> None:
        self._plan, self._group = plan, group
        self._degree, self._rank = torch.distributed.get_world_size(group), torch.distributed.get_rank(group)
        # Compiled blocks read the counts off these shapes. Integers would be constants of their graphs.
        self._all = self._own = torch.empty(0)
        self._cut_arguments: dict[str, Any] = {}

    def split_engines(self, transformer: Any) -> None:
        transformer._sp_plan = None
        for module in transformer.modules():
            if hasattr(module, "skip_sequence_parallel"):
                module.skip_sequence_parallel = True
        for layer, has_own_queries in self._split_blocks(transformer):
            kernel = getattr(layer, self._plan.kernel)
            setattr(layer, self._plan.kernel, _ExchangedKernel(kernel, self, has_own_queries))

    def split_trainers(self, transformer: nn.Module) -> None:
        for layer, has_own_queries in self._split_blocks(transformer):
            layer.forward = partial(_ExchangedSdpa(self, has_own_queries).run, layer.forward)

    def attend(self, kernel: Callable[..., Tensor], heads: tuple[Tensor, ...], has_own_queries: bool) -> Tensor:
        """`kernel` sees each token once, in its usual place, so no sum changes its order."""
        query, key, value = heads
        split = self._own.shape[0], self._all.shape[0]
        of_queries = split if has_own_queries else (0, 0)
        answer = kernel(self._by_head(query, *of_queries), self._by_head(key, *split), self._by_head(value, *split))
        return self._by_token(answer, query.shape[TOKENS], *of_queries)[:, :, : query.shape[HEADS]]

    def _by_head(self, heads: Tensor, own: int, total: int) -> Tensor:
        """Each rank sends what all ranks have, such as the text, and then its own tokens."""
        sent = heads.shape[TOKENS]
        if spare := -heads.shape[HEADS] % self._degree:
            heads = F.pad(heads, (0, 0, 0, spare))
        places = torch.arange(sent - own + total, device=heads.device)
        if total:
            places = places + (places - (sent - own)).clamp(min=0) // own * (sent - own)
        return all_to_all_4D(heads, HEADS, TOKENS, self._group).index_select(TOKENS, places)

    def _by_token(self, answer: Tensor, sent: int, own: int, total: int) -> Tensor:
        places = torch.arange(sent, device=answer.device)
        starts = torch.arange(self._degree, device=answer.device)[:, None] * own
        places = (places + starts * (places >= sent - own)).clamp(max=sent - own + total - 1)
        return all_to_all_4D(answer.index_select(TOKENS, places.flatten()), TOKENS, HEADS, self._group)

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


class _ExchangedSdpa(TorchFunctionMode):
    """diffusers' attention has no module to replace, and ends in this one function of PyTorch's."""

    def __init__(self, ulysses: Ulysses, has_own_queries: bool) -> None:
        super().__init__()
        self._ulysses, self._has_own_queries, self._has_attended = ulysses, has_own_queries, False

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_attended = False
        with self:
            result = forward(*args, **kwargs)
        if not self._has_attended:
            raise RuntimeError("exact mode with ulysses_degree needs PyTorch's attention; unset DIFFUSERS_ATTN_BACKEND")
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        self._has_attended = True
        options = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | (kwargs or {})
        given = tuple(options.pop(name).transpose(TOKENS, HEADS) for name in ("query", "key", "value"))

        def kernel(*heads: Tensor) -> Tensor:
            options["attn_mask"] = _for_all_keys(options.get("attn_mask"), heads[1].shape[TOKENS])
            query, key, value = (x.transpose(TOKENS, HEADS) for x in heads)
            return function(query, key, value, **options).transpose(TOKENS, HEADS)

        return self._ulysses.attend(kernel, given, self._has_own_queries).transpose(TOKENS, HEADS)
