"""Sound, from the forms that it arrives in as one channel of float32 at 16 kHz."""

import io
from numbers import Real
from typing import Any

import numpy as np
import soundfile
import soxr

from omni_rollout.base.errors import InputError

SAMPLE_RATE = 16_000
MIN_SECONDS, MAX_SECONDS = 0.025, 600
"""The least is one window of a spectrogram."""
MIN_RATE, MAX_RATE, MAX_CHANNELS = 1000, 192_000, 8
MAX_AMPLITUDE = 2**16
"""Floats on the scale of 16-bit samples still pass. Far beyond it a spectrogram overflows."""
Clip = tuple[np.ndarray, int]


def read_audios(audio_data: Any) -> list[Clip]:
    """One clip or a list of them. Each is a waveform at 16 kHz, a (waveform, rate) pair, or a file's bytes."""
    if audio_data is None:
        return []
    is_list = isinstance(audio_data, list | tuple) and not _has_rate(audio_data)
    clips = audio_data if is_list and not any(isinstance(item, Real) for item in audio_data[:1]) else [audio_data]
    return [(_read_clip(clip, f"audio_data[{index}]"), SAMPLE_RATE) for index, clip in enumerate(clips)]


def flac_bytes(waveform: np.ndarray, rate: int) -> bytes:
    encoded = io.BytesIO()
    soundfile.write(encoded, waveform.clip(-1, 1), rate, format="FLAC")
    return encoded.getvalue()


def _has_rate(clip: Any) -> bool:
    return isinstance(clip, list | tuple) and [isinstance(part, Real) for part in clip[:3]] == [False, True]


def _read_clip(clip: Any, field: str) -> np.ndarray:
    if isinstance(clip, bytes | bytearray | memoryview):
        samples, rate = _decode(clip, field)
    else:
        waveform, rate = clip if _has_rate(clip) else (clip, SAMPLE_RATE)
        samples = _from_array(waveform, field)
    _check_size(len(samples), samples.shape[1], rate, field)
    if not np.abs(samples).max() <= MAX_AMPLITUDE:
        raise InputError(f"holds values that are not finite, or beyond {MAX_AMPLITUDE}", field)
    mono = samples.mean(axis=1, dtype=np.float32)
    return mono if rate == SAMPLE_RATE else soxr.resample(mono, float(rate), SAMPLE_RATE)


def _decode(encoded: bytes | bytearray | memoryview, field: str) -> Clip:
    try:
        with soundfile.SoundFile(io.BytesIO(encoded)) as file:
            # A small file can unpack to hours.
            _check_size(file.frames, file.channels, file.samplerate, field)
            return file.read(dtype="float32", always_2d=True), file.samplerate
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot be read as WAV, FLAC, MP3 or Ogg: {error.error_string}", field) from None


def _from_array(waveform: Any, field: str) -> np.ndarray:
    """Samples by channels, which may come on either axis."""
    if hasattr(waveform, "detach"):
        waveform = (waveform.float() if waveform.is_floating_point() else waveform).numpy(force=True)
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
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"has a rate of {rate}, outside {MIN_RATE} to {MAX_RATE} Hz", field)
    if channels > MAX_CHANNELS:
        raise InputError(f"has {channels} channels, and the limit is {MAX_CHANNELS}", field)
    if not MIN_SECONDS <= frames / rate <= MAX_SECONDS:
        raise InputError(f"lasts {frames / rate:g} s, outside {MIN_SECONDS} to {MAX_SECONDS} s", field)
