# @package actor_rollout_ref
# Flow-GRPO on LTX-2.3 with all four kinds of guidance, from text or an image.
# verl-omni replays plain CFG only, so this is for a trainer that uses compute_log_probs.
model:
  path: dg845/LTX-2.3-Diffusers
  algorithm: flow_grpo
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 8
  pipeline:
    {height: 256, width: 384, num_frames: 81, num_inference_steps: 24, guidance_scale: 3.0, max_sequence_length: 1024}
  algo: {sde_type: cps, noise_level: 0.8, sde_window_size: 3, sde_window_range: [0, 10]}
  engine_kwargs:
    omni_rollout:
      sampling: {audio_guidance_scale: 7.0, stg_scale: 1.0, modality_scale: 3.0, guidance_rescale: 0.7}
