"""Text whose last rows are all equal, as padding is: keep one, and add log(count) to its attention score."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_rollout.base.upstream import patch

LENGTHS_TRIED = 32
"""In half precision log(count) is rounded, so a few more rows are kept where that gives a count that rounds well."""


class RepeatedRows:
    def __init__(self) -> None:
        self.bias: Tensor | None = None
        """For the keys of the text in the pass that is being made."""

    def install(self, owners: Iterable[Any]) -> None:
        """Each owner's `attn` is one of the engine's attention layers, whose keys begin with the text's."""
        for owner in owners:
            patch(owner, "attn", _WeightedAttention(owner.attn, self))

    def shorten(self, text: Tensor, distinct: int) -> Tensor:
        """Of a batch whose rows are equal from `distinct` on."""
        length, self.bias = text.shape[1], None
        if length <= distinct + LENGTHS_TRIED:
            return text
        kept = distinct + 1
        if text.dtype != torch.float32:
            logs = torch.tensor([math.log(length - distinct - more) for more in range(LENGTHS_TRIED)], device="cpu")
            kept += int((logs.to(text.dtype) - logs).abs().argmin())
        self.bias = F.pad(text.new_full((1,), math.log(length - kept + 1)), (kept - 1, 0))
        return text[:, :kept].contiguous()


class _WeightedAttention(nn.Module):
    def __init__(self, usual: nn.Module, rows: RepeatedRows) -> None:
        super().__init__()
        self.usual, self.rows = usual, rows

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        if (bias := self.rows.bias) is None:
            return self.usual(query, key, value, *rest)
        mask = F.pad(bias, (0, key.shape[1] - bias.shape[0])).view(1, 1, 1, -1)
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
