"""A token request's media, as the model's processor takes them. Arguments, chats and the replay check share this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, Field
from transformers.video_utils import VideoMetadata

from omni_rollout.api.request import Request
from omni_rollout.base.audio import UnreadClip, open_audios
from omni_rollout.base.errors import InputError
from omni_rollout.base.media import UnreadImage, as_array, channels_last, open_images
from omni_rollout.base.validation import as_dict, parse
from omni_rollout.base.video import LEAST_FRAMES, UnreadVideo, check_total_pixels, open_videos

MOST_OF_THE_UNIT_SCALE = 2
"""Floats that go beyond it are on the scale of 0 to 255. Resizing overshoots either scale a little."""


class FrameSampling(BaseModel, allow_inf_nan=False):
    """Of a video file, under the names that vLLM's `media_io_kwargs` has."""

    fps: float = Field(2.0, gt=0, le=1000)
    num_frames: int = Field(768, ge=LEAST_FRAMES)


@dataclass(frozen=True)
class UnreadMedia:
    images: Sequence[UnreadImage]
    videos: Sequence[UnreadVideo]
    clips: Sequence[UnreadClip]
    frame_rate: float
    options: dict[str, Any]


@dataclass(frozen=True)
class Media:
    items: dict[str, list[Any]]
    """Of each kind that the request has."""
    options: dict[str, Any]
    """The processor's, with the rate at which any video files were sampled."""


def read_media(
    request: Request, sampling: Mapping[str, Any] | None = None, check: Callable[[UnreadMedia], None] | None = None
) -> Media:
    """`check` may refuse them from their sizes, before anything is decoded."""
    options = as_dict(request.mm_processor_kwargs, "mm_processor_kwargs")
    images, videos = open_images(request.image_data), open_videos(request.video_data)
    clips, rate = open_audios(request.audio_data), 0.0
    if files := [video for video in videos if video.is_file]:
        # vLLM's way to say "no limit" is -1.
        given = {key: value for key, value in (sampling or {}).items() if value != -1}
        chosen = parse(FrameSampling, given | {key: options[key] for key in options.keys() & {"fps"}})
        rate = chosen.fps
        # Halving keeps Qwen3-Omni's patches a whole number of positions apart.
        while max(video.count(rate) for video in files) > chosen.num_frames:
            rate /= 2
        options |= {"fps": rate, "do_sample_frames": False}
    check_total_pixels(videos, rate)
    if check is not None:
        check(UnreadMedia(images, videos, clips, rate, options))
    rescales = options.get("do_rescale") is not False
    items: dict[str, list[Any]] = {
        "image": [_image(image, rescales) for image in images],
        "video": [_video(video, rate, rescales) for video in videos],
        "audio": [clip.read() for clip in clips],
    }
    return Media({kind: each for kind, each in items.items() if each}, options)


def describe(frames: Any, metadata: dict[str, Any]) -> VideoMetadata:
    known = {key: value for key, value in metadata.items() if key in VideoMetadata.__dataclass_fields__}
    return VideoMetadata(**{"total_num_frames": len(frames), **known})


def with_whole_metadata(video: Any) -> tuple[Any, dict[str, Any]]:
    """For a processor of vLLM's that demands it. What is missing is left to transformers' defaults."""
    frames, given = video if isinstance(video, tuple) else (video, {})
    known = {*VideoMetadata.__dataclass_fields__, "do_sample_frames"}
    return frames, {"total_num_frames": len(frames)} | {key: value for key, value in given.items() if key in known}


def _image(image: UnreadImage, rescales: bool) -> Any:
    if hasattr(image.source, "shape"):
        pixels = channels_last(image.source, image.field)
        if pixels.shape[2:] == (3,) and _are_the_processors(pixels, rescales, image.field):
            return torch.tensor(pixels).permute(2, 0, 1).contiguous()
    return image.read()


def _video(video: UnreadVideo, rate: float, rescales: bool) -> Any:
    if video.is_file:
        count = video.count(rate)
        timing = {"fps": rate, "duration": count / rate, "total_num_frames": count, "frames_indices": [*range(count)]}
        return video.read(rate), timing | {"do_sample_frames": False}
    frames = video.source
    if isinstance(frames, list | tuple) and all(hasattr(frame, "shape") for frame in frames):
        frames = np.stack([channels_last(frame, video.field) for frame in frames])
    is_rgb = getattr(frames, "ndim", 0) == 4 and channels_last(frames[0], video.field).shape[2] == 3
    pixels = as_array(frames) if is_rgb else np.empty(0, np.uint8)
    # Qwen's loader, which verl uses, gives whole numbers as floats. So those are dark, and not from 0 to 1.
    is_dark = pixels.dtype.kind == "f" and pixels.max() <= MOST_OF_THE_UNIT_SCALE and not (pixels % 1).any()
    if not (is_dark or _are_the_processors(pixels, rescales, video.field)):
        frames = video.read(rate)
    return frames if video.metadata is None else (frames, video.metadata)


def _are_the_processors(pixels: np.ndarray, rescales: bool, field: str) -> bool:
    """Whether a trainer would give it these floats as they are. Floats from 0 to 1 are a picture, and not yet that."""
    if pixels.dtype.kind != "f":
        return False
    if not -255 <= pixels.min() <= pixels.max() <= 2 * 255:
        raise InputError("has pixels that are not finite, or far outside [0, 255]", field)
    return bool(pixels.max() > MOST_OF_THE_UNIT_SCALE) or not rescales
