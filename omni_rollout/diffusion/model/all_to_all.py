"""Ulysses' two exchanges. They are custom operators, since inductor fails on their indices when sizes are dynamic.

A rank's tokens are those that all ranks have, such as the text, and then its `own` share of the `total` others.
"""

import torch
from torch import Tensor
from torch.nn import functional as F
from vllm_omni.diffusion.distributed.comm import all_to_all_4D
from vllm_omni.diffusion.distributed.parallel_state import get_sp_group

TOKENS, HEADS = 1, 2
"""Axes of queries, keys and values."""


@torch.library.custom_op("omni_rollout::by_head", mutates_args=())
def by_head(heads: Tensor, own: int, total: int, degree: int) -> Tensor:
    """From all heads of a rank's tokens to all tokens of its heads."""
    common = heads.shape[TOKENS] - own
    if spare := -heads.shape[HEADS] % degree:
        heads = F.pad(heads, (0, 0, 0, spare))
    places = torch.arange(common + total, device=heads.device)
    if total:
        places = places + (places - common).clamp(min=0) // own * common
    return all_to_all_4D(heads, HEADS, TOKENS, get_sp_group().ulysses_group).index_select(TOKENS, places)


@torch.library.custom_op("omni_rollout::by_token", mutates_args=())
def by_token(answer: Tensor, sent: int, own: int, total: int, degree: int) -> Tensor:
    """The way back, to the `sent` tokens that the rank had. Heads that were padding come last."""
    places = torch.arange(sent, device=answer.device)
    starts = torch.arange(degree, device=answer.device)[:, None] * own
    places = (places + starts * (places >= sent - own)).clamp(max=sent - own + total - 1)
    return all_to_all_4D(answer.index_select(TOKENS, places.flatten()), TOKENS, HEADS, get_sp_group().ulysses_group)


@by_head.register_fake
def _by_head_shape(heads: Tensor, own: int, total: int, degree: int) -> Tensor:
    rows, sent, count, width = heads.shape
    return heads.new_empty(rows, sent - own + total, (count + degree - 1) // degree, width)


@by_token.register_fake
def _by_token_shape(answer: Tensor, sent: int, own: int, total: int, degree: int) -> Tensor:
    rows, _, count, width = answer.shape
    return answer.new_empty(rows, sent, count * degree, width)
