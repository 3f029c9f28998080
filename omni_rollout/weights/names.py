"""A trainer's names for a model's tensors, and where the engine has each."""

import abc
import re
from collections.abc import Iterable, Mapping

from torch import Tensor

from omni_rollout.base.errors import WeightSyncError, did_you_mean
from omni_rollout.weights.lora_config import LORA_NAME
from omni_rollout.weights.shards import LoraTarget, is_linear

WRAPPERS = re.compile(
    r"^(module\.)+|base_model\.model\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.|base_layer\."
    r"|modules_to_save\.[^.]+\."
)


class ModelNames(abc.ABC):
    layout: Mapping[str, Tensor]
    """The trainer's state dict, on the meta device."""

    @abc.abstractmethod
    def locate(self, layer: str) -> LoraTarget | None:
        """The engine's layer for one of the trainer's."""

    def split(self, layer: str) -> tuple[str, str]:
        """Which of the trainer's modules a layer is in, and its name there."""
        return "", layer

    def canonical(self, name: str) -> str:
        """A name as it is in `layout`."""
        return WRAPPERS.sub("", name)

    def pieces(self, name: str) -> Iterable[str]:
        """A tensor that may also be sent in pieces is accounted for by their names."""
        return (name,)

    def whole(self, name: str) -> str:
        """The tensor of the trainer's module that this one is, or is a piece of."""
        return name

    def layer_weights(self) -> Iterable[str]:
        """Those of the layers that an adapter must have if its config targets them."""
        return (name for name, like in self.layout.items() if name.endswith(".weight") and like.ndim > 1)

    def linear_target(self, layer: str) -> LoraTarget | None:
        like = self.layout.get(f"{layer}.weight")
        target = self.locate(layer) if like is not None and like.ndim == 2 else None
        return target if target is not None and is_linear(target.layer) else None

    def check_base(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """The canonical name of each. It reads no values."""
        names = {sent: self.canonical(sent) for sent in tensors}
        for sent, name in names.items():
            if name not in self.layout:
                hint = ": an adapter needs peft_config and base_sync_done" if LORA_NAME.fullmatch(name) else None
                raise WeightSyncError(f"the model has no tensor {sent}{hint or did_you_mean(name, self.layout)}")
            check_fit(sent, tensors[sent], self.layout[name].shape, self.layout[name].is_floating_point())
        return names


def check_fit(name: str, tensor: Tensor, shape: tuple[int, ...], is_float: bool) -> None:
    if tensor.shape != shape:
        raise WeightSyncError(f"{name} has shape {tuple(tensor.shape)}, and the model needs {tuple(shape)}")
    if tensor.is_floating_point() != is_float:
        wanted = "floating-point values: dequantize it first" if is_float else "integers"
        raise WeightSyncError(f"{name} is {tensor.dtype}, and the model needs {wanted}")
