"""MiniMax-H3 from reference images, videos and sounds, on the second transformer of its checkpoint."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL.Image import Image, Resampling
from pydantic import Field
from torch import Tensor

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.families.minimax_h3 import conditions
from omni_rollout.pipelines.families.minimax_h3 import settings as sizes
from omni_rollout.pipelines.families.minimax_h3.family import MOST_ASPECT, MiniMaxH3
from omni_rollout.pipelines.families.minimax_h3.for_verl_omni import SHAPES, SOUNDS
from omni_rollout.pipelines.families.minimax_h3.sequence import Shape, reference_blocks, with_clocks
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Family, Prompt, with_mask
from omni_rollout.pipelines.shared.token_rows import id_tensor

MOST = {"image_data": 9, "video_data": 3, "audio_data": 3}
MOST_IN_ALL = 12
LEAST_VIDEO_FRAMES = sizes.CHUNK_FRAMES + sizes.LAST_FRAMES


class ReferenceSettings(sizes.MiniMaxH3Settings):
    task: Literal["ref2va"] = "ref2va"  # type: ignore[assignment]
    reference_image_short_edge: Annotated[int, Field(ge=32, multiple_of=32)] = 2048
    reference_video_short_edge: Annotated[int, Field(ge=32, multiple_of=32)] = 768


class MiniMaxH3FromReferences(MiniMaxH3):
    """The prompt names them in the order of their kind, as <Picture 1>, <Video 1> and <Audio 1>.

    A video's sound track counts among the sounds, before those that are given alone.
    """

    settings_class = ReferenceSettings
    image_counts = range(MOST["image_data"] + 1)
    needs_images = True

    @property
    def reference_sizes(self) -> dict[str, int]:
        return {
            "reference_image_short_edge": self.checkpoint.index.get("reference_image_short_edge", 2048),
            "reference_video_short_edge": self.short_side,
        }

    def defaults_for(self, images: Sequence[Image]) -> Mapping[str, Any]:
        return self.shifts | self.reference_sizes

    def check_settings(self, settings: Any) -> Any:
        for key, most in self.reference_sizes.items():
            if getattr(settings, key) > most:
                raise InputError(f"must be at most {most}, the checkpoint's own", key)
        return super().check_settings(settings)

    def read_settings(self, given: Mapping[str, Any], images: Sequence[Image] = ()) -> Any:
        """A reference does not set the canvas, as a keyframe does."""
        return super().read_settings(given)

    def recording_rates(self) -> tuple[float, int]:
        return sizes.FRAME_RATE, self.sample_rate

    def check_prompt(self, prompt: Prompt, settings: Any, prefix: str = "") -> Prompt:
        counts = dict(zip(MOST, map(len, (prompt.images, prompt.videos, prompt.sounds)), strict=True))
        for field, most in MOST.items():
            if counts[field] > most or sum(counts.values()) > MOST_IN_ALL:
                raise InputError(f"takes up to {most} references, and {MOST_IN_ALL} of all kinds", field)
        if not (prompt.images or prompt.videos):
            raise InputError("task=ref2va needs a reference image or video", "image_data")
        for field, sides in (
            *(("image_data", image.size) for image in prompt.images),
            *(("video_data", video.shape[1:3]) for video in prompt.videos),
        ):
            if max(sides) > MOST_ASPECT * min(sides):
                raise InputError(f"a reference must have proportions within {MOST_ASPECT}:1", field)
        if any(len(video) < LEAST_VIDEO_FRAMES for video in prompt.videos):
            raise InputError(f"a reference needs {LEAST_VIDEO_FRAMES} frames at {sizes.FRAME_RATE} fps", "video_data")
        if settings.frame_indices:
            raise InputError("is for keyframes, which task=ref2va does not take", "frame_indices")
        return Family.check_prompt(self, prompt, settings, prefix)

    def encoder_settings(self, settings: Any) -> Hashable:
        return settings.num_frames, settings.reference_image_short_edge, settings.reference_video_short_edge

    def model_settings(self, prompt: Prompt, settings: Any) -> Hashable:
        """A pass has one layout, which the references decide."""
        return super().model_settings(prompt, settings), *prompt.image_digests, *prompt.recording_digests

    def sequence_length(self, conditioning: Conditioning, settings: Any) -> int:
        return super().sequence_length(conditioning, settings) + len(conditioning.get(SOUNDS, ()))

    def encode(self, prompt: Prompt, settings: Any) -> Conditioning:
        from diffusers.modular_pipelines.minimax_h3.encoders import MiniMaxH3Ref2VATextEncoderStep

        references, step, encoder = (
            self._fitted(prompt, settings),
            MiniMaxH3Ref2VATextEncoderStep(),
            self.parts["text_encoder"],
        )
        vision, *counts = step._gather_vision_features(self.processor, references, sizes.FRAME_RATE)
        heading, tags = step._build_presentation(self.processor.tokenizer, "", references, *counts)
        ids = [*heading, *prompt.ids[MAIN]]
        vision["mm_token_type_ids"] = torch.tensor(self.processor.create_mm_token_type_ids([ids]))
        vision = {name: tensor.to(self.device) for name, tensor in vision.items()}
        states = encoder(
            id_tensor(self.device, ids), use_cache=False, output_hidden_states=True, **vision
        ).hidden_states
        pictures = [
            _whole_chunks(x.frames) if x.kind == "video" else np.array(x.image)[None]
            for x in references
            if x.kind != "audio"
        ]
        rows, picture_shapes = conditions.picture_rows(self.vae, pictures)
        sounds = [self._sound_rows(x.audio) for x in references if x.has_audio]
        return with_mask(
            states[conditions.READ_LAYER][0],
            prompt_token_tags=id_tensor(self.device, tags + [conditions.TEXT_TAG] * len(prompt.ids[MAIN]))[0],
            condition_image_latents=rows,
            **{SHAPES: torch.tensor(_shapes(references, picture_shapes, sounds), device=self.device)},
            **({SOUNDS: torch.cat(sounds)} if sounds else {}),
        )

    def layout(self, batch: Batch, row: int, settings: Any) -> dict[str, Tensor]:
        shapes = tuple(tuple(shape) for shape in batch[SHAPES][row].tolist() if shape[0])
        return _layout(batch.lengths[row], settings.video_shape, settings.audio_frames, shapes)

    def _fitted(self, prompt: Prompt, settings: Any) -> list[Any]:
        from diffusers.modular_pipelines.minimax_h3 import references as kinds
        from diffusers.modular_pipelines.minimax_h3.before_encoder import MiniMaxH3Ref2VASetupStep as Setup

        def image(given: Image) -> Any:
            scale = settings.reference_image_short_edge / min(given.size) / self.size_multiple
            width, height = (max(1, round(side * scale)) * self.size_multiple for side in given.size)
            return kinds.MiniMaxH3ImageReference(given.resize((width, height), Resampling.LANCZOS))

        def stereo(samples: np.ndarray) -> Tensor:
            kept = samples[: int(settings.num_frames / sizes.FRAME_RATE * self.sample_rate), :2]
            return torch.tensor(kept.T).expand(2, -1)

        def video(frames: np.ndarray, track: np.ndarray | None) -> Any:
            canvas = self.size_multiple, settings.reference_video_short_edge, self.most_pixels
            fitted = Setup._normalize_video_condition(
                frames, sizes.FRAME_RATE, settings.num_frames, *canvas, sizes.FRAME_RATE
            )
            return kinds.MiniMaxH3VideoReference(fitted, audio=None if track is None else stereo(track))

        videos = [video(frames, prompt.tracks.get(index)) for index, frames in enumerate(prompt.videos)]
        sounds = [kinds.MiniMaxH3AudioReference(stereo(samples), self.sample_rate) for samples in prompt.sounds]
        return [*map(image, prompt.images), *videos, *sounds]

    def _sound_rows(self, samples: Tensor) -> Tensor:
        vae = self.parts["audio_vae"]
        latents = vae.encode(samples.to(self.device)[:, None], return_dict=False)[0].mode().float().transpose(1, 2)
        return (
            (latents - latents.new_tensor(vae.config.latents_mean)) / latents.new_tensor(vae.config.latents_std)
        ).flatten(0, 1)


def _shapes(references: Sequence[Any], pictures: Sequence[Shape], sounds: Sequence[Tensor]) -> list[Shape]:
    """As `reference_blocks` reads them."""
    next_pictures, next_sounds = iter(pictures), iter(sounds)
    shapes: list[Shape] = []
    for reference in references:
        if reference.has_audio:
            shapes.append((len(next(next_sounds)), 0, int(reference.kind == "video")))
        if reference.kind != "audio":
            shapes.append(next(next_pictures))
    return shapes


def _whole_chunks(frames: np.ndarray) -> np.ndarray:
    return frames[: (len(frames) - sizes.LAST_FRAMES) // sizes.CHUNK_FRAMES * sizes.CHUNK_FRAMES + sizes.LAST_FRAMES]


@functools.lru_cache(256)
def _layout(text: int, video: tuple[int, int, int], audio: int, shapes: tuple[Shape, ...]) -> dict[str, Tensor]:
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3Ref2VAPrepareLayoutStep

    blocks = reference_blocks(shapes)
    with torch.device("cpu"), torch.inference_mode(False):
        *tensors, pictures, sounds = MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence(
            torch.full((text,), conditions.TEXT_TAG),
            [SimpleNamespace(kind=block["kind"], has_audio=bool(block.get("ref_audio_t"))) for block in blocks],
            [torch.empty(0, 0, *shape) for shape in shapes if shape[1]],
            [torch.empty(shape[0], 0) for shape in shapes if not shape[1]],
            *video,
            audio,
            (1, sizes.PATCH, sizes.PATCH),
            sizes.AUDIO_CHANNELS,
            conditions.AUDIO_TAG,
            conditions.VIDEO_TAG,
        )
        return with_clocks(tensors, pictures, sounds)
