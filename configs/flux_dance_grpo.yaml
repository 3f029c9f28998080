# @package actor_rollout_ref
# DanceGRPO on FLUX.1: noise at every step but the last, from a first latent that the group shares.
model:
  path: black-forest-labs/FLUX.1-dev
  algorithm: dance_grpo
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 12
  tensor_model_parallel_size: 1
  pipeline: {height: 720, width: 720, num_inference_steps: 16, guidance_scale: 3.5}
  algo: {sde_type: dance_sde, noise_level: 0.3, sde_window_size: null}
