# @package actor_rollout_ref
# Flow-GRPO on Z-Image, with the sampling of the Qwen-Image recipe. It is a starting point, and has not been tuned.
model:
  path: Tongyi-MAI/Z-Image
  algorithm: flow_grpo
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 16
  pipeline: {height: 512, width: 512, num_inference_steps: 10, guidance_scale: 3.0}
  algo: {sde_type: sde, noise_level: 1.2, sde_window_size: 2, sde_window_range: [0, 5]}
