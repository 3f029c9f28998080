"""The distribution that sampling settings make of a model's logits, stated without vLLM."""

import math

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from omni_rollout.tokens.settings import TokenSettings


def sampled_log_probs(
    logits: Tensor, prompt: list[int], written: list[int], settings: TokenSettings, end_tokens: set[int]
) -> Tensor:
    """Row i of `logits` is what `written[i]` was drawn from. The steps are in the engine's order."""
    logits, chosen = logits.clone(), torch.tensor(written)[:, None]
    if settings.allowed_token_ids:
        logits += torch.full_like(logits[0], -math.inf).index_fill_(0, torch.tensor(settings.allowed_token_ids), 0)
    logits[:, settings.blocked_token_ids] = -math.inf
    logits[: settings.min_tokens, sorted(end_tokens | set(settings.stop_token_ids))] = -math.inf
    logits[:, list(settings.logit_bias)] += torch.tensor(list(settings.logit_bias.values()))
    _penalize(logits, prompt, written, settings)
    # Greedy output is scored at temperature 1, with nothing cut off.
    if settings.temperature > 0:
        logits /= settings.temperature
        if settings.min_p > 0:
            logits = MinPLogitsWarper(settings.min_p)(None, logits)
        if settings.top_k > 0:
            logits = TopKLogitsWarper(settings.top_k)(None, logits)
        if settings.top_p < 1:
            logits = TopPLogitsWarper(settings.top_p)(None, logits)
    return logits.log_softmax(-1).gather(1, chosen)[:, 0]


def _penalize(logits: Tensor, prompt: list[int], written: list[int], settings: TokenSettings) -> None:
    """Repetition counts the prompt too. Presence and frequency count only what was written."""
    if (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty) == (1, 0, 0):
        return
    counts, seen = torch.zeros(logits.shape[1]), torch.zeros(logits.shape[1], dtype=torch.bool)
    seen[prompt] = True
    for row, token in zip(logits, written, strict=True):
        row[seen] *= settings.repetition_penalty ** -row[seen].sign()
        row -= settings.frequency_penalty * counts + settings.presence_penalty * (counts > 0)
        counts[token] += 1
        seen[token] = True
