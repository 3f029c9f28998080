"""Sound, from the forms that it arrives in as one channel of float32 at 16 kHz."""

import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import av
import numpy as np
import soxr

from omni_rollout.base.containers import FileBytes, first_stream, seconds_of
from omni_rollout.base.errors import InputError
from omni_rollout.base.media import as_array, check_count

SAMPLE_RATE = 16_000
MIN_SECONDS, MAX_SECONDS = 0.025, 600
"""The least is one window of a spectrogram."""
MAX_TOTAL_SECONDS = 3600
CODEC_PADDING_SECONDS = 0.25
"""Packets may last this much longer than the sound that they decode to."""
MIN_RATE, MAX_RATE, MAX_CHANNELS = 1000, 192_000, 8
MAX_AMPLITUDE = 2**16
"""Floats on the scale of 16-bit samples still pass. Far beyond it a spectrogram overflows."""
MP3_TAGS = (b"ID3", b"TAG", b"APETAGEX")
Clip = tuple[np.ndarray, int]


class UnreadClip:
    """Its length is known, and none of a file is decoded yet."""

    def __init__(self, source: Any, field: str) -> None:
        self.given, self.field = source, field
        self._file = source if isinstance(source, FileBytes) else None
        if self._file is None:
            waveform = source[0] if _has_rate(source) else source
            self._rate: int = source[1] if _has_rate(source) else SAMPLE_RATE
            self._samples = _from_array(waveform, field)
            _check_size(len(self._samples), self._samples.shape[1], self._rate, field)
            self.seconds = len(self._samples) / self._rate
            return
        with first_stream(self._file, "audio", field) as stream:
            self.seconds = seconds_of(stream)
        if self.seconds > MAX_SECONDS + CODEC_PADDING_SECONDS:
            raise _bad_length(self.seconds, field)

    def read(self) -> Clip:
        """One channel at 16 kHz."""
        return self._read(SAMPLE_RATE, lambda samples: samples.mean(axis=1, dtype=np.float32)), SAMPLE_RATE

    def read_channels(self, rate: int) -> np.ndarray:
        """Samples by channels. More than two are mixed into one."""
        return self._read(rate, lambda x: (x if x.shape[1] <= 2 else x.mean(1, keepdims=True)).astype(np.float32))

    def _read(self, wanted_rate: int, mixed: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        parts = []
        pieces = [(self._samples, self._rate)] if self._file is None else self._decode(self._file)
        # Files that were joined may differ in their rate and their channels.
        for rate, run in itertools.groupby(pieces, key=lambda piece: piece[1]):
            parts.append((_joined([mixed(self._checked(samples)) for samples, _ in run]), rate))
        seconds = sum(len(samples) / rate for samples, rate in parts)
        if not seconds:
            raise InputError("is empty", self.field)
        if not MIN_SECONDS <= seconds <= MAX_SECONDS:
            raise _bad_length(seconds, self.field)
        # Trainers resample with soxr, through librosa. FFmpeg's resampler would give the encoder other values.
        return _joined([x if rate == wanted_rate else soxr.resample(x, float(rate), wanted_rate) for x, rate in parts])

    def _checked(self, samples: np.ndarray) -> np.ndarray:
        if not np.abs(samples).max() <= MAX_AMPLITUDE:
            raise InputError(f"holds values that are not finite, or beyond {MAX_AMPLITUDE}", self.field)
        return samples

    def _decode(self, file: FileBytes) -> Iterator[Clip]:
        seconds = 0.0
        with first_stream(file, "audio", self.field) as stream:
            for frame in _as_floats(_frames(stream)):
                _check_format(frame.layout.nb_channels, frame.sample_rate, self.field)
                seconds += frame.samples / frame.sample_rate
                if seconds > self.seconds + CODEC_PADDING_SECONDS:
                    raise InputError(f"is damaged: it decodes to more than its {self.seconds:g} s", self.field)
                yield frame.to_ndarray().reshape(frame.samples, -1), frame.sample_rate


def open_audios(audio_data: Any) -> Sequence[UnreadClip]:
    """One clip or a list of them. Each is a waveform at 16 kHz, a (waveform, rate) pair, or a file's bytes."""
    if audio_data is None:
        return []
    is_list = isinstance(audio_data, list | tuple) and not _has_rate(audio_data)
    sources = audio_data if is_list and not any(isinstance(item, Real) for item in audio_data[:1]) else [audio_data]
    check_count(sources, "audio_data")
    clips = [UnreadClip(source, f"audio_data[{index}]") for index, source in enumerate(sources)]
    if (total := sum(clip.seconds for clip in clips)) > MAX_TOTAL_SECONDS:
        raise InputError(f"lasts {total:.0f} s in all, and the limit is {MAX_TOTAL_SECONDS} s", "audio_data")
    return clips


def read_audios(audio_data: Any) -> list[Clip]:
    return [clip.read() for clip in open_audios(audio_data)]


def sound_file(samples: np.ndarray, rate: int, container: str, codec: str) -> bytes:
    """Of float samples by one or two channels."""
    layout = "mono" if samples.shape[1] == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(
        np.ascontiguousarray(samples, np.float32).reshape(1, -1), format="flt", layout=layout
    )
    frame.sample_rate, file = rate, io.BytesIO()
    with av.open(file, "w", container) as output:
        stream: Any = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def flac_bytes(waveform: np.ndarray, rate: int) -> bytes:
    return sound_file(waveform.clip(-1, 1)[:, None], rate, "flac", "flac")


def _frames(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # Where two MP3 files were joined, their tags come as a packet.
            if not bytes(packet).startswith(MP3_TAGS):
                raise


def _as_floats(frames: Iterator[Any]) -> Iterator[Any]:
    for _, run in itertools.groupby(frames, key=lambda x: (x.format.name, x.layout.name, x.sample_rate)):
        to_floats = av.AudioResampler("flt")
        for frame in run:
            yield from to_floats.resample(frame)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    """One channel beside two is heard on both."""
    channels = max(piece.shape[1:] for piece in pieces)
    return np.concatenate([np.broadcast_to(piece, (len(piece), *channels)) for piece in pieces])


def _has_rate(clip: Any) -> bool:
    return isinstance(clip, list | tuple) and [isinstance(part, Real) for part in clip[:3]] == [False, True]


def _from_array(waveform: Any, field: str) -> np.ndarray:
    """Samples by channels, which may come on either axis."""
    if hasattr(waveform, "detach"):
        waveform = as_array(waveform)
    elif not isinstance(waveform, np.ndarray | list | tuple):
        kind = type(waveform).__name__
        raise InputError(f"must be a waveform, a (waveform, rate) pair or a file's bytes, not {kind}", field)
    try:
        array = waveform if isinstance(waveform, np.ndarray) else np.asarray(waveform, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"is not a waveform: {error}", field) from None
    if array.dtype == np.int16:
        array = array / 2**15
    if array.dtype.kind != "f" or array.ndim not in (1, 2):
        raise InputError(f"must be floats or int16 on one or two axes, not {array.dtype} of shape {array.shape}", field)
    return array[:, None] if array.ndim == 1 else array.T if len(array) < array.shape[1] else array


def _check_size(frames: int, channels: int, rate: float, field: str) -> None:
    if not frames * channels:
        raise InputError("is empty", field)
    _check_format(channels, rate, field)
    if not MIN_SECONDS <= frames / rate <= MAX_SECONDS:
        raise _bad_length(frames / rate, field)


def _check_format(channels: int, rate: float, field: str) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"has a rate of {rate}, outside {MIN_RATE} to {MAX_RATE} Hz", field)
    if channels > MAX_CHANNELS:
        raise InputError(f"has {channels} channels, and the limit is {MAX_CHANNELS}", field)


def _bad_length(seconds: float, field: str) -> InputError:
    return InputError(f"lasts {seconds:g} s, outside {MIN_SECONDS} to {MAX_SECONDS} s", field)
