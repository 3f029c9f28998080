# @package actor_rollout_ref
# Dual GRPO on Qwen-Image: the text encoder is a policy too, and writes a response beside each image.
model:
  path: Qwen/Qwen-Image
  algorithm: dual_grpo
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 16
  pipeline: {height: 512, width: 512, num_inference_steps: 10, true_cfg_scale: 4.0, max_sequence_length: 256}
  algo: {sde_type: sde, noise_level: 1.2, sde_window_size: 2, sde_window_range: [0, 5]}
