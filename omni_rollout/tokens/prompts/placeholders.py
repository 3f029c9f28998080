"""Where a prompt's media are among its tokens."""

from collections.abc import Sequence

from omni_rollout.base.errors import InputError


def find_runs(token_ids: Sequence[int], runs: Sequence[Sequence[int]]) -> list[int] | None:
    """The offset of each run, each after the one before. None if any is missing."""
    tokens, offsets, start = list(token_ids), [], 0
    for run in map(list, runs):
        places = range(start, len(tokens) - len(run) + 1)
        offset = next((at for at in places if tokens[at] == run[0] and tokens[at : at + len(run)] == run), None)
        if offset is None:
            return None
        offsets.append(offset)
        start = offset + len(run)
    return offsets


def expand_mask(mask: list[int], ranges: Sequence[tuple[int, int]], length: int) -> list[int]:
    """A mask on a prompt whose placeholders were one token each, on the `length` tokens that it became.

    `ranges` holds the offset and the length of each placeholder afterwards. Media are never a policy's to write.
    """
    expanded = list(mask)
    for offset, size in sorted(ranges):
        expanded[offset : offset + 1] = [0] * size
    if len(expanded) != length:
        message = "cannot be aligned, because this model's processor changes more than one token for each image"
        raise InputError(message, "return_assistant_tokens_mask")
    return expanded
