"""Files of sound and video, which PyAV opens whatever their format."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import av

from omni_rollout.base.errors import InputError

FileBytes = bytes | bytearray | memoryview


@contextlib.contextmanager
def first_stream(file: FileBytes, kind: str, field: str) -> Iterator[Any]:
    """`kind` is `audio` or `video`."""
    try:
        # A playlist would otherwise make FFmpeg open the files and URLs that it names.
        with av.open(io.BytesIO(file), options={"protocol_whitelist": "none"}, metadata_errors="replace") as container:
            streams = [x for x in getattr(container.streams, kind) if x.codec_context is not None]
            if not streams:
                raise InputError(f"has no {kind} track that FFmpeg can decode", field)
            yield streams[0]
    except (av.FFmpegError, ValueError) as error:
        raise InputError(f"cannot be read as {kind}: {getattr(error, 'strerror', error)}", field) from None


def seconds_of(stream: Any) -> float:
    """From its packets, with nothing decoded. A file that was written to a pipe has no true length in its header."""
    packets = (x for x in stream.container.demux(stream) if x.size and not x.is_discard)
    start, end, summed = float("inf"), float("-inf"), 0
    for packet in packets:
        summed += packet.duration or 0
        if packet.pts is not None:
            start, end = min(start, packet.pts), max(end, packet.pts + (packet.duration or 0))
    return float(max(summed, end - start) * stream.time_base)
