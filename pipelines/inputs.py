"""What a family is given: a prompt, its encoding, and the rows of a forward pass."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from omni_rollout.sampling.noise import key_of

Conditioning = dict[str, Tensor]
"""An encoded prompt, under the names that a trainer gets. `prompt_embeds` and its mask are always there."""

MAIN = "prompt_ids"


@dataclass(frozen=True)
class Prompt:
    """A request's token ids and media, checked and decoded."""

    ids: Mapping[str, tuple[int, ...]]
    """Token ids under MAIN, and under each key of `extra_prompt_ids`."""
    images: Sequence[Image] = ()
    truncated: bool = False
    videos: Sequence[np.ndarray] = ()
    sounds: Sequence[np.ndarray] = ()
    """THWC frames, and samples by channels, at the family's `recording_rates`."""
    tracks: Mapping[int, np.ndarray] = field(default_factory=dict)
    """The sound of each video that has one, by the video's index."""

    @cached_property
    def image_digests(self) -> list[tuple[tuple[int, int], bytes]]:
        """The size and a hash of each image."""
        return [(image.size, hashlib.blake2b(image.tobytes()).digest()) for image in self.images]

    @cached_property
    def recording_digests(self) -> list[tuple[tuple[int, ...], bytes]]:
        """The shape and a hash of each video and sound."""
        digests = [(x.shape, hashlib.blake2b(x.tobytes()).digest()) for x in (*self.videos, *self.sounds)]
        return digests + [
            ((index, *x.shape), hashlib.blake2b(x.tobytes()).digest()) for index, x in self.tracks.items()
        ]

    @cached_property
    def key(self) -> int:
        """Equal for equal prompts, in every process and release."""
        return key_of(sorted(self.ids.items()), self.image_digests, *self.recording_digests)


@dataclass(frozen=True)
class TextInput:
    """The limits on one sequence of token ids."""

    encoder: str
    longest: int
    shortest: int = 1
    ending: int = 1
    """Closing tokens that truncation keeps."""
    optional: bool = False


@dataclass(frozen=True)
class Batch:
    """The conditioning of a forward pass's rows, stacked."""

    tensors: Conditioning
    padded: bool
    prompt: Prompt
    """The first row's. The others agree with it on `Family.model_settings`."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """In a trainer, which has outputs and no prompts: the first row's extra fields."""
    prompts: Sequence[Prompt] = ()
    """In the engine: each row's."""
    lengths: Sequence[int] = ()
    """Of each row's `prompt_embeds`, without the padding."""
    change: str | None = None
    """That of the rows' branch of guidance."""

    @classmethod
    def stack(cls, rows: Sequence[Conditioning], prompt: Prompt, fields: Mapping[str, Any] | None = None) -> "Batch":
        """Rows of unlike lengths are padded with zeros."""
        tensors = {name: _stacked([row[name] for row in rows]) for name in rows[0]}
        lengths = [len(row["prompt_embeds"]) for row in rows]
        return cls(tensors, len(set(lengths)) > 1, prompt, fields or {}, lengths=lengths)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]


def _stacked(rows: list[Tensor]) -> Tensor:
    """Padding copies a row at a time."""
    is_even = len({row.shape for row in rows}) == 1
    return torch.stack(rows) if is_even else nn.utils.rnn.pad_sequence(rows, batch_first=True)


def with_mask(embeds: Tensor, **others: Tensor) -> Conditioning:
    """An encoding of these embeddings, none of which is padding."""
    mask = torch.ones(len(embeds), dtype=torch.int64, device=embeds.device)
    return {"prompt_embeds": embeds, "prompt_embeds_mask": mask, **others}
