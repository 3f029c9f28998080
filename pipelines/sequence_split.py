"""Where a transformer's tokens can be dealt out over ranks, in diffusers' module and in vllm-omni's alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Cut = Callable[[Tensor, int], Tensor]
"""This rank's tokens along an axis. What a longer tensor has before the tokens, such as the text's, stays whole."""


@dataclass(frozen=True)
class SequenceSplit:
    blocks: tuple[str, ...]
    """The lists of blocks, in the order in which they run."""
    stream: str
    """A block's argument that has the tokens, along its last axis but one."""
    place: int | None
    """Of the tokens in a block's result, if that is a tuple."""
    attention: tuple[str, ...]
    """A block's layers whose keys are the tokens, or end with them."""
    for_each_token: Callable[[Mapping[str, Any], Cut], dict[str, Any]]
    """Of a block's other arguments, the ones that have a value for each token, cut."""
    whole_queries: tuple[str, ...] = ()
    """Those of `attention` whose queries are not the tokens."""
    kernel: str = "attn"
    """Under this name, each of the engine's attention layers has the module that takes queries, keys and values."""
