"""Token ids, from the many shapes that they arrive in."""

import operator
from collections.abc import Mapping
from typing import Any

from omni_rollout.base.errors import InputError


def normalize_token_ids(token_ids: Any, field: str = "prompt_ids") -> list[int]:
    """A flat list of ints from a list, tuple, tensor, array, batch of one or tokenizer's output."""
    if isinstance(token_ids, Mapping):
        if "input_ids" not in token_ids:
            raise InputError("a tokenizer's output must hold 'input_ids'", field)
        token_ids = token_ids["input_ids"]
    flat = _as_list(getattr(token_ids, "input_ids", getattr(token_ids, "ids", token_ids)))
    if flat is None:
        raise InputError(f"must be a sequence of token ids, not {type(token_ids).__name__}", field)
    if flat and (row := _as_list(flat[0])) is not None:
        if len(flat) > 1:
            raise InputError(f"holds a batch of {len(flat)} prompts, and one call takes one", field)
        flat = row
    try:
        return [operator.index(token) for token in flat]
    except TypeError as error:
        raise InputError(f"token ids must be integers: {error}", field) from None


def drop_masked(token_ids: list[int], mask: Any) -> list[int]:
    """The tokens that an attention mask keeps."""
    if mask is None:
        return token_ids
    kept = normalize_token_ids(mask, "prompt_mask")
    if len(kept) != len(token_ids):
        raise InputError(f"has {len(kept)} entries for {len(token_ids)} tokens", "prompt_mask")
    return [token for token, keep in zip(token_ids, kept, strict=True) if keep]


def check_vocabulary(token_ids: list[int] | tuple[int, ...], vocabulary_size: int, field: str) -> None:
    if not token_ids:
        raise InputError("is empty", field)
    for token in (min(token_ids), max(token_ids)):
        if not 0 <= token < vocabulary_size:
            raise InputError(f"token id {token} is outside the vocabulary of {vocabulary_size}", field)


def _as_list(value: Any) -> list[Any] | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else None
