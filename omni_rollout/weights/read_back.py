"""Comparing an adapter, as the engine's layers now hold it, with the one that was sent."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.weights.adapter import LoraLayer
from omni_rollout.weights.checksums import to_host
from omni_rollout.weights.lora import adds_bias, joined
from omni_rollout.weights.shards import ReadBack, first_output, own_inputs, own_outputs


def check_installed(sent: Sequence[LoraLayer]) -> None:
    """`sent` is in the order in which its pairs were installed. This reads what a forward pass reads."""
    by_layer: dict[Any, list[LoraLayer]] = defaultdict(list)
    for each in sent:
        by_layer[each.target.layer].append(each)
    names, matches = [], []
    for layer, own in by_layer.items():
        pairs = getattr(layer, "lora_pairs", [])
        if len(pairs) != len(own):
            raise _stored_wrongly(own[0].name)
        joined_downs = layer.lora_down.split([len(pair.down) for pair in pairs])
        for each, pair, joined_down in zip(own, pairs, joined_downs, strict=True):
            target, down = each.target, own_inputs(each.target, each.down)
            compared = [ReadBack(pair.down, down), ReadBack(joined_down, down)]
            compared.append(ReadBack(pair.up, own_outputs(target, each.up)))
            bias = own_outputs(target, each.bias) if each.bias is not None and adds_bias(target, each.down) else None
            if pair.bias is not None and bias is not None:
                compared.append(ReadBack(pair.bias, bias))
            held_as = pair.scale, pair.first_column, pair.bias is None, [held.shape for held, _ in compared]
            if held_as != (each.scale, first_output(target), bias is None, [due.shape for _, due in compared]):
                raise _stored_wrongly(each.name)
            names += [each.name] * len(compared)
            matches += [(held == due.to(held)).all() for held, due in compared]
        if layer.in_graph is not None:
            # Compiled blocks read this, which must follow from what has just been compared.
            found, whole = layer.lora_joined, joined(layer, pairs, layer.lora_down)
            if found is None or (found.scale, found.tensors.keys()) != (whole.scale, whole.tensors.keys()):
                raise _stored_wrongly(own[0].name)
            names += [own[0].name] * len(whole.tensors)
            matches += [(found.tensors[name] == tensor).all() for name, tensor in whole.tensors.items()]
    for name, is_equal in zip(names, to_host(matches), strict=True):
        if not is_equal:
            raise _stored_wrongly(name)


def _stored_wrongly(layer: str) -> WeightSyncError:
    return WeightSyncError(f"the adapter arrived whole, and the engine stored other values for its layer {layer}")
