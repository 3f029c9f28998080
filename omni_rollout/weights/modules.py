"""What a module's forward pass computes: its base tensors as they are now, and the LoRA pairs that it adds."""

from dataclasses import dataclass, field
from typing import Any

from peft import PeftMixedModel, PeftModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.optim.swa_utils import AveragedModel

from omni_rollout.base.errors import InputError
from omni_rollout.weights.lora_config import changes_base

WRAPPED_AS = {
    (nn.DataParallel, nn.parallel.DistributedDataParallel, FullyShardedDataParallel, AveragedModel): "module",
    (OptimizedModule,): "_orig_mod",
    (ActivationWrapper,): "_checkpoint_wrapped_module",
    (PeftModel, PeftMixedModel): "base_model",
    (BaseTuner,): "model",
}
MERGE_IT = "merge it into the weights for the push (fuse_lora or merge_adapter), and unmerge it afterwards"


@dataclass
class ModuleState:
    base: dict[str, Tensor] = field(default_factory=dict)
    adapter: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)
    is_adapted: bool = False
    changed: set[str] = field(default_factory=set)
    """The base tensors that are known to differ from the checkpoint's, or that are being trained."""
    buffers: set[str] = field(default_factory=set)
    has_wider_adapter: bool = False
    """Whether it computes its adapter in float32 on a half-precision base. FSDP casts both to one dtype."""


def unwrap(module: Any) -> Any:
    while name := next((name for kinds, name in WRAPPED_AS.items() if isinstance(module, kinds)), None):
        if isinstance(module, PeftModel) and module.active_peft_config.is_prompt_learning:
            raise InputError("learns a prompt, which an engine cannot add: train a LoRA instead", "weights")
        module = getattr(module, name)
    return module


def read_module(module: nn.Module) -> ModuleState:
    state, configs = ModuleState(), getattr(unwrap(module), "peft_config", None) or {}
    moved_base = {name for name, config in configs.items() if changes_base(getattr(config, "init_lora_weights", None))}

    def read(module: Any, prefix: str, changed: bool = False, is_adapters: bool = False) -> None:
        module = unwrap(module)
        if isinstance(module, BaseTunerLayer):
            state.is_adapted = True
            _read_terms(module, prefix, state)
            changed = changed or module.merged or bool(moved_base & {*getattr(module, "lora_A", ())})
            return read(module.base_layer, prefix, changed, is_adapters)
        if isinstance(module, AuxiliaryTrainingWrapper):
            state.is_adapted = True
            if (copy := _active_copy(module, prefix)) is None:
                return read(module.original_module, prefix)
            return read(copy, f"{prefix}modules_to_save.default.", is_adapters=True)
        for name, tensor in _own_tensors(module).items():
            (state.adapter if is_adapters else state.base)[prefix + name] = tensor
            state.changed |= {prefix + name} if changed or tensor.requires_grad else set()
        state.buffers |= {prefix + name for name in module._buffers}
        for name, child in module._modules.items():
            if child is not None and name != "parametrizations":
                read(child, f"{prefix}{name}.", changed, is_adapters)
        return None

    if not any(isinstance(each, FullyShardedDataParallel) for each in module.modules()):
        read(module, "")
        downs = {name: state.base.get(name.partition("lora_A.")[0] + "weight") for name in state.scales}
        is_wider = (state.adapter[name].itemsize > base.itemsize for name, base in downs.items() if base is not None)
        state.has_wider_adapter = any(is_wider) and not any(isinstance(each, FSDPModule) for each in module.modules())
        return state
    # FSDP1 gathers only whole models, and on every rank.
    with FullyShardedDataParallel.summon_full_params(module, writeback=False):
        read(module, "")
        for tensors in (state.base, state.adapter):
            tensors |= {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    return state


def _own_tensors(module: Any) -> dict[str, Tensor]:
    buffers = [name for name in module._buffers if name not in module._non_persistent_buffers_set]
    names = [*module._parameters, *buffers, *module._modules.get("parametrizations", ())]
    return {name: tensor for name in names if (tensor := getattr(module, name)) is not None}


def _active_copy(wrapper: Any, prefix: str) -> nn.Module | None:
    active = wrapper.active_adapters
    if wrapper.disable_adapters or not active or not set(active) <= wrapper._adapters:
        return None
    if not isinstance(wrapper, ModulesToSaveWrapper):
        raise InputError(f"{prefix[:-1]} is a {type(wrapper).__name__}; use modules_to_save instead", "weights")
    return wrapper.modules_to_save[active[0]]


def _read_terms(layer: Any, prefix: str, state: ModuleState) -> None:
    """A merged layer adds nothing more. A disabled one takes out what was merged, as its forward pass would."""
    if layer.disable_adapters:
        names, sign = layer.merged_adapters, -1
    else:
        names, sign = [] if layer.merged else layer.active_adapters, 1
    # Several adapters may wrap one module, each on a tensor of its own.
    if (parameter := getattr(layer, "parameter_name", "weight")) != "weight":
        prefix = f"{prefix}{parameter}."
    for name in (name for name in names if name in layer._get_available_adapters()):
        variant = getattr(layer, "lora_variant", {}).get(name)
        if (
            type(layer).forward not in (lora.Linear.forward, lora.ParamWrapper.forward)
            or variant
            or layer.fan_in_fan_out
        ):
            kind = type(variant or layer)
            raise InputError(f"{prefix[:-1]} has a {kind.__module__}.{kind.__name__}; {MERGE_IT}", "weights")
        if (
            sign > 0
            and isinstance(dropout := unwrap(layer.lora_dropout[name]), nn.Dropout)
            and dropout.training
            and dropout.p
        ):
            raise InputError(f"{prefix[:-1]} has lora_dropout on, so no log-prob would repeat; call eval()", "weights")
        for side, matrices in (("A", layer.lora_A), ("B", layer.lora_B)):
            for role, tensor in _own_tensors(unwrap(matrices[name])).items():
                state.adapter[f"{prefix}lora_{side}.{name}.{role}"] = tensor
        state.scales[f"{prefix}lora_A.{name}.weight"] = sign * float(layer.scaling[name])
