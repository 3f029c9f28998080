"""A completion's text, and its stop strings."""

from collections.abc import Sequence
from typing import Any

from omni_rollout.tokens.progress import Progress
from omni_rollout.tokens.settings import TokenSettings

# Room for a character that is split between tokens, and for the space that decoding drops from a first token.
EDGE_TOKENS = 4


def completion_text(tokenizer: Any, progress: Progress, settings: TokenSettings, stop_ids: set[int]) -> str:
    """Without whatever stopped it, unless `include_stop_str_in_output` is set."""
    token_ids, stopped = progress.token_ids, progress.finish_reason == "stop"
    if stopped and token_ids and token_ids[-1] in stop_ids:
        return _decode(tokenizer, token_ids if settings.include_stop_str_in_output else token_ids[:-1], settings)
    text = _decode(tokenizer, token_ids, settings)
    if stopped:
        # It ends in the last token. Any earlier one came before min_tokens.
        before = len(_decode(tokenizer, token_ids[:-1], settings).rstrip("\ufffd"))
        places = [(text.find(stop, max(0, before + 1 - len(stop))), len(stop)) for stop in settings.stop]
        if found := [(start + length, start) for start, length in places if start >= 0]:
            return text[: min(found)[0 if settings.include_stop_str_in_output else 1]]
    return text


def seam_length(stops: Sequence[str]) -> int:
    """How many tokens a stop string can take up."""
    return max(len(stop.encode()) for stop in stops) + EDGE_TOKENS


def ends_in_stop(tokenizer: Any, token_ids: list[int], settings: TokenSettings) -> bool:
    """Whether the last token completes a stop string. The engine cannot see one that began in its prompt."""
    if len(token_ids) <= settings.min_tokens:
        return False
    tail = token_ids[-seam_length(settings.stop) :]
    text, before = _decode(tokenizer, tail, settings), len(_decode(tokenizer, tail[:-1], settings).rstrip("\ufffd"))
    return any(stop in text[max(0, before + 1 - len(stop)) :] for stop in settings.stop)


def _decode(tokenizer: Any, token_ids: list[int], settings: TokenSettings) -> str:
    return tokenizer.decode(token_ids, skip_special_tokens=settings.skip_special_tokens)
