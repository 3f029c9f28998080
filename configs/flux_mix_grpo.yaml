# @package actor_rollout_ref
# MixGRPO on FLUX.1: a window of four noisy steps that slides as training goes on.
model:
  path: black-forest-labs/FLUX.1-dev
  algorithm: mix_grpo
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 12
  tensor_model_parallel_size: 1
  pipeline: {height: 720, width: 720, num_inference_steps: 25, guidance_scale: 3.5}
  algo:
    sde_type: sde
    noise_level: 0.7
    sde_window_size: 4
    sde_window_range: [0, 24]
    sample_strategy: progressive
    iters_per_group: 25
  engine_kwargs:
    omni_rollout:
      sampling: {share_start: true}
