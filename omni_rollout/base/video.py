"""Input videos, from frames or from a file that is sampled at a fixed rate."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from omni_rollout.base.audio import MAX_TOTAL_SECONDS, UnreadClip
from omni_rollout.base.containers import FileBytes, first_stream, seconds_of
from omni_rollout.base.errors import InputError
from omni_rollout.base.media import UnreadImage, check_count, check_size

MAX_TOTAL_PIXELS = 2**31
"""Of the frames that are kept."""
LEAST_FRAMES = 2
"""Video encoders take frames in pairs."""
EARLY_SECONDS = 1e-3
"""Containers round a frame's time, some to a millisecond."""


class UnreadVideo:
    """Its size and its length are known, and none of it is decoded yet."""

    def __init__(self, source: Any, field: str) -> None:
        self.given, self.field, self.seconds = source, field, 0.0
        self.source: Any = source[0] if _has_metadata(source) else source
        self.metadata: dict[str, Any] | None = dict(source[1]) if _has_metadata(source) else None
        self.is_file = isinstance(self.source, FileBytes)
        if self.is_file:
            with first_stream(self.source, "video", field) as stream:
                self.width, self.height, self.seconds = stream.width, stream.height, seconds_of(stream)
            check_size(self.width, self.height, field)
            return
        is_stack = isinstance(self.source, list | tuple) or getattr(self.source, "ndim", 0) == 4
        frames = self.source if is_stack else [self.source]
        self._frames = [UnreadImage(frame, f"{field}[{index}]") for index, frame in enumerate(frames)]
        if len({(frame.width, frame.height) for frame in self._frames}) != 1:
            raise InputError("must have at least one frame, and all of one size", field)
        self.width, self.height = self._frames[0].width, self._frames[0].height

    def count(self, rate: float) -> int:
        """How many frames `read` gives."""
        if not self.is_file:
            return len(self._frames)
        return max(LEAST_FRAMES, math.ceil((self.seconds - EARLY_SECONDS) * rate))

    def read(self, rate: float) -> np.ndarray:
        """Upright 8-bit RGB, as THWC. A file gives the frame that is showing at each 1 / `rate` seconds."""
        frames = self._sampled(rate) if self.is_file else (np.asarray(frame.read()) for frame in self._frames)
        first = next(frames)
        video = np.empty((self.count(rate), *first.shape), np.uint8)
        video[0] = first
        for index, frame in enumerate(frames, 1):
            if frame.shape != first.shape:
                raise InputError("must have frames that are all of one size", self.field)
            video[index] = frame
        return video

    def sound_track(self) -> UnreadClip | None:
        if not self.is_file:
            return None
        with first_stream(self.source, "video", self.field) as stream:
            has_sound = bool(stream.container.streams.audio)
        return UnreadClip(self.source, self.field) if has_sound else None

    def _sampled(self, rate: float) -> Iterator[np.ndarray]:
        count, taken, showing, start = self.count(rate), 0, None, None
        with first_stream(self.source, "video", self.field) as stream:
            for index, frame in enumerate(stream.container.decode(stream)):
                # A bare H.264 stream has a rate, and no times.
                time = index / stream.guessed_rate if frame.time is None else frame.time
                start = time if start is None else start
                while taken < count and time - start > taken / rate + EARLY_SECONDS:
                    yield self._pixels(showing)
                    taken += 1
                if taken == count:
                    return
                showing = frame
        if showing is None:
            raise InputError("has no frames", self.field)
        yield from [self._pixels(showing)] * (count - taken)

    def _pixels(self, frame: Any) -> np.ndarray:
        pixels = frame.to_ndarray(format="rgb24", width=self.width, height=self.height)
        return np.rot90(pixels, round(frame.rotation / 90))


def open_videos(video_data: Any) -> Sequence[UnreadVideo]:
    """One video or a list of them. Each is a file's bytes, or frames, alone or in a (frames, metadata) pair."""
    if video_data is None:
        return []
    is_list = isinstance(video_data, list | tuple) and not _has_metadata(video_data)
    several = (is_list and all(map(_is_video, video_data))) or getattr(video_data, "ndim", 0) == 5
    check_count(sources := video_data if several else [video_data], "video_data")
    videos = [UnreadVideo(source, f"video_data[{index}]") for index, source in enumerate(sources)]
    if (total := sum(video.seconds for video in videos)) > MAX_TOTAL_SECONDS:
        raise InputError(f"lasts {total:.0f} s in all, and the limit is {MAX_TOTAL_SECONDS} s", "video_data")
    return videos


def check_total_pixels(videos: Sequence[UnreadVideo], rate: float) -> None:
    if (total := sum(video.count(rate) * video.width * video.height for video in videos)) > MAX_TOTAL_PIXELS:
        raise InputError(f"has {total} pixels in its frames, and the limit is {MAX_TOTAL_PIXELS}", "video_data")


def _has_metadata(video: Any) -> bool:
    return isinstance(video, list | tuple) and len(video) == 2 and isinstance(video[1], Mapping)


def _is_video(item: Any) -> bool:
    """As against one frame, which may be an image file."""
    if not isinstance(item, FileBytes):
        return isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 4
    try:
        return bool(getattr(UnreadImage(item, "video_data").source, "is_animated", False))
    except InputError:
        return True
