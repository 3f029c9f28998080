"""MiniMax-H3's settings, and the sizes that follow from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from omni_rollout.pipelines.shared.step_window import window_of_the_step
from omni_rollout.sampling.settings import Positive, SamplingSettings, Shift

FRAME_RATE, AUDIO_LATENT_RATE, AUDIO_CHANNELS = 24, 40, 2
AUDIO_ROW_WIDTH = 32
CHUNK_FRAMES, CHUNK_LATENTS = 17, 5
"""The VAE codes 17 n + 5 frames in 5 n + 2 latent frames."""
LAST_FRAMES, LAST_LATENTS = 5, 2
PIXEL_STRIDE, PATCH = 16, 2
MOST_FRAMES = 362
"""15 seconds, rounded up to whole chunks."""


class MiniMaxH3Settings(SamplingSettings):
    num_inference_steps: Annotated[int, Field(ge=3, le=1000)] = 50
    num_frames: Positive = 124
    task: Literal["t2va", "fl2va"] = "t2va"
    frame_indices: tuple[int, ...] = ()
    aspect_ratio: Annotated[str, Field(pattern=r"^[1-9]\d*:[1-9]\d*$")] | None = None
    video_flow_shift: Shift = 12.0
    audio_flow_shift: Shift = 3.0
    minimax_h3_token_id_native: bool = True
    """verl-omni's agent loop sends it to say that the ids have no chat template."""
    counts_last_sigma: bool = True
    """Whether the last sigma, 0, is one of `num_inference_steps`, as in diffusers."""
    two_schedules: bool = False
    """Give the sound its noise on its own schedule, and as much weight in a log-prob as the video has."""

    @classmethod
    def steps_for(cls, sigmas: Sequence[float], given: Mapping[str, Any]) -> int:
        return len(sigmas) if given.get("counts_last_sigma") is False else len(sigmas) + 1

    @property
    def step_count(self) -> int:
        return self.num_inference_steps - self.counts_last_sigma

    @property
    def returns_pairs(self) -> bool:
        return self.for_verl_omni or super().returns_pairs

    def own_window(self, steps: range, size: int) -> Sequence[int] | None:
        """verl-omni's trainer takes one timestep for a whole micro-batch."""
        return window_of_the_step(self, steps, size) if self.for_verl_omni else None

    @property
    def chunks(self) -> int:
        return max(1, math.ceil((self.num_frames - LAST_FRAMES) / CHUNK_FRAMES))

    @property
    def video_shape(self) -> tuple[int, int, int]:
        """The latent's frames, height and width."""
        return self.chunks * CHUNK_LATENTS + LAST_LATENTS, self.height // PIXEL_STRIDE, self.width // PIXEL_STRIDE

    @property
    def video_rows(self) -> int:
        return math.prod(self.video_shape) // PATCH**2

    @property
    def audio_frames(self) -> int:
        return round(self.num_frames / FRAME_RATE * AUDIO_LATENT_RATE)

    @property
    def audio_rows(self) -> int:
        return self.audio_frames * AUDIO_CHANNELS
