"""Input videos, as arrays of 8-bit RGB frames."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers.video_utils import VideoMetadata

from omni_rollout.base.errors import InputError
from omni_rollout.base.media import read_images


def read_videos(video_data: Any) -> list[Any]:
    """One video or a list of them. Each is a stack or a list of frames, alone or in a (frames, metadata) pair."""
    if video_data is None:
        return []
    is_list = isinstance(video_data, list | tuple) and not _has_metadata(video_data)
    several = is_list and all(isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 4 for item in video_data)
    videos = video_data if several or getattr(video_data, "ndim", 0) == 5 else [video_data]
    return [_read_video(video, f"video_data[{index}]") for index, video in enumerate(videos)]


def describe(frames: Any, metadata: dict[str, Any]) -> VideoMetadata:
    known = {key: value for key, value in metadata.items() if key in VideoMetadata.__dataclass_fields__}
    return VideoMetadata(**{"total_num_frames": len(frames), **known})


def _has_metadata(video: Any) -> bool:
    return isinstance(video, list | tuple) and len(video) == 2 and isinstance(video[1], Mapping)


def _read_video(video: Any, field: str) -> Any:
    if _has_metadata(video):
        return _read_video(video[0], field), dict(video[1])
    if getattr(video, "ndim", 0) == 4 and all(video.shape) and "float" in str(video.dtype) and video.max() > 2:
        # Qwen's loader, which verl uses, gives floats from 0 to 255, a little beyond both after resizing.
        video = (video / 255).clip(0, 1)
    frames = read_images(video, field)
    if len({frame.size for frame in frames}) != 1:
        raise InputError("must have at least one frame, and all of one size", field)
    return np.stack([np.asarray(frame) for frame in frames])
