import av
import numpy as np
import pytest
import torch

from omni_rollout import load_rollouts
from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.files.folder import FolderWriter, Group, group_path
from omni_rollout.files.group import pack_group
from omni_rollout.files.prompts import PromptRow
from omni_rollout.http.wire import pack, unpack

PITCHES = (440, 1000)


def humming(rate=24_000):
    """A second of red, with another pitch in each ear."""
    audio = torch.sin(2 * torch.pi * torch.tensor(PITCHES)[:, None] * torch.arange(rate) / rate) / 2
    frames = torch.tensor([200, 0, 0], dtype=torch.uint8).view(3, 1, 1).expand(24, 3, 32, 64)
    return DiffusionOutput(
        frames, extra_fields={"audio": audio, "audio_sample_rate": rate}, settings={"frame_rate": 24}
    )


@pytest.mark.parametrize("rate", [24_000, 32_000, 48_000])
def test_a_sample_with_sound_is_stored_whole_and_as_a_movie_that_plays_it(tmp_path, rate):
    group = Group(0, PromptRow("a hum"), {}, unpack(*pack([humming(rate)])))
    with FolderWriter(tmp_path, {}) as writer:
        writer.write(group)
    assert load_rollouts(tmp_path)[0].samples[0].extra_fields["audio"].equal(humming(rate).extra_fields["audio"])
    assert pack_group(group) == pack_group(group)

    with av.open(group_path(tmp_path, 0) / "sample-000.mp4") as movie:
        decoded = list(movie.decode())
        assert (movie.streams.video[0].average_rate, movie.streams.audio[0].rate) == (24, rate)
    frames = np.stack([frame.to_ndarray(format="rgb24") for frame in decoded if isinstance(frame, av.VideoFrame)])
    sound = np.concatenate([frame.to_ndarray() for frame in decoded if isinstance(frame, av.AudioFrame)], axis=1)
    assert (frames.shape, frames.mean((0, 1, 2))) == ((24, 32, 64, 3), pytest.approx([200, 0, 0], abs=4))
    assert tuple(np.abs(np.fft.rfft(sound[:, :rate])).argmax(1)) == PITCHES
