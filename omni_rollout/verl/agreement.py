"""Settings on which verl-omni's trainer and the rollout would disagree, with no error that names them."""

from collections.abc import Iterator, Mapping
from typing import Any

from omni_rollout.api.config import ServerConfig, is_dummy
from omni_rollout.base.validation import as_dict
from omni_rollout.verl.exactness import inexact_settings

# The trainer replays with its own copies of these, under `model.pipeline` and `model.algo`.
COPIED = {
    "pipeline": ("height", "width", "num_inference_steps", "true_cfg_scale", "guidance_scale", "num_frames"),
    "algo": ("noise_level", "sde_type"),
}
GUIDANCE_KEYS = (
    *("stg_scale", "modality_scale", "guidance_rescale", "guidance_scale_2"),
    *("audio_guidance_scale", "audio_stg_scale", "audio_modality_scale", "audio_guidance_rescale"),
)


def disagreements(rollout: Mapping[str, Any], model: Any, architecture: str | None = None) -> Iterator[str]:
    """Each names the keys and says what to set. `architecture` is the checkpoint's, where the config has none."""
    options = (rollout.get("engine_kwargs") or {}).get("omni_rollout") or {}
    for section, keys in COPIED.items():
        ours, theirs = rollout.get(section) or {}, as_dict(_get(model, section), f"model.{section}")
        for key in keys:
            if key in ours and key in theirs and ours[key] != theirs[key]:
                yield (
                    f"rollout.{section}.{key} is {ours[key]} and model.{section}.{key} is {theirs[key]}; "
                    "set only the rollout's, which the model's follows"
                )
            if key in (options.get("sampling") or {}) and key not in ours:
                yield f"the trainer never sees engine_kwargs.omni_rollout.sampling.{key}; set rollout.{section}.{key}"
    is_shifted = (options.get("sampling") or {}).get("flow_shift") or (rollout.get("pipeline") or {}).get("flow_shift")
    if is_shifted and "val_kwargs" in rollout and _get(model, "algorithm") not in ("diffusion_nft", "dpo"):
        yield "the trainer builds its own table of sigmas, and does not know flow_shift; unset it"
    if "val_kwargs" in rollout and _get(model, "algorithm") not in ("diffusion_nft", "dpo"):
        for key in (key for key in GUIDANCE_KEYS if (options.get("sampling") or {}).get(key) is not None):
            yield f"the trainer replays plain CFG, and not {key}; move it from `sampling` to `validation_sampling`"
    if _get(model, "transformer_subfolder") not in (None, "transformer"):
        yield "the trainer sends its weights as `transformer` whichever it trains; unset model.transformer_subfolder"

    pipeline = rollout.get("pipeline") or {}
    if (architecture or _get(model, "architecture")) == "WanPipeline":
        rolled = 5.0 if pipeline.get("guidance_scale") is None else pipeline["guidance_scale"]
        trained = pipeline.get("true_cfg_scale") or 1.0
        if max(rolled, 1) != max(trained, 1):
            yield (
                f"Wan rolls out with guidance_scale={rolled} and trains with true_cfg_scale={trained}; "
                "set both in rollout.pipeline to one value"
            )


def dummy_load_doubts(rollout: Mapping[str, Any], model: Any) -> Iterator[str]:
    """A replica is not told the trainer's strategy, and the trainer's own error names no key."""
    if "pipeline" in rollout and _get(model, "lora_rank") and is_dummy(rollout.get("load_format")):
        yield (
            "verl-omni can send a LoRA's base weights only with strategy=fsdp2 and no layered_summon; "
            "if its first sync fails, set rollout.load_format=safetensors"
        )


def inexact_in_a_replica(rollout: Mapping[str, Any], model: Any) -> Iterator[str]:
    config = ServerConfig.read(rollout, model)
    return inexact_settings(config, _get(model, "attn_backend"), _get(model, "architecture"), {}, bypass=False)


def _get(config: Any, key: str) -> Any:
    return config.get(key) if hasattr(config, "get") else getattr(config, key, None)
