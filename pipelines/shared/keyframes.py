"""Input images that are a video's first frame, its last, or both."""

from collections.abc import Sequence

from PIL.Image import Image

from omni_rollout.base.errors import InputError

FIRST, LAST, BOTH = (0,), (-1,), (0, -1)


def usual_indices(images: Sequence[Image]) -> tuple[int, ...]:
    return BOTH[: len(images)]


def check_indices(indices: tuple[int, ...], images: Sequence[Image], allowed: Sequence[tuple[int, ...]]) -> None:
    if len(indices) != len(images):
        raise InputError(f"names {len(indices)} frame(s), and image_data has {len(images)} image(s)", "frame_indices")
    if indices and indices not in allowed:
        choices = " or ".join(str(list(choice)) for choice in allowed)
        raise InputError(f"must be {choices}, not {list(indices)}", "frame_indices")
