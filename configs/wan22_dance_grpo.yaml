# @package actor_rollout_ref
# DanceGRPO on Wan 2.2, with the settings of verl-omni's recipe. A group shares its first latent.
model:
  path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
  algorithm: dance_grpo
  custom_chat_template: "{% for message in messages if message.role == 'user' %}{{ message.content }}{% endfor %}</s>"
actor:
  # Wan reads a dtype off its time embedder's parameters, which FSDP hides unless it wraps them.
  fsdp_config: {wrap_policy: {min_num_params: 10000}}
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 8
  load_format: safetensors
  tensor_model_parallel_size: 1
  pipeline:
    height: 704
    width: 1280
    num_frames: 9
    num_inference_steps: 10
    max_sequence_length: 1024
    guidance_scale: 5.0
    true_cfg_scale: 5.0  # verl-omni's trainer reads the guidance from here
  algo: {sde_type: dance_sde, noise_level: 1.2, sde_window_size: 2, sde_window_range: [0, 5]}
  engine_kwargs:
    omni_rollout: {max_batch_tokens: 16384}  # so that videos are decoded one at a time: each takes 20 GiB
