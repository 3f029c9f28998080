"""The part of an adapter that is on experts or routers, checked and cut into a pair for each matrix."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.tokens.model.experts import STACKS, Experts, Factors
from omni_rollout.weights.adapter import pair_up, rank_and_scale, refuse_lacking
from omni_rollout.weights.loader import WeightLoader
from omni_rollout.weights.lora_config import LoraSettings, changes_base
from omni_rollout.weights.names import check_fit


def targets_of(layer: str, experts: Experts) -> list[str]:
    """The tensors that a LoRA on this layer may be for. PEFT's files do not say which of a module's it is."""
    return [name for name in (layer, f"{layer}.weight", *(f"{layer}.{stack}" for stack in STACKS)) if experts.has(name)]


def read_expert_adapter(
    loader: WeightLoader, experts: Experts, tensors: Mapping[str, Tensor], settings: LoraSettings
) -> dict[str, list[Factors]]:
    """It reads no values, so the tensors may be on the meta device."""
    if tensors and changes_base(settings.init_lora_weights):
        raise WeightSyncError(f"init_lora_weights={settings.init_lora_weights!r} changed the base: push the module")
    pairs, sent = defaultdict(list), set()
    for (layer, _), names in _pairs(loader, tensors, settings):
        down, up = tensors[names["A.weight"]], tensors[names["B.weight"]]
        candidates = targets_of(layer, experts)
        sides = (*up.shape[:1], *down.shape[1:])
        target = next((name for name in candidates if loader.layout[name].shape[-2:] == sides), candidates[0])
        *stacked, outputs, inputs = loader.layout[target].shape
        count = stacked[0] if stacked else 1
        key = target if target in experts.pieces else layer
        rank, scale = rank_and_scale(settings, key, names["A.weight"], down, count)
        shapes = {"A.weight": (count * rank, inputs), "B.weight": (outputs, count * rank)}
        for role, name in names.items():
            check_fit(name, tensors[name], shapes.get(role, ()), is_float=True)
        sent.add(target)
        for piece in experts.pieces.get(target, [target]):
            matrix = experts.matrices[piece]
            expert, rows = (matrix.expert, matrix.rows) if stacked else (0, slice(None))
            # PEFT lays the experts out in blocks in the first matrix, and in turns in the second.
            pairs[piece].append((down.unflatten(0, (count, rank))[expert], up[rows, expert::count], scale))
    wanted = tuple(f".{ending}" for ending in settings.target_parameters or ())
    lacking = (name for name in experts.pieces if name not in sent and f".{name}".endswith(wanted))
    refuse_lacking([name for name in lacking if not settings.excludes(name)])
    return pairs


def _pairs(
    loader: WeightLoader, tensors: Mapping[str, Tensor], settings: LoraSettings
) -> Iterator[tuple[tuple[str, str], dict[str, str]]]:
    """With adapters on both of a module's tensors, one wraps the other, and only `base_layer` parts their names."""
    for is_inner in (False, True):
        names = [name for name in tensors if (".base_layer.lora_" in name) == is_inner]
        yield from pair_up(loader, names, settings.scales is not None).items()
