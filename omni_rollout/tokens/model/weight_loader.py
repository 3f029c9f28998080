"""transformers' names for a model's weights, on vLLM's version of that model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.distributed import get_tp_group

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.tokens.model.dummy_loader import LOAD_FORMAT
from omni_rollout.tokens.model.expert_adapter import read_expert_adapter, targets_of
from omni_rollout.tokens.model.experts import Experts, by_expert, is_stack
from omni_rollout.tokens.replay import auto_class
from omni_rollout.weights.adapter import LoraLayer
from omni_rollout.weights.checksums import checksum, to_host
from omni_rollout.weights.loader import WeightLoader
from omni_rollout.weights.lora_config import LORA_NAME, LoraSettings
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.shards import LoraTarget, ReadBack, read_back

THINKER = "thinker."
"""A trainer may hold the thinker alone, whose names then lack this."""
PARTS = {"q": 0, "k": 1, "v": 2}
READ_BACK = ("llama", "qwen2", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_omni_moe")
"""By `model_type`. vLLM's loaders of some other models permute or transform a tensor."""


class TokenModelLoader(WeightLoader):
    def __init__(self, model: Any, vllm_config: Any) -> None:
        self._model, self._config = model, vllm_config
        if get_tp_group().world_size > 1:
            self.tensor_group = get_tp_group().device_group
        reference = _empty_reference(vllm_config.model_config)
        self._renamings = [rule for rule in get_model_conversion_mapping(reference) if isinstance(rule, WeightRenaming)]
        owners = {parameter: name for name, parameter in reference.named_parameters()}
        everywhere = reference.named_parameters(remove_duplicate=False)
        self._tied = {name: owners[parameter] for name, parameter in everywhere if owners[parameter] != name}
        self._thinkers_parts = {name.split(".")[1] for name in owners.values() if name.startswith(THINKER)}
        self._read_after = -1, dict[str, int]()
        self._targets = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        layout = {name: tensor for name, tensor in reference.state_dict().items() if name not in self._tied}
        self._experts, pieces = self._find_experts(reference), by_expert(reference)
        self._left_out = {name for name in layout | pieces if not self._experts.has(name) and self._find(name) is None}
        """Such as a talker's. They are checked as the others are, and change nothing that the engine computes."""
        # Experts that cannot be written stay whole, or an adapter would be thought to lack their layers.
        layout |= {name: like for name, like in pieces.items() if self._experts.has(name) or name in self._left_out}
        awaited = {*owners.values()} - self._left_out if vllm_config.load_config.load_format == LOAD_FORMAT else ()
        super().__init__(layout, vllm_config.model_config.dtype, (x for name in awaited for x in self.pieces(name)))

    def canonical(self, name: str) -> str:
        name = super().canonical(name)
        if name not in self.layout and name not in self._tied:
            # Checkpoint files keep the names of older releases of transformers.
            for rule in self._renamings:
                name, _ = rule.rename_source_key(name)
        if name.partition(".")[0] in self._thinkers_parts:
            name = THINKER + name
        return self._tied.get(name, name)

    def pieces(self, name: str) -> Iterable[str]:
        return self._experts.pieces.get(name, (name,))

    def whole(self, name: str) -> str:
        return self._experts.matrices[name].whole if name in self._experts.matrices else name

    def layer_weights(self) -> Iterable[str]:
        return (name for name in super().layer_weights() if name not in self._left_out and not self._experts.has(name))

    def describe(self) -> HeldWeights:
        held = super().describe()
        held.checksums |= {name.removeprefix(THINKER): value for name, value in held.checksums.items()}
        return held

    def check_base(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        model = self._config.model_config
        if tensors and (model.quantization or model.use_mla):
            raise WeightSyncError("vLLM repacks quantized weights and latent attention, so they cannot be replaced")
        if tensors and self._experts.obstacle:
            raise WeightSyncError(f"the weights cannot be replaced: {self._experts.obstacle}")
        return super().check_base(tensors)

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        self._experts.write({name: tensor for name, tensor in tensors.items() if self._experts.has(name)})
        tensors = {name: x for name, x in tensors.items() if not self._experts.has(name) and name not in self._left_out}
        # The loader tags a tensor with its place in a fused layer, so each gets a view of its own.
        loaded = self._model.load_weights((name, tensor.detach()) for name, tensor in tensors.items()) or ()
        for name, tensor in tensors.items():
            target = self._find(name)
            # Upstream passes over some names that it does not know, so each must be seen to be loaded.
            if target and target[0] not in loaded and not self._model.load_weights([(name, tensor.detach())]):
                raise WeightSyncError(f"vLLM's model did not load {name}")

    def check_adapter(self, tensors: Mapping[str, Tensor], settings: LoraSettings) -> list[LoraLayer]:
        compiling = self._config.compilation_config
        on_experts, on_layers = self._divide(tensors)
        read_expert_adapter(self, self._experts, on_experts, settings)
        layers = super().check_adapter(on_layers, settings)
        if layers and (compiling.mode != CompilationMode.NONE or compiling.cudagraph_mode != CUDAGraphMode.NONE):
            raise WeightSyncError("a compiled model would ignore an adapter: set enforce_eager, or send merged weights")
        return layers

    def set_adapter(self, tensors: Mapping[str, Tensor], settings: LoraSettings | None) -> None:
        super().set_adapter(tensors, settings)
        # On the host, since a change of the base under it merges it again.
        on_experts = {name: tensor.cpu() for name, tensor in self._divide(tensors)[0].items()}
        if on_experts or self._experts.is_adapted:
            pairs = read_expert_adapter(self, self._experts, on_experts, settings) if settings else {}
            # A failure on the way would leave them half merged.
            at_risk = self._experts.matrices.keys() - self.loaded.untrusted
            self.loaded.begin_writing(at_risk)
            self._experts.set_adapter(pairs)
            self.loaded.trust(at_risk)

    def locate(self, layer: str) -> LoraTarget | None:
        target = self._find(f"{layer}.weight")
        if target is None or target[0] not in self._targets:
            return None
        return LoraTarget(self._model.get_submodule(target[0].removesuffix(".weight")), target[1])

    def read_back(self, name: str, sent: Tensor) -> ReadBack | None:
        if name in self._left_out:
            return ReadBack(sent, sent)
        if self._config.model_config.hf_config.model_type not in READ_BACK or self._experts.has(name):
            return None
        if (target := self._find(name)) is None or target[0] not in self._targets:
            return None
        path, _, attribute = target[0].rpartition(".")
        layer = LoraTarget(self._model.get_submodule(path), target[1])
        return read_back(layer, attribute, sent, get_tp_group().rank_in_group)

    def base_checksums(self) -> Mapping[str, int | None]:
        """Of this rank's parameters, under vLLM's names. vLLM loaded the checkpoint, so no update announced them."""
        if self._read_after[0] != self.loaded.base_changes:
            named = dict(self._model.named_parameters())
            values = to_host([checksum(parameter) for parameter in named.values()])
            self._read_after = self.loaded.base_changes, dict(zip(named, values, strict=True))
        return self._read_after[1]

    def parameters(self) -> Iterator[Tensor]:
        return self._model.parameters()

    def _divide(self, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """An adapter's tensors that are on experts, and the rest but for those on parts that are left out."""
        on_experts, rest = {}, {}
        for name, tensor in tensors.items():
            match = LORA_NAME.fullmatch(name)
            layer = self.canonical(f"{match['layer']}.weight").removesuffix(".weight") if match else ""
            if targets_of(layer, self._experts):
                on_experts[name] = tensor
            elif self._left_out.isdisjoint((layer, f"{layer}.weight", f"{layer}.down_proj")):
                rest[name] = tensor
        return on_experts, rest

    def _find_experts(self, reference: Any) -> Experts:
        experts, ours = Experts(), dict(self._model.named_modules(remove_duplicate=False))
        for name, module in reference.named_modules():
            if is_stack(module) and (found := self._find(name)):
                holder, block = name.rpartition(".")[0], ours.get(found[0].rpartition(".")[0])
                experts.add_layer(name, module, block)
                router = getattr(reference.get_submodule(holder), "gate", None)
                if hasattr(router, "weight") and hasattr(block, "gate"):
                    experts.add_router(f"{holder}.gate.weight", block.gate.weight)  # type: ignore[union-attr]
        if self._config.model_config.is_moe and not experts.matrices:
            experts.obstacle = experts.obstacle or "transformers lays out the experts in a way that is not known here"
        return experts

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
