"""transformers' names for a model's weights, on vLLM's version of that model."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from vllm.config import CompilationMode, CUDAGraphMode

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.tokens.loader import LOAD_FORMAT
from omni_rollout.tokens.replay import auto_class
from omni_rollout.weights.adapter import LoraLayer
from omni_rollout.weights.lora import Site
from omni_rollout.weights.lora_config import LoraSettings
from omni_rollout.weights.policy import Policy

PARTS = {"q": 0, "k": 1, "v": 2}


class TokenPolicy(Policy):
    def __init__(self, model: Any, vllm_config: Any) -> None:
        self._model, self._config = model, vllm_config
        reference = _empty_reference(vllm_config.model_config)
        self._renamings = [rule for rule in get_model_conversion_mapping(reference) if isinstance(rule, WeightRenaming)]
        owners = {parameter: name for name, parameter in reference.named_parameters()}
        everywhere = reference.named_parameters(remove_duplicate=False)
        self._tied = {name: owners[parameter] for name, parameter in everywhere if owners[parameter] != name}
        self._targets = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        layout = {name: tensor for name, tensor in reference.state_dict().items() if name not in self._tied}
        awaited = owners.values() if vllm_config.load_config.load_format == LOAD_FORMAT else ()
        super().__init__(layout, vllm_config.model_config.dtype, awaited)

    def canonical(self, name: str) -> str:
        name = super().canonical(name)
        if name not in self.layout and name not in self._tied:
            # Checkpoint files keep the names of older releases of transformers.
            for rule in self._renamings:
                name, _ = rule.rename_source_key(name)
        return self._tied.get(name, name)

    def check_base(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        model = self._config.model_config
        if tensors and (model.quantization or model.is_moe):
            raise WeightSyncError("vLLM repacks quantized weights and experts as it starts, so they cannot be replaced")
        return super().check_base(tensors)

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        # The loader tags a tensor with its place in a fused layer, so each gets a view of its own.
        loaded = self._model.load_weights((name, tensor.detach()) for name, tensor in tensors.items()) or ()
        for name, tensor in tensors.items():
            target = self._find(name)
            # Upstream passes over some names that it does not know, so each must be seen to be loaded.
            if target and target[0] not in loaded and not self._model.load_weights([(name, tensor.detach())]):
                raise WeightSyncError(f"vLLM's model did not load {name}")

    def check_adapter(self, tensors: Mapping[str, Tensor], settings: LoraSettings) -> list[LoraLayer]:
        compiling = self._config.compilation_config
        layers = super().check_adapter(tensors, settings)
        if layers and (compiling.mode != CompilationMode.NONE or compiling.cudagraph_mode != CUDAGraphMode.NONE):
            raise WeightSyncError("a compiled model would ignore an adapter: set enforce_eager, or send merged weights")
        return layers

    def locate(self, layer: str) -> Site | None:
        target = self._find(f"{layer}.weight")
        if target is None or target[0] not in self._targets:
            return None
        return Site(self._model.get_submodule(target[0].removesuffix(".weight")), target[1])

    def parameters(self) -> Iterator[Tensor]:
        return self._model.parameters()

    def _find(self, name: str) -> tuple[str, int | None] | None:
        """vLLM's name for a tensor, and its place in a fused layer. None if the engine leaves that tensor out.

        Each module on the way may rename what is left of the name.
        """
        module, path, probe = self._model, [], torch.empty(0)
        while module is not None:
            if (mapper := getattr(module, "hf_to_vllm_mapper", None)) is not None:
                if not (renamed := list(mapper.apply([(name, probe)]))):
                    return None
                name = renamed[0][0]
            child, _, name = name.partition(".")
            path.append(child)
            module = dict(module.named_children()).get(child)
        target, part = ".".join(filter(None, [*path, name])), getattr(probe, "shard_id", None)
        if target not in self._targets:
            for fused, members in getattr(self._model, "packed_modules_mapping", {}).items():
                for index, member in enumerate(members):
                    if f".{member}." in target:
                        return target.replace(f".{member}.", f".{fused}."), index
        return target, PARTS[part] if isinstance(part, str) else part


def _empty_reference(model_config: Any) -> Any:
    trust = {"trust_remote_code": model_config.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(model_config.model, revision=model_config.revision, **trust)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        return named(config) if named else auto_class(config).from_config(config, **trust)
