"""Exact mode: diffusers' transformers on the engine's own weights."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers.models.attention_dispatch import attention_backend
from torch import Tensor, nn
from torch.nn import functional as F

from omni_rollout.diffusion.model.weight_loader import TransformerLoader
from omni_rollout.diffusion.trainer.attention import usable_backend
from omni_rollout.diffusion.trainer.trainer_pass import cast_whole, predict_as_trainer
from omni_rollout.pipelines.family import Batch, Family
from omni_rollout.sampling.settings import SamplingSettings
from omni_rollout.weights.lora import LoraPair


class ExactModel:
    """Its parameters are views of the engine's, taken when they are first needed."""

    def __init__(self, family: Family, loader: TransformerLoader, rows: int, attention: str | None = None) -> None:
        """`attention` is the trainer's backend, by diffusers' name."""
        self.attention = usable_backend(attention)
        self.family, self.rows, self._loader = copy.copy(family), rows, loader
        self.family.in_engine, loader.keeps_adapter_dtype = False, True
        self.modules, self._is_bound = {}, False
        self._hooks: list[Any] = []
        for part in family.transformers:
            with torch.device("cpu"), init_empty_weights(include_buffers=False):
                module = family.checkpoint.class_of(part).from_config(family.checkpoint.config(part))
            self.modules[part] = cast_whole(module, family.dtype).eval()
            for name, buffer in module.named_buffers():
                _assign(module, name, buffer.to(family.device))

    def predict(
        self, part: str, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        # For this pass alone, since the encoders and the VAE are diffusers' modules too.
        with attention_backend(self.attention), torch.no_grad():
            return predict_as_trainer(self.family, self.transformer(part), latents, timesteps, batch, settings)

    def transformer(self, part: str) -> nn.Module:
        if not self._is_bound:
            self._bind()
        return self.modules[part]

    def release(self) -> None:
        """Before the weights change or sleep: a view would keep their memory."""
        while self._hooks:
            self._hooks.pop().remove()
        if self._is_bound:
            for module in self.modules.values():
                for name, parameter in module.named_parameters():
                    _assign(module, name, parameter.to("meta"))
        self._is_bound = False

    def _bind(self) -> None:
        loader, pairs = self._loader, defaultdict(list)
        for layer, pair in loader.pairs:
            trained: dict[str, Any] = {name: _parameter(tensor, True) for name, tensor in pair.tensors.items()}
            pairs[layer].append(replace(pair, **trained))
        # Under an adapter a trainer freezes the base, but for the tensors that the adapter replaces.
        frozen_parts, replaced = {loader.split(layer)[0] for layer in pairs}, set(loader.loaded.replaced)
        for name in loader.layout:
            part, inner = loader.split(name)
            if part in self.modules and (tensor := loader.tensor(name)) is not None:
                if tensor.is_floating_point():
                    tensor = tensor.to(self.family.dtype)
                _assign(self.modules[part], inner, tensor, is_trained=part not in frozen_parts or name in replaced)
        for layer, own in pairs.items():
            part, inner = loader.split(layer)
            if part in self.modules:
                self._hooks.append(self.modules[part].get_submodule(inner).register_forward_hook(_as_peft_does(own)))
        self._is_bound = True


def _as_peft_does(pairs: Sequence[LoraPair]) -> Any:
    """Each product and each sum is rounded, where the engine's own layers scale and add in one step."""

    def add_terms(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        result = output
        for pair in pairs:
            result = (
                result + F.linear(F.linear(inputs[0].to(pair.down.dtype), pair.down), pair.up, pair.bias) * pair.scale
            )
        return result.to(output.dtype)

    return add_terms


def _assign(module: nn.Module, name: str, tensor: Tensor, is_trained: bool = False) -> None:
    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    setattr(owner, attribute, _parameter(tensor, is_trained) if attribute in owner._parameters else tensor)


def _parameter(tensor: Tensor, is_trained: bool) -> nn.Parameter:
    """On the same memory. `matmul` chooses between `mm` and `bmm` by `requires_grad`, even without gradients."""
    # A tensor that was made in inference mode would lose the flag when `linear` transposes it.
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return nn.Parameter(alias, requires_grad=is_trained and tensor.is_floating_point())
