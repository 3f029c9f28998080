"""Settings under which the trainer would replay something else than was sampled, with no error."""

from collections.abc import Iterator

from omni_rollout.base.validation import as_dict
from omni_rollout.diffusion.launching.refusals import other_transformer
from omni_rollout.pipelines.storage.model_index import BAGEL_ARCHITECTURE
from omni_rollout.verl.trainer_config import TrainerConfig

# The trainer replays with its own copies of these, under `model.pipeline` and `model.algo`.
COPIED = {
    "pipeline": (
        "height",
        "width",
        "num_inference_steps",
        "true_cfg_scale",
        "guidance_scale",
        "num_frames",
        "frame_rate",
    ),
    "algo": ("noise_level", "sde_type"),
}
GUIDANCE_KEYS = (
    *("stg_scale", "modality_scale", "guidance_rescale", "guidance_scale_2"),
    *("audio_guidance_scale", "audio_stg_scale", "audio_modality_scale", "audio_guidance_rescale"),
)


def disagreements(trainer: TrainerConfig) -> Iterator[str]:
    """Each names the keys, and says what to set."""
    if not trainer.is_diffusion:
        yield from _temperature(trainer)
        return
    for rule in (_copied_keys, _unknown_sampling, _wans_guidance, _other_weights, _mixed_prompts, _second_transformer):
        yield from rule(trainer)


def _temperature(trainer: TrainerConfig) -> Iterator[str]:
    is_raw = trainer.rollout.get("logprobs_mode") == "raw_logprobs"
    if trainer.bypasses and is_raw and trainer.rollout.get("temperature", 1) != 1:
        yield "the trainer's log-probs follow rollout.temperature; set rollout.logprobs_mode=processed_logprobs"


def _copied_keys(trainer: TrainerConfig) -> Iterator[str]:
    for section, keys in COPIED.items():
        ours, theirs = trainer.rollout.get(section) or {}, as_dict(trainer.model.get(section), f"model.{section}")
        for key in keys:
            if key in ours and key in theirs and ours[key] != theirs[key]:
                yield (
                    f"rollout.{section}.{key} is {ours[key]} and model.{section}.{key} is {theirs[key]}; "
                    "set only the rollout's, which the model's follows"
                )
            if key in trainer.server.options.sampling and key not in ours:
                yield f"the trainer never sees engine_kwargs.omni_rollout.sampling.{key}; set rollout.{section}.{key}"


def _unknown_sampling(trainer: TrainerConfig) -> Iterator[str]:
    # Only a trainer's config has this key.
    if "val_kwargs" not in trainer.rollout or not trainer.has_log_probs:
        return
    for key in ("flow_shift", "sigmas"):
        if trainer.server.sampling_defaults.get(key):
            yield f"the trainer builds its own table of sigmas, and does not know {key}; unset it"
    for key in GUIDANCE_KEYS:
        if trainer.server.options.sampling.get(key) is not None:
            yield f"the trainer replays plain CFG, and not {key}; move it from `sampling` to `validation_sampling`"


def _wans_guidance(trainer: TrainerConfig) -> Iterator[str]:
    if trainer.architecture != "WanPipeline":
        return
    pipeline = trainer.server.rollout.pipeline
    rolled = 5.0 if pipeline.get("guidance_scale") is None else pipeline["guidance_scale"]
    trained = pipeline.get("true_cfg_scale") or 1.0
    if max(rolled, 1) != max(trained, 1):
        yield (
            f"Wan rolls out with guidance_scale={rolled} and trains with true_cfg_scale={trained}; "
            "set both in rollout.pipeline to one value"
        )


def _other_weights(trainer: TrainerConfig) -> Iterator[str]:
    model, server, has_lora = trainer.model, trainer.server, trainer.model.get("lora_rank")
    if model.get("transformer_subfolder") not in (None, "transformer"):
        yield "the trainer sends its weights as `transformer` whichever it trains; unset model.transformer_subfolder"
    keeps_its_base = has_lora and not server.weights_arrive_by_sync
    if keeps_its_base and trainer.family and other_transformer(trainer.family, server) == "model.config_path":
        yield (
            f"the trainer adapts the transformer in model.config_path, {server.model.config_path}, and the engine "
            "would adapt model.path's; put that transformer in model.path, and unset model.config_path"
        )
    if trainer.has_log_probs and (adapter := trainer.rollout.get("rollout_adapter")) not in (None, "default"):
        yield f"rollout.rollout_adapter is {adapter}, and the trainer replays the default adapter; unset it"
    if not trainer.actor("strategy") or has_lora:
        return
    if server.options.lora:
        yield (
            "the engine would keep the adapter in engine_kwargs.omni_rollout.lora, which the trainer does not have; "
            "unset it, or set model.lora_adapter_path and model.lora_rank instead"
        )
    if trainer.actor("strategy") == "fsdp2" and server.rollout.dtype != "bfloat16":
        yield (
            "under FSDP2, verl-omni rounds full weights to bfloat16 as it sends them, and rollout.dtype is "
            f"{server.rollout.dtype}; set it to bfloat16, or actor.strategy=fsdp"
        )


def _mixed_prompts(trainer: TrainerConfig) -> Iterator[str]:
    """verl-omni's BAGEL puts each image after the longest prompt of its micro-batch, and not after its own."""
    if trainer.architecture != BAGEL_ARCHITECTURE or not (training := trainer.actor("ppo_micro_batch_size_per_gpu")):
        return
    sizes = training, trainer.rollout.get("log_prob_micro_batch_size_per_gpu") or training
    if trainer.actor("shuffle") or any((trainer.rollout.get("n") or 1) % size for size in sizes):
        yield (
            "verl-omni gives BAGEL wrong log-probs where a micro-batch mixes prompts of unlike lengths; "
            "set actor.shuffle=false, and make rollout.n a multiple of both micro-batch sizes"
        )


def _second_transformer(trainer: TrainerConfig) -> Iterator[str]:
    """verl-omni loads one transformer, and replays every step with it."""
    family, settings = trainer.family, trainer.settings
    if family is None or not trainer.actor("strategy") or not settings.has_window:
        return
    timesteps = family.cached_schedule(settings).timesteps
    low, high = settings.sde_window_range or (0, len(timesteps))
    steps = range(low, min(high, len(timesteps))) if settings.sde_window_size else range(len(timesteps))
    if others := [step for step in steps if family.transformer_at(timesteps[step]) != "transformer"]:
        yield (
            f"from step {others[0]} on, the rollout uses {family.transformer_at(timesteps[others[0]])}, and "
            "verl-omni replays with the first transformer alone; set rollout.algo.sde_window_size, and end "
            f"rollout.algo.sde_window_range at {others[0]}"
        )
