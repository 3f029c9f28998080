"""Exact mode: diffusers' transformers on the engine's own weights."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn import functional as F

from omni_rollout.diffusion.model.transformer_policy import TransformerPolicy
from omni_rollout.diffusion.trainer.trainer_pass import cast_whole
from omni_rollout.pipelines.family import Family


class TrainersModel:
    """Its parameters are views of the engine's, taken when they are first needed."""

    def __init__(self, family: Family, policy: TransformerPolicy, rows: int) -> None:
        self.family, self.rows, self._policy = copy.copy(family), rows, policy
        self.family.in_engine, policy.keeps_adapter_dtype = False, True
        self.modules, self._is_bound = {}, False
        self._hooks: list[Any] = []
        for part in family.transformers:
            with torch.device("cpu"), init_empty_weights(include_buffers=False):
                module = family.checkpoint.class_of(part).from_config(family.checkpoint.config(part))
            self.modules[part] = cast_whole(module, family.dtype).eval()
            for name, buffer in module.named_buffers():
                _assign(module, name, buffer.to(family.device))

    def transformer(self, part: str) -> nn.Module:
        if not self._is_bound:
            self._bind()
        return self.modules[part]

    def release(self) -> None:
        """Before the weights change or sleep: a view would keep their memory."""
        while self._hooks:
            self._hooks.pop().remove()
        for module in self.modules.values() if self._is_bound else ():
            for name, parameter in module.named_parameters():
                _assign(module, name, parameter.to("meta"))
        self._is_bound = False

    def _bind(self) -> None:
        for name in self._policy.layout:
            part, inner = self._policy.split(name)
            if part in self.modules and (tensor := self._policy.tensor(name)) is not None:
                _assign(
                    self.modules[part], inner, tensor.to(self.family.dtype) if tensor.is_floating_point() else tensor
                )
        terms = defaultdict(list)
        for layer, term in self._policy.terms:
            terms[layer].append(term)
        for layer, own in terms.items():
            part, inner = self._policy.split(layer)
            if part in self.modules:
                self._hooks.append(self.modules[part].get_submodule(inner).register_forward_hook(_as_peft_does(own)))
        self._is_bound = True


def _as_peft_does(terms: Sequence[Any]) -> Any:
    """Each product and each sum is rounded, where the engine's own layers scale and add in one step."""

    def add_terms(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        result = output
        for term in terms:
            result = (
                result + F.linear(F.linear(inputs[0].to(term.down.dtype), term.down), term.up, term.bias) * term.scale
            )
        return result.to(output.dtype)

    return add_terms


def _assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if attribute in owner._parameters else tensor)
