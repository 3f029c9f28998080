"""An output's media by name, as verl-omni reads them after a1139ba. They are views of its other fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from omni_rollout.base.errors import EngineError
from omni_rollout.base.media import to_uint8

LATENT_LAYOUTS = {1: "L", 2: "LC", 3: "CHW", 4: "CTHW"}
PREVIEW = "preview"
"""The extra field that holds the pixels of an output whose `output_type` is `latent`."""


@dataclass(frozen=True)
class ArtifactSpec:
    modality: str
    representation: str
    layout: str
    sample_rate: int | None = None
    fps: float | None = None


@dataclass(frozen=True)
class Artifact:
    """`data` has one axis for each letter of `spec.layout`."""

    spec: ArtifactSpec
    data: Tensor
    context: str = ""

    def validate(self, *, context: str, name: str) -> None:
        """verl-omni calls it."""
        if self.data.ndim != len(self.spec.layout):
            raise EngineError(f"{context}: {name} has shape {tuple(self.data.shape)}, and not {self.spec.layout}")


def artifacts_of(output: Tensor, fields: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Artifact]:
    """The one that holds `output` comes first."""
    is_latent = settings.get("output_type") == "latent"
    pixels, latent = (fields.get(PREVIEW), output) if is_latent else (output, fields.get("latents_clean"))
    is_video = settings.get("num_frames", 1) > 1 or output.ndim == 4 or "audio_sample_rate" in fields
    kind, decoded, latents = "video" if is_video else "image", {}, {}
    if pixels is not None:
        spec = ArtifactSpec(kind, "decoded", "TCHW"[-pixels.ndim :], fps=settings["frame_rate"] if is_video else None)
        decoded[f"{kind}_preview"] = Artifact(spec, to_uint8(pixels))
    if "audio" in fields:
        decoded["audio"] = Artifact(
            ArtifactSpec("audio", "decoded", "CT", fields["audio_sample_rate"]), fields["audio"]
        )
    for modality, own in zip((kind, "audio"), () if latent is None else _streams(latent, fields), strict=False):
        layout = LATENT_LAYOUTS[own.ndim]
        if modality == "audio" and own.ndim == 3:
            layout = "CLT" if "latent_meta" in fields else "CTF"
        latents[f"{modality}_latent"] = Artifact(ArtifactSpec(modality, "latent", layout), own)
    return latents | decoded if is_latent else decoded | latents


def _streams(latent: Tensor, fields: Mapping[str, Any]) -> tuple[Tensor, ...]:
    if "video_latent" in fields:
        return fields["video_latent"], fields["audio_latent"]
    if "video_seq_len" in fields:
        return latent.tensor_split([int(fields["video_seq_len"]) + len(fields.get("condition_image_latents", ()))])
    if "latent_meta" not in fields:
        return (latent,)
    # MiniMax-H3: a row of the video has three times the values of one of the sound.
    video_rows, audio_rows = fields["latent_meta"][:2].tolist()
    video, audio = latent.tensor_split([len(latent) * 3 * video_rows // (3 * video_rows + audio_rows)])
    return video.view(video_rows, -1), audio.view(audio_rows, -1)
