# @package actor_rollout_ref
# DanceGRPO on Wan 2.2 from an image, with the sampling of the text-to-video recipe.
model:
  path: Wan-AI/Wan2.2-I2V-A14B-Diffusers
  algorithm: dance_grpo
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 8
  pipeline: {height: 480, width: 832, num_frames: 33, num_inference_steps: 10, guidance_scale: 3.5}
  algo: {sde_type: dance_sde, noise_level: 1.2, sde_window_size: 2, sde_window_range: [0, 5]}
