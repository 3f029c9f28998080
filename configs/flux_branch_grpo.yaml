# @package actor_rollout_ref
# BranchGRPO on FLUX.1: each group is one tree, which splits in two at four steps.
model:
  path: black-forest-labs/FLUX.1-dev
  algorithm: dance_grpo
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 16
  tensor_model_parallel_size: 1
  pipeline: {height: 720, width: 720, num_inference_steps: 20, guidance_scale: 3.5}
  algo: {sde_type: dance_sde, noise_level: 0.3, sde_window_size: null}
  engine_kwargs:
    omni_rollout:
      branch_points: [0, 3, 6, 9]
