"""Made-up sound."""

import io

import numpy as np
import soundfile


def sound(samples, seed=0):
    """A rising tone in noise."""
    random, seconds = np.random.default_rng(seed), np.arange(samples) / 16_000
    tone = np.sin(2 * np.pi * random.uniform(200, 2000) * seconds * (1 + seconds / 4))
    return (0.4 * tone + 0.02 * random.standard_normal(samples)).astype(np.float32)


def encoded(samples, rate, kind, subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()
