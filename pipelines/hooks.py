"""What every model family must supply. The loop, the maths and the batching are the same for all."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from PIL.Image import Image
from torch import Tensor

from omni_rollout.pipelines.inputs import Batch, Conditioning, Prompt, TextInput
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings


class RequiredHooks(abc.ABC):
    engine_transformer: ClassVar[str]
    """vllm-omni's transformer class, as a dotted path."""

    @abc.abstractmethod
    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        """`prompt_ids`, and `extra_prompt_ids` if the family reads them, as a trainer would send them."""

    @abc.abstractmethod
    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        """The sequences of token ids that `encode` reads."""

    @abc.abstractmethod
    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        """The shape of one sample's latent."""

    @abc.abstractmethod
    def schedule(self, settings: SamplingSettings) -> Schedule:
        """The timestep of each step, and the sigmas around them."""

    @abc.abstractmethod
    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        """No batch axis."""

    @abc.abstractmethod
    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        """The velocity of each row. Timesteps are float32, from 0 to 1000; latents are in the model's dtype."""

    @abc.abstractmethod
    def decode(self, latents: Tensor, settings: SamplingSettings) -> Tensor | Iterator[Tensor]:
        """A batch of float32 latents as pixels in [-1, 1]: each CHW, or TCHW for video, which may come in chunks."""
