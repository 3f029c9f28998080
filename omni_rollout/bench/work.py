"""The requests that every contender is timed on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from omni_rollout.pipelines.registry import open_family
from omni_rollout.sampling.settings import SamplingSettings

PROMPTS = (
    'A shop sign that reads "Open"',
    'A lighthouse at dusk, with "Safe Harbour" painted on its door and gulls overhead',
)
NEGATIVE_PROMPT = " "


@dataclass(frozen=True)
class Work:
    model: str
    dtype: str
    compiles: bool
    settings: SamplingSettings
    prompts: list[str]
    images: list[Image.Image]
    n: int
    threads: int
    lora: bool = False

    @classmethod
    def make(cls, model: str, sampling: dict[str, Any], prompt_count: int, **rest: Any) -> "Work":
        family = open_family(model)
        prompts = [f"{PROMPTS[index % 2]}{f' {index}' if index > 1 else ''}" for index in range(prompt_count)]
        noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
        images = [Image.fromarray(noise)] * family.image_counts[0]
        settings = family.read_settings(sampling, images)
        return cls(str(family.checkpoint.folder), settings=settings, prompts=prompts, images=images, **rest)

    @property
    def description(self) -> dict[str, Any]:
        about = {
            "model": self.model,
            "dtype": self.dtype,
            "threads": self.threads,
            "compiled": self.compiles,
            "lora": self.lora,
            "prompts": len(self.prompts),
        }
        return about | {"n": self.n, "settings": self.settings.model_dump(exclude={"seed"})}
