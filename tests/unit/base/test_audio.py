"""Sound in each form that it arrives in."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import InputError
from omni_rollout.base.audio import UnreadClip, read_audios
from tests.sounds import encoded, ffmpeg, sound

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
    "writing",
    ["-q:a 2 -f mp3", "-f flac", "-f wav", "-c:a libopus -f webm", "-c:a aac -f ipod FILE", "-ac 8 -f flac", "-f adts"],
)
def test_a_file_is_what_ffmpeg_decodes_even_from_a_pipe(writing):
    file = ffmpeg(encoded(sound(96_000), 16_000, "wav"), writing)
    rate, channels = 48_000 if "opus" in writing else 16_000, 8 if "-ac 8" in writing else 1
    theirs = np.frombuffer(ffmpeg(file, "-f f32le"), np.float32).reshape(-1, channels)
    [(ours, _)], [(expected, _)] = read_audios(file), read_audios((theirs, rate))
    # Releases of FFmpeg differ on whether they cut the padding of AAC's last frame.
    assert 96_000 <= len(expected) <= len(ours) < len(expected) + 1024
    np.testing.assert_allclose(ours[: len(expected)], expected, atol=1e-4)


def test_many_long_clips_are_refused_before_any_is_decoded(monkeypatch):
    monkeypatch.delattr(UnreadClip, "_decode")
    with pytest.raises(InputError, match="audio_data: lasts 9584 s in all"):
        read_audios([encoded(np.zeros(599_000), 1000, "flac")] * 16)
    with pytest.raises(InputError, match="audio_data: has 1000 items"):
        read_audios([CLIP] * 1000)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(encoded(CLIP, 16_000, "wav"))
    with pytest.raises(InputError, match="cannot be read as audio"):
        read_audios(b"ffconcat version 1.0\nfile a.wav\n")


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
        (b"no sound at all" * 9, "cannot be read as audio"),
        ("clip.wav", "not str"),
        (["a", "b"], "is not a waveform"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_clip_is_named(clip, message):
    with pytest.raises(InputError, match=rf"^audio_data\[1\]: .*{message}"):
        read_audios([CLIP, clip])


@pytest.mark.parametrize("second", ["-ar 16000", "-ar 16000 -ac 2", "-ar 16000 -write_id3v1 1 -metadata title=b"])
def test_mp3_files_that_were_joined_are_what_ffmpeg_decodes(second):
    parts = [
        ffmpeg(encoded(sound(16_000, seed), 16_000, "wav"), f"{own} -f mp3 FILE")
        for seed, own in enumerate((second, "-ar 16000"))
    ]
    [(ours, _)] = read_audios(joined := b"".join(parts))
    theirs = np.frombuffer(ffmpeg(joined, "-ar 16000 -ac 1 -rematrix_maxval 1 -f f32le"), np.float32)
    assert len(ours) == pytest.approx(len(theirs), abs=2) and len(ours) > 32_000
    assert np.abs(ours[-8000:] - theirs[-8000:]).mean() < 0.01
    assert np.abs(ours[:8000] - theirs[:8000]).mean() < 0.01


def test_joined_files_of_two_rates_each_keep_their_pitch():
    tone = encoded(np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000) / 2, 16_000, "wav")
    [(ours, _)] = read_audios(b"".join(ffmpeg(tone, f"-ar {rate} -f mp3 FILE") for rate in (44_100, 16_000)))
    assert [np.abs(np.fft.rfft(half, 16_000)).argmax() for half in (ours[:15_000], ours[-15_000:])] == [440, 440]
