"""Sound in each form that it arrives in."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import InputError
from omni_rollout.base.audio import read_audios
from tests.sounds import encoded, sound

CLIP = sound(8000)


def tone(rate, hertz=440):
    return np.sin(2 * np.pi * hertz * np.arange(rate) / rate) / 2


def test_a_waveform_at_16_khz_is_not_touched():
    stereo = np.stack([CLIP, CLIP])
    for form in (CLIP, CLIP.tolist(), torch.from_numpy(CLIP), CLIP.astype(float), CLIP[None], stereo, stereo.T):
        for data in (form, [form], (form, 16_000), [(form, 16_000)], [[form, np.float32(16_000)]]):
            [(waveform, rate)] = read_audios(data)
            assert (waveform.dtype, rate) == (np.float32, 16_000)
            assert np.array_equal(waveform, CLIP)
    assert len(read_audios([CLIP, CLIP])) == len(read_audios((CLIP, CLIP))) == 2
    assert read_audios([]) == read_audios(None) == []
    assert read_audios(np.full(400, -16384, np.int16))[0][0].tolist() == [-0.5] * 400


@given(st.integers(4000, 192_000), st.integers(50, 1500), st.integers(1, 8))
def test_any_rate_keeps_a_tones_pitch_length_and_loudness(rate, hertz, channels):
    samples = np.zeros((rate, channels))
    samples[:, 0] = channels * tone(rate, hertz)
    [(waveform, _)] = read_audios((samples, rate))
    assert len(waveform) == 16_000
    assert np.abs(waveform - tone(16_000, hertz))[800:-800].max() < 1e-3


@pytest.mark.parametrize(
    ("kind", "subtype"), [("wav", "PCM_16"), ("wav", "PCM_U8"), ("wav", "FLOAT"), ("flac", "PCM_24"), ("mp3", None)]
)
@pytest.mark.parametrize("loudness", [0, 1])
def test_files(kind, subtype, loudness):
    file = encoded(loudness * tone(44_100)[:, None].repeat(2, 1), 44_100, kind, subtype)
    [(waveform, _)] = read_audios(file)
    assert np.abs(waveform - loudness * tone(16_000))[800:-800].max() < 0.02


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        (CLIP[:0], "is empty"),
        ([], "is empty"),
        (encoded(CLIP[:0], 8000, "wav"), "is empty"),
        (CLIP[:100], r"lasts 0\.00625 s"),
        (np.append(CLIP, np.nan), "not finite"),
        (CLIP * 1e30, "beyond 65536"),
        (encoded(np.zeros(601_000), 1000, "flac"), "lasts 601 s, outside 0.025 to 600 s"),
        ((CLIP, 0), "rate of 0"),
        ((CLIP, float("nan")), "rate of nan"),
        (np.zeros((9, 8000)), "9 channels"),
        (np.zeros((1, 2, 8000)), "one or two axes"),
        (np.zeros(8000, np.uint8), "not uint8"),
        (b"", "cannot be read"),
        (b"no sound at all" * 9, "cannot be read as WAV, FLAC, MP3"),
        ("clip.wav", "not str"),
        (["a", "b"], "is not a waveform"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_clip_is_named(clip, message):
    with pytest.raises(InputError, match=rf"^audio_data\[1\]: .*{message}"):
        read_audios([CLIP, clip])
