"""Made-up sound, and the ffmpeg program as an oracle."""

import io
import subprocess
import tempfile
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import soundfile


def sound(samples, seed=0):
    """A rising tone in noise."""
    random, seconds = np.random.default_rng(seed), np.arange(samples) / 16_000
    tone = np.sin(2 * np.pi * random.uniform(200, 2000) * seconds * (1 + seconds / 4))
    return (0.4 * tone + 0.02 * random.standard_normal(samples)).astype(np.float32)


def ffmpeg(file, writing, reading=""):
    """It writes to a pipe, unless `writing` ends in FILE."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in"), Path(folder, "out")
        source.write_bytes(file)
        out = [*writing.split()[:-1], target] if writing.endswith("FILE") else [*writing.split(), "-"]
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *reading.split(), "-i", source, *out]
        return subprocess.check_output(command) or target.read_bytes()


def movie(frames, rate, writing="-c:v libx264rgb -qp 0 -f mp4 FILE"):
    reading = f"-f rawvideo -pix_fmt rgb24 -s {frames.shape[2]}x{frames.shape[1]} -r {rate}"
    return ffmpeg(frames.tobytes(), writing, reading)


def encoded(samples, rate, kind, subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()
