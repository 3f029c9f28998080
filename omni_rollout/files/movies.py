"""A video and its sound as one file that any player opens."""

import io
from fractions import Fraction

import av
from torch import Tensor

# Equal frames must give equal bytes. x264's threads, and the vector code of its rate control, each break that.
_REPRODUCIBLE = {"threads": "1", "x264-params": "cpu-independent=1"}


def mp4_bytes(frames: Tensor, frame_rate: float, audio: Tensor, sample_rate: int) -> bytes:
    """From uint8 TCHW, and float samples of one or two channels."""
    file, layout = io.BytesIO(), "mono" if len(audio) == 1 else "stereo"
    with av.open(file, "w", "mp4") as container:
        picture = container.add_stream("libx264", Fraction(frame_rate).limit_denominator(1001), _REPRODUCIBLE)
        picture.height, picture.width = frames.shape[2:]
        sound = container.add_stream("aac", sample_rate, layout=layout)
        for frame in frames:
            container.mux(picture.encode(av.VideoFrame.from_ndarray(frame.permute(1, 2, 0).contiguous().numpy())))
        samples = av.AudioFrame.from_ndarray(audio.float().clamp(-1, 1).contiguous().numpy(), "fltp", layout)
        samples.sample_rate, samples.pts = sample_rate, 0
        container.mux([*sound.encode(samples), *sound.encode(), *picture.encode()])
    return file.getvalue()
