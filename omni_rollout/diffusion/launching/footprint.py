"""What a model takes in a device's memory, worked out from its configs alone."""

import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from omni_rollout.api.config import ServerConfig
from omni_rollout.diffusion.launching.peak import Peak, peak_bytes
from omni_rollout.diffusion.loop.decoder import decode_batch
from omni_rollout.diffusion.model.encoder_offload import layers_of
from omni_rollout.pipelines.family import Family, with_mask
from omni_rollout.sampling.settings import SamplingSettings
from omni_rollout.weights.lora_config import ALL_LINEAR, LoraSettings

META = torch.device("meta")
STREAMS, WIDEST_LAYERS = 16, 3
"""A token in a block that is not compiled holds about so many values for each channel of these."""
ADAPTER_COPIES = 2
"""Its matrices are also held joined, for layers that are fused."""


@dataclass(frozen=True)
class Workload:
    """Samples of one size."""

    tokens: int
    row_tokens: int
    """With the text, at its longest."""
    decode: Peak
    """Of decoding one."""


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    sharded: int
    """The part of the transformers that tensor parallelism divides."""
    unsharded: int
    adapter: int
    decoders: int
    encoders: int
    encoders_by_layer: int
    for_each_token: int
    workloads: list[Workload]

    @classmethod
    def of(cls, family: Family, config: ServerConfig) -> "Footprint":
        family, dtype = copy.copy(family), getattr(torch, config.rollout.dtype)
        family.parts = {}
        family.load(dtype, META, lambda part: family.checkpoint.empty(part, dtype))
        transformers, encoders = family.transformers.values(), family.encoders.values()
        decoders = [module for module in family.parts.values() if module not in (*transformers, *encoders)]
        in_blocks = [pair for transformer in transformers for pair in _linears_in_blocks(transformer)]
        whole = re.compile(family.whole_on_each_rank or r"$^")
        sharded = _bytes(layer for name, layer in in_blocks if not whole.search(name))
        layers = [layer for encoder in encoders for layer in layers_of(encoder)]
        of_tokens = [layer for name, layer in in_blocks if not re.search("mod|norm|adaln", name, re.I)]
        widths = [layer.out_features for layer in of_tokens]
        widest = max([*widths, *(layer.in_features for layer in of_tokens)], default=0)
        stream = max(set(widths), key=widths.count, default=0)
        if config.decodes_in_tiles and hasattr(family.parts.get("vae"), "use_tiling"):
            family.parts["vae"].use_tiling = True
        return cls(
            sharded,
            _bytes(transformers) - sharded,
            ADAPTER_COPIES * sum(_adapter_values(each, config) for each in transformers) * dtype.itemsize,
            _bytes(decoders),
            _bytes(encoders),
            _bytes(encoders) - _bytes(layers) + max((_bytes([layer]) for layer in layers), default=0),
            (STREAMS * stream + WIDEST_LAYERS * widest) * dtype.itemsize,
            [_workload(family, settings, config) for settings in _sizes_asked_for(family, config)],
        )


def _bytes(modules: Iterable[nn.Module]) -> int:
    return sum(tensor.nbytes for tensor in {x for each in modules for x in (*each.parameters(), *each.buffers())})


def _linears_in_blocks(transformer: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    for name, module in transformer.named_modules():
        if isinstance(module, nn.Linear) and re.search(r"(blocks|layers|refiner)\.\d+\.", name):
            yield name, module


def _adapter_values(transformer: nn.Module, config: ServerConfig) -> int:
    model = config.model
    if not model.lora_rank:
        return 0
    lora = LoraSettings(r=model.lora_rank, lora_alpha=1, target_modules=model.target_modules or ALL_LINEAR)
    linears = (x for name, x in transformer.named_modules() if isinstance(x, nn.Linear) and lora.targets(name, True))
    return lora.r * sum(layer.in_features + layer.out_features for layer in linears)


def _sizes_asked_for(family: Family, config: ServerConfig) -> Iterable[SamplingSettings]:
    """A config that names no size leaves it to each request."""
    sent = (given for given in config.trainer_requests.values() or [config.sampling_defaults] if "height" in given)
    return {(x.height, x.width, x.num_frames, x.output_type): x for x in map(family.read_settings, sent)}.values()


def _workload(family: Family, settings: SamplingSettings, config: ServerConfig) -> Workload:
    text = with_mask(torch.empty(family.padded_length(settings) or settings.max_sequence_length, 0, device=META))
    latents = torch.empty(1, *family.latent_shape(settings), device=META)
    decode = Peak()
    if settings.output_type != "latent":
        with torch.no_grad():
            decode = peak_bytes(lambda: decode_batch(family, latents, settings, config.options.pixel_dtype))
    return Workload(family.tokens(settings), family.sequence_length(text, settings), decode)
