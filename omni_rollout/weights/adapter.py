"""Checking an adapter's tensors against a policy, before any of them is used."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple, NoReturn

from torch import Tensor

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.weights.lora_config import LORA_NAME, LoraSettings
from omni_rollout.weights.names import ModelNames, check_fit
from omni_rollout.weights.shards import LoraTarget

LAYERS_NAMED = 8


class LoraLayer(NamedTuple):
    name: str
    target: LoraTarget
    down: Tensor
    up: Tensor
    scale: float
    bias: Tensor | None


def read_adapter(model: ModelNames, tensors: Mapping[str, Tensor], settings: LoraSettings) -> list[LoraLayer]:
    """It reads no values, so the tensors may be on the meta device."""
    has_own_tensors = settings.scales is not None or settings.modules_to_save or settings.bias != "none"
    if not has_own_tensors and (stray := next((name for name in tensors if not LORA_NAME.fullmatch(name)), None)):
        raise WeightSyncError(f"{stray} is not a lora_A or lora_B weight, and peft_config has no modules_to_save")
    layers = []
    for (layer, _), names in pair_up(model, tensors, settings.scales is not None).items():
        if (target := model.linear_target(layer)) is None:
            raise WeightSyncError(f"the model has no linear layer for {names['A.weight']}")
        down, up, bias = tensors[names["A.weight"]], tensors[names["B.weight"]], tensors.get(names.get("B.bias", ""))
        # PEFT matches its patterns against the name inside the trainer's module.
        rank, scale = rank_and_scale(settings, model.split(layer)[1], names["A.weight"], down)
        outputs, inputs = model.layout[f"{layer}.weight"].shape
        shapes = {"A.weight": (rank, inputs), "B.weight": (outputs, rank), "B.bias": (outputs,)}
        for role, name in names.items():
            check_fit(name, tensors[name], shapes.get(role, ()), is_float=True)
        layers.append(LoraLayer(layer, target, down, up, scale, bias))
    _check_whole(model, {layer.name for layer in layers}, settings)
    return layers


def refuse_unchanged_base(settings: LoraSettings) -> NoReturn:
    raise WeightSyncError(
        f"init_lora_weights={settings.init_lora_weights!r} changed the trainer's base weights, and the engine has "
        "the checkpoint's. Push the module itself, or convert the adapter to a plain LoRA with "
        "save_pretrained(..., path_initial_model_for_weight_conversion=...)"
    )


def rank_and_scale(settings: LoraSettings, layer: str, sent: str, down: Tensor, experts: int = 1) -> tuple[int, float]:
    if settings.scales is None:
        return settings.rank(layer), settings.scale(layer)
    if sent not in settings.scales:
        raise WeightSyncError(f"peft_config.scales has none for {sent}")
    return len(down) // experts if down.ndim else 0, settings.scales[sent]


def pair_up(model: ModelNames, sent: Collection[str], several: bool) -> dict[tuple[str, str], dict[str, str]]:
    """The names that were sent for each (layer, adapter), by role. Only with `several` may a layer have two."""
    pairs: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(LORA_NAME.fullmatch, sent)):
        layer = model.canonical(f"{match['layer']}.weight").removesuffix(".weight")
        adapter = match["adapter"] if several else None
        names, role = pairs[layer, adapter or ""], f"{match['side']}.{match['kind']}"
        if role in names:
            raise WeightSyncError(f"{match[0]} and {names[role]} are for the same layer")
        names[role] = match[0]
    for names in pairs.values():
        if not {"A.weight", "B.weight"} <= names.keys():
            raise WeightSyncError(f"{next(iter(names.values()))} came without its other half")
    return dict(sorted(pairs.items(), key=lambda pair: pair[0][0]))


def _check_whole(model: ModelNames, sent: Collection[str], settings: LoraSettings) -> None:
    """The trainer computes with every layer that its config targets, whichever of them its sync collects."""
    modules = {model.split(layer)[0] for layer in sent} if settings.target_modules else ()
    lacking = [
        layer
        for layer in (name.removesuffix(".weight") for name in model.layer_weights())
        if layer not in sent and model.split(layer)[0] in modules
        if settings.targets(model.split(layer)[1], model.linear_target(layer) is not None)
    ]
    refuse_lacking(lacking)


def refuse_lacking(lacking: list[str]) -> None:
    if lacking:
        listed = ", ".join(lacking[:LAYERS_NAMED]) + (", ..." if len(lacking) > LAYERS_NAMED else "")
        raise WeightSyncError(
            f"the adapter lacks {len(lacking)} of the layers that its peft_config targets ({listed}), so rollouts "
            "would not be the trainer's. Send them too, or take them out of target_modules. With layered_summon "
            "or FSDP2, verl-omni sends only the layers in the transformer's blocks"
        )
