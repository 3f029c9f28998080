"""The keys of verl-omni's Qwen-Image script that bear on a rollout."""

from omegaconf import OmegaConf

from omni_rollout.tiny.shapes import TOY_MODEL

MICRO_BATCH = "actor.ppo_micro_batch_size_per_gpu"
OLD_MICRO_BATCH = "rollout.log_prob_micro_batch_size_per_gpu"
OPTIONS = "rollout.engine_kwargs.omni_rollout"
CLIP = "actor.diffusion_loss.clip_ratio"
BYPASS = {"algorithm.rollout_correction.bypass_mode": True}
SCRIPT = {
    "algorithm.rollout_correction.bypass_mode": False,
    "data.train_batch_size": 32,
    "trainer": {"nnodes": 1, "n_gpus_per_node": 4},
    "model": {"path": str(TOY_MODEL), "lora_rank": 8, "target_modules": ["to_q"]},
    "model.attn_backend": "_flash_3_varlen_hub",
    "model.pipeline.guidance_scale": "${oc.select:actor_rollout_ref.rollout.pipeline.guidance_scale,null}",
    "actor": {"strategy": "fsdp", "ppo_mini_batch_size": 16, "shuffle": False, "fsdp_config": {"model_dtype": "bf16"}},
    MICRO_BATCH: 16,
    CLIP: 1e-5,
    "rollout": {"name": "omni_rollout", "n": 16, "load_format": "safetensors", "calculate_log_probs": False},
    "rollout.pipeline": {"height": 64, "width": 64, "num_inference_steps": 10, "guidance_scale": None},
    "rollout.algo": {"noise_level": 1.2, "sde_window_size": 2, "sde_window_range": [0, 5]},
    "rollout.val_kwargs": {"pipeline": {}, "algo": {"noise_level": 0}},
    "rollout.engine_kwargs": {"vllm_omni": {}},
    OLD_MICRO_BATCH: 32,
}


def script(changes=None):
    """As Hydra hands it to a trainer's `main`. Keys under `actor_rollout_ref` are written without it."""
    whole = OmegaConf.create({})
    for key, value in (*SCRIPT.items(), *(changes or {}).items()):
        is_inner = key.partition(".")[0] in ("model", "actor", "rollout")
        OmegaConf.update(whole, f"actor_rollout_ref.{key}" if is_inner else key, value)
    OmegaConf.set_struct(whole, True)
    return whole


def as_architecture(name):
    """A checkpoint that is not on this machine."""
    return {"model.path": "/elsewhere", "model.architecture": name}
