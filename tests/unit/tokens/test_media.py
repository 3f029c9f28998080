"""What the processor gets of a request's pictures."""

import numpy as np
import pytest
import torch
from PIL import Image

from omni_rollout import InputError
from omni_rollout.api.request import Request
from omni_rollout.base.media import png_bytes
from omni_rollout.base.video import UnreadVideo
from omni_rollout.tokens.prompts.media import read_media
from tests.sounds import encoded, ffmpeg, movie, sound

FRAMES = np.random.default_rng(0).integers(0, 256, (120, 16, 32, 3), dtype=np.uint8)
AS_VERL_SENDS = torch.from_numpy(FRAMES[:2]).permute(0, 3, 1, 2).float()


def videos(video_data, **options):
    return read_media(Request(video_data=video_data, mm_processor_kwargs=options)).items["video"]


def test_frames_in_every_form():
    frames, files = FRAMES[:2], [png_bytes(Image.fromarray(frame)) for frame in FRAMES[:2]]
    for form in (frames, [frames], list(frames), [list(frames)], frames[None], AS_VERL_SENDS / 255, files):
        [video] = videos(form)
        assert np.array_equal(video, frames)
    [(video, metadata)] = videos((frames, {"fps": 2}))
    assert np.array_equal(video, frames) and metadata == {"fps": 2}


def test_a_trainers_floats_reach_the_processor_as_they_are():
    for floats, options in [
        (AS_VERL_SENDS + 0.3, {}),
        (AS_VERL_SENDS % 2, {}),
        (AS_VERL_SENDS / 255, {"do_rescale": False}),
    ]:
        assert videos([floats], **options)[0] is floats
    [image] = read_media(Request(image_data=AS_VERL_SENDS[0] + 0.3)).items["image"]
    assert image.equal(AS_VERL_SENDS[0] + 0.3)


@pytest.mark.parametrize(
    "writing",
    [
        "-c:v libx264rgb -qp 0 -f mp4 FILE",
        "-c:v libx264 -pix_fmt yuv444p -f mp4 FILE",
        "-c:v libx264rgb -qp 0 -f matroska",
        "-c:v libx264rgb -qp 0 -f h264",
        "-c:v libvpx-vp9 -pix_fmt yuv444p -f webm",
        "-c:v libx264 -pix_fmt yuv444p -f mpegts",
    ],
)
def test_a_file_gives_the_frames_that_ffmpeg_shows_twice_a_second(writing):
    file = movie(FRAMES, 30, writing)
    shown = np.frombuffer(ffmpeg(file, "-f rawvideo -pix_fmt rgb24"), np.uint8).reshape(FRAMES.shape)
    media = read_media(Request(video_data=file))
    [(frames, metadata)] = media.items["video"]
    assert (len(frames), metadata["fps"], media.options["fps"]) == (8, 2, 2)
    assert np.abs(frames.astype(int) - shown[::15]).max() <= 2


def test_a_phones_video_is_upright_and_a_long_one_is_sampled_more_slowly():
    file = ffmpeg(movie(FRAMES, 30), "-c copy -f mp4 FILE", "-display_rotation 90")
    shown = np.frombuffer(ffmpeg(file, "-f rawvideo -pix_fmt rgb24"), np.uint8).reshape(120, 32, 16, 3)
    media = read_media(Request(video_data=[file]), {"num_frames": 5})
    assert np.array_equal(media.items["video"][0][0], shown[::30])
    assert media.options["fps"] == 1
    assert np.array_equal(videos(file, fps=5)[0][0], shown[::6])


def test_a_video_is_refused_by_name_before_it_is_decoded(monkeypatch):
    large = movie(np.zeros((2, 2048, 2048, 3), np.uint8), "1/150")
    monkeypatch.delattr(UnreadVideo, "read")
    for message, bad in [
        ("all of one size", [FRAMES[0], FRAMES[1, :4]]),
        ("at least one frame", [[]]),
        ("not str", "clip.mp4"),
        ("has no video track", encoded(sound(8000), 16_000, "wav")),
        ("cannot be read as video", movie(FRAMES, 30)[:500]),
        ("not finite", AS_VERL_SENDS * torch.nan),
        ("pixels in its frames", large),
    ]:
        with pytest.raises(InputError, match=f"video_data.*{message}"):
            videos(bad)
