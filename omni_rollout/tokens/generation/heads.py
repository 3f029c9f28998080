"""The likeliest tokens at each position, which verl's trainer reads as `response_topk_*`."""

import math
from typing import Any

import numpy as np

from omni_rollout.tokens.generation.progress import Completion


def with_heads(earlier: Completion, flat: Any, count: int, size: int) -> dict[str, Any]:
    """The changes to a completion that gains `count` tokens. vLLM lists the sampled token, and then `size` by rank."""
    ids, log_probs = list(earlier.head_ids), list(earlier.head_log_probs)
    if count:
        for start in flat.start_indices[:count]:
            head = slice(start + 1, start + 1 + size)
            ids += flat.token_ids[head]
            log_probs += [None if value == -math.inf else value for value in flat.logprobs[head]]
    return {"head_ids": ids, "head_log_probs": log_probs}


def head_fields(sample: Completion, size: int, vocabulary_size: int) -> dict[str, Any]:
    values = [-math.inf if value is None else value for value in sample.head_log_probs]
    log_probs = np.array(values, np.float32).reshape(-1, size)
    return {
        "response_topk_ids": np.array(sample.head_ids, np.int32).reshape(-1, size),
        "response_topk_log_probs": log_probs,
        # A token that cannot be drawn proves that none outside the head can.
        "response_support_complete": np.isneginf(log_probs).any(1) | (size == vocabulary_size),
    }
