"""A completion's text, and its stop strings."""

from collections.abc import Sequence
from typing import Any

from omni_rollout.tokens.generation.progress import Completion
from omni_rollout.tokens.settings import TokenSettings

# Room for a character that is split between tokens, and for the space that decoding drops from a first token.
EDGE_TOKENS = 4


def completion_text(tokenizer: Any, progress: Completion, settings: TokenSettings, stop_ids: set[int]) -> str:
    """Without whatever stopped it, unless `include_stop_str_in_output` is set."""
    token_ids, stopped = progress.token_ids, progress.finish_reason == "stop"
    if stopped and token_ids and token_ids[-1] in stop_ids:
        return _decode(tokenizer, token_ids if settings.include_stop_str_in_output else token_ids[:-1], settings)
    text, stops = _text_and_new_stops(tokenizer, token_ids, settings)
    return text[: min(stops)[0 if settings.include_stop_str_in_output else 1]] if stopped and stops else text


def seam_length(stops: Sequence[str]) -> int:
    """How many tokens a stop string can take up."""
    return max(len(stop.encode()) for stop in stops) + EDGE_TOKENS


def ends_in_stop(tokenizer: Any, token_ids: list[int], settings: TokenSettings) -> bool:
    """Whether the last token completes a stop string. The engine cannot see one that began in its prompt."""
    tail = token_ids[-seam_length(settings.stop) :]
    return len(token_ids) > settings.min_tokens and bool(_text_and_new_stops(tokenizer, tail, settings)[1])


def _text_and_new_stops(tokenizer: Any, token_ids: list[int], settings: TokenSettings) -> tuple[str, list[tuple]]:
    """(end, start) of each stop string that ends in the last token. An earlier one came before min_tokens."""
    text = _decode(tokenizer, token_ids, settings)
    before = len(_decode(tokenizer, token_ids[:-1], settings).rstrip("\ufffd")) if settings.stop else 0
    starts = {stop: text.find(stop, max(0, before + 1 - len(stop))) for stop in settings.stop}
    return text, [(start + len(stop), start) for stop, start in starts.items() if start >= 0]


def _decode(tokenizer: Any, token_ids: list[int], settings: TokenSettings) -> str:
    return tokenizer.decode(token_ids, skip_special_tokens=settings.skip_special_tokens)
