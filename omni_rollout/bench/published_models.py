"""A recipe's published model on the meta device, with the recipe's LoRA: as the engine builds it, or as diffusers."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional as F
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_omni.diffusion.config import set_current_diffusion_config
from vllm_omni.diffusion.data import TransformerConfig
from vllm_omni.diffusion.forward_context import set_forward_context

from omni_rollout.diffusion.model.weight_loader import TransformerLoader
from omni_rollout.diffusion.pipeline import make_transformer
from omni_rollout.pipelines.family import MAIN, Conditioning, Family, Prompt, with_mask
from omni_rollout.pipelines.registry import open_family
from omni_rollout.tiny.published import without_weights
from omni_rollout.weights.lora import make_pair, set_pairs
from omni_rollout.weights.made_up import lora_config_of

META, DTYPE = torch.device("meta"), torch.bfloat16


@contextlib.contextmanager
def published(worker: Any, model: Mapping[str, Any], in_engine: bool, is_shallow: bool = False) -> Iterator[Family]:
    """The engine's transformers can be built and run only on a worker. A shallow one has a block of each kind."""
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode(False):
        folder = without_weights(model["path"], Path(scratch), frozen_parts_too=True)
        if is_shallow:
            for file in folder.glob("transformer*/config.json"):
                file.write_text(json.dumps(_shallow(json.loads(file.read_bytes()))))
        family = _without_encoders(folder, in_engine)
        od_config = copy.copy(worker.od_config)
        od_config.tf_model_config = TransformerConfig.from_dict(family.config)
        with (
            set_current_vllm_config(worker.vllm_config),
            set_current_diffusion_config(od_config),
            set_forward_context(worker.vllm_config, od_config),
        ):
            family.parts["transformer"] = trainers = _trainers_transformer(family, model)
            if in_engine:
                _replace_with_the_engines(family, trainers, od_config)
            yield family


def _shallow(config: dict[str, Any]) -> dict[str, Any]:
    config |= {key: 1 for key in ("num_layers", "num_single_layers") if key in config}
    if config.get("dual_attention_layers"):
        # SD3.5 Medium's first blocks attend twice, and its last one drops the text.
        config |= {"num_layers": 3, "dual_attention_layers": [0]}
    return config


def _without_encoders(folder: Path, in_engine: bool) -> Family:
    family: Any = open_family(folder)
    family.in_engine, family.dtype, family.device = in_engine, DTYPE, META
    with family.checkpoint.without_weights():
        vae = family.load_frozen("vae") if in_engine else family.checkpoint.empty("vae", family.dtype_of("vae"))
        family.parts = {"vae": vae}
    if family.checkpoint.has("text_encoder_3"):
        family.parts["text_encoder_3"] = None
    config = family.checkpoint.empty("transformer").config
    family.encode_batch = lambda prompts, settings: [_placeholder(family, config, x, settings) for x in prompts]
    return family


def _placeholder(family: Family, config: Mapping[str, Any], prompt: Prompt, settings: Any) -> Conditioning:
    empty = torch.empty(0, dtype=DTYPE, device=META)
    length = family.padded_length(settings) or len(prompt.ids[MAIN]) - getattr(family, "template_length", 0)
    others = {"pooled_prompt_embeds": empty.new_empty(size)} if (size := config.get("pooled_projection_dim")) else {}
    if size := config.get("audio_cross_attention_dim"):
        others["audio_prompt_embeds"] = empty.new_empty(length, size)
    width = config.get("joint_attention_dim") or config.get("text_dim") or config["cross_attention_dim"]
    return with_mask(empty.new_empty(length, width), **others)


def _trainers_transformer(family: Family, model: Mapping[str, Any]) -> Any:
    module: Any = family.checkpoint.empty("transformer")
    if model.get("lora_rank"):
        with META:
            module.add_adapter(lora_config_of(model))
    # The cast comes last, since on the meta device PEFT makes its matrices in float32.
    return torch.nn.Module.to(module, DTYPE).requires_grad_(False).eval()


def _replace_with_the_engines(family: Family, trainers: Any, od_config: Any) -> None:
    with META, set_default_torch_dtype(DTYPE):
        family.parts["transformer"] = make_transformer(family, od_config, "transformer")
    for layer in (layer for layer in family.parts["transformer"].modules() if hasattr(layer, "quant_method")):
        # A platform chooses its kernel as the weights load, and none do here.
        layer.quant_method = SimpleNamespace(apply=lambda own, x, bias=None: F.linear(x, own.weight, bias))
    policy = TransformerLoader(family)
    for name, layer in trainers.named_modules():
        if hasattr(layer, "lora_A") and (target := policy.linear_target(f"transformer.{name}")):
            down, up = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
            pair = make_pair(target, down, up, layer.scaling["default"])
            set_pairs(target.layer, [*getattr(target.layer, "lora_pairs", ()), pair])
