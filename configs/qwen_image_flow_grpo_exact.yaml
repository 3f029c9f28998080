# @package actor_rollout_ref
# The Qwen-Image recipe with log-probs that the trainer reproduces exactly in bfloat16.
# Add algorithm.rollout_correction.bypass_mode=true, and the trainer does not compute them again.
model:
  path: Qwen/Qwen-Image
  algorithm: flow_grpo
  lora_rank: 64
  lora_alpha: 128
  target_modules: [to_q, to_k, to_v, to_out.0, add_q_proj, add_k_proj, add_v_proj, to_add_out,
                   img_mlp.net.0.proj, img_mlp.net.2, txt_mlp.net.0.proj, txt_mlp.net.2]
actor:
  ppo_micro_batch_size_per_gpu: ${..rollout.log_prob_micro_batch_size_per_gpu}
  shuffle: false
  fsdp_config: {model_dtype: bfloat16}
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 16
  log_prob_micro_batch_size_per_gpu: 16
  load_format: safetensors
  tensor_model_parallel_size: 1
  pipeline: {height: 512, width: 512, num_inference_steps: 10, true_cfg_scale: 4.0, max_sequence_length: 256}
  algo: {sde_type: sde, noise_level: 1.2, sde_window_size: 2, sde_window_range: [0, 5]}
  engine_kwargs:
    omni_rollout:
      exact_batch: ${...log_prob_micro_batch_size_per_gpu}
