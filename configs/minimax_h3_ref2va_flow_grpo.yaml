# @package actor_rollout_ref
# Flow-GRPO on MiniMax-H3 from reference images, videos and sounds, for a trainer that uses compute_log_probs.
model:
  path: MiniMaxAI/MiniMax-H3
  algorithm: flow_grpo
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 8
  tensor_model_parallel_size: 2
  pipeline: {height: 256, width: 384, num_frames: 121, num_inference_steps: 10, max_sequence_length: 1024}
  algo: {sde_type: cps, noise_level: 0.8, sde_window_size: 2, sde_window_range: [0, 5]}
  engine_kwargs:
    omni_rollout:
      sampling: {task: ref2va, reference_image_short_edge: 512}
