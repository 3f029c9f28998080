"""One prompt's samples, and the files that hold them."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.api.token_output import TokenOutput
from omni_rollout.base.audio import flac_bytes, read_audios
from omni_rollout.base.errors import InputError
from omni_rollout.base.media import to_image, to_uint8
from omni_rollout.files.codec import Packer, Unpacker, json_bytes
from omni_rollout.files.movies import mp4_bytes
from omni_rollout.files.rows import PromptRow

RECORD = "group.json"
_SAMPLE_FIELDS = ("log_probs", "stop_reason", "num_preempted", "extra_fields", "request_id", "settings")


@dataclass
class Group:
    """One prompt's row, the request that was sent for it, and its samples."""

    index: int
    row: PromptRow
    request: dict[str, Any]
    """The keyword arguments that were sent to `generate`."""
    samples: list[DiffusionOutput] | list[TokenOutput]
    gaps: list[list[float]] | None = None
    """For each sample, the replay gap of each recorded step or token."""
    checks: list[dict[str, Any]] | None = None
    """For each sample, the replay's `cause`, `same_weights` and largest `velocity_error`."""
    media_digest: str | None = None
    """Of the row's images, clips and videos, by which a command knows that they have not changed."""


def pack_group(group: Group) -> dict[str, bytes]:
    """The group's files by name. Equal groups give equal bytes."""
    if not group.samples:
        raise InputError("a group needs at least one sample", "samples")
    if group.gaps is not None and len(group.gaps) != len(group.samples):
        raise InputError(f"has {len(group.gaps)} lists for {len(group.samples)} samples", "gaps")
    packer = Packer()
    record = {
        "index": group.index,
        "row": packer.encode(
            {name: x for name, x in vars(group.row).items() if x or name not in ("audios", "videos")}, "row"
        ),
        "request": packer.encode(group.request, "request"),
        "samples": [_pack_sample(packer, group.samples[number], number) for number in range(len(group.samples))],
        "gaps": packer.encode(group.gaps, "gaps"),
        **({"checks": packer.encode(group.checks, "checks")} if group.checks else {}),
        **({"media_digest": group.media_digest} if group.media_digest else {}),
    }
    # For listening. The request holds the exact samples.
    for number, clip in enumerate(read_audios(group.request.get("audio_data"))):
        packer.add_file(f"clip-{number:03d}.flac", flac_bytes(*clip))
    return packer.files() | {RECORD: json_bytes(record | {"sha256": packer.checksums()})}


def _pack_sample(packer: Packer, sample: DiffusionOutput | TokenOutput, number: int) -> dict[str, Any]:
    field = f"samples[{number}]"
    if sample.stop_reason == "aborted":
        # Once stored, the group would count as done and never be sampled again.
        raise InputError(f"is {sample.stop_reason}, and only completed samples are stored", field)
    record = packer.encode({name: getattr(sample, name) for name in _SAMPLE_FIELDS}, field)
    if isinstance(sample, TokenOutput):
        if sample.routed_experts is not None:
            record["routed_experts"] = packer.encode(sample.routed_experts, field)
        return record | {"kind": "tokens", "output": packer.encode(sample.token_ids, field), "picture": None}

    output, name = sample.diffusion_output, f"sample-{number:03d}"
    pixels = _viewable(sample)
    if pixels is None:
        return record | {"kind": "latent", "output": packer.encode(output, field), "picture": None}
    if pixels.ndim == 3:
        picture = packer.add_image(f"{name}.png", to_image(pixels))
        stored = {"$pixels": picture} if output.dtype == torch.uint8 else packer.encode(output, field)
        return record | {"kind": "image", "output": stored, "picture": picture}
    # WebP is for watching. It is lossy and merges equal frames, so the tensor is kept too.
    first, *rest = map(to_image, pixels)
    frame_rate, fields = sample.settings.get("frame_rate") or 24, sample.extra_fields
    if fields.keys() >= {"audio", "audio_sample_rate"}:
        movie = mp4_bytes(pixels, frame_rate, fields["audio"], fields["audio_sample_rate"])
        record["movie"] = packer.add_file(f"{name}.mp4", movie)
    duration = max(1, round(1000 / frame_rate))
    picture = packer.add_image(f"{name}.webp", first, save_all=True, append_images=rest, duration=duration, quality=90)
    return record | {"kind": "video", "output": packer.encode(output, field), "picture": picture}


def _viewable(sample: DiffusionOutput) -> torch.Tensor | None:
    """The output as uint8 CHW or TCHW, or None if it is not pixels."""
    output = sample.diffusion_output
    if output.ndim not in (3, 4) or output.shape[-3] not in (1, 3, 4) or not output.numel():
        return None
    are_pixels = output.dtype == torch.uint8 or sample.settings.get("output_type") in ("image", "both")
    return to_uint8(output) if are_pixels else None


@contextlib.contextmanager
def open_group(folder: Path) -> Iterator[tuple[dict[str, Any], Unpacker]]:
    """A stored group's record and the means to decode its parts. Whatever fails inside is reported as damage."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        if record["index"] != int(folder.name):
            raise ValueError(f"it holds group {record['index']}")
        yield record, Unpacker(folder, record["sha256"])
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError) as error:
        cause = f"{RECORD} is malformed: {error!r}" if type(error) not in (ValueError, FileNotFoundError) else error
        message = f"is damaged ({cause}); delete this group's folder and run the same command to make it again"
        raise InputError(message, str(folder)) from None


def record_with_gaps(folder: Path, gaps: list[list[float]], checks: list[dict[str, Any]] | None) -> bytes:
    with open_group(folder) as (record, _):
        return json_bytes(record | Packer().encode({"gaps": gaps, "checks": checks}, "gaps"))


def load_group(folder: Path) -> Group:
    with open_group(folder) as (record, unpacker):
        samples: list[Any] = []
        for sample in record["samples"]:
            output_type = TokenOutput if sample["kind"] == "tokens" else DiffusionOutput
            fields = {name: unpacker.decode(sample[name]) for name in _SAMPLE_FIELDS}
            fields |= {name: unpacker.decode(sample[name]) for name in sample.keys() & {"routed_experts"}}
            samples.append(output_type(unpacker.decode(sample["output"]), **fields))
        row, request, gaps = (unpacker.decode(record[name]) for name in ("row", "request", "gaps"))
        checks = unpacker.decode(record.get("checks"))
        return Group(record["index"], PromptRow(**row), request, samples, gaps, checks, record.get("media_digest"))
