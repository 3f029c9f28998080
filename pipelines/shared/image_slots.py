"""The placeholder tokens that stand for input images in a prompt for one of Qwen's vision-language encoders."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image, Resampling
from torch import Tensor

from omni_rollout.base.errors import InputError

Size = tuple[int, int]


@dataclass(frozen=True)
class ImageSlots:
    image_processor: Any
    placeholder: int

    def sizes(
        self, ids: Sequence[int], images: Sequence[Image], fit: Callable[[Image], Size], field: str
    ) -> list[Size]:
        """A lone placeholder means the size that `fit` gives. A trainer expands it for the image as it is."""
        runs = [len(list(run)) for token, run in itertools.groupby(ids) if token == self.placeholder]
        if len(runs) != len(images):
            raise InputError(f"has a place for {len(runs)} image(s), and there are {len(images)}", field)
        sizes = []
        for image, run in zip(images, runs, strict=True):
            resized = fit(image)
            by_count = {1: resized, self._count(resized): resized, self._count(image.size): image.size}
            if run not in by_count:
                raise InputError(f"has {run} placeholders for an image that takes one of {sorted(by_count)}", field)
            sizes.append(resized if run == 1 else by_count[run])
        return sizes

    def expanded(self, ids: Sequence[int], sizes: Sequence[Size]) -> list[int]:
        counts = map(self._count, sizes)
        expanded: list[int] = []
        for token, run in itertools.groupby(ids):
            expanded += [token] * next(counts) if token == self.placeholder else run
        return expanded

    def vision_inputs(self, ids: Tensor, images: Sequence[Image], sizes: Sequence[Size]) -> dict[str, Tensor]:
        """What the encoder takes beside the expanded `ids`."""
        resized = [image.resize(size, Resampling.LANCZOS) for image, size in zip(images, sizes, strict=True)]
        vision = self.image_processor(images=resized, return_tensors="pt").to(ids.device)
        # Without these, image tokens get positions along a line, and not by row and column as in training.
        return {**vision, "mm_token_type_ids": (ids == self.placeholder).long()}

    def _count(self, size: Size) -> int:
        patches = self.image_processor.get_number_of_image_patches(size[1], size[0], {})
        return patches // self.image_processor.merge_size**2
