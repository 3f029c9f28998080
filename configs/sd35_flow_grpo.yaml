# @package actor_rollout_ref
# Flow-GRPO on SD3.5 Medium, with the settings of verl-omni's OCR recipe.
model:
  path: stabilityai/stable-diffusion-3.5-medium
  algorithm: flow_grpo
  lora_rank: 32
  lora_alpha: 64
  target_modules: [to_q, to_k, to_v, to_out.0, add_q_proj, add_k_proj, add_v_proj, to_add_out]
  custom_chat_template: "{% for message in messages if message.role == 'user' %}{{ message.content }}{% endfor %}"
  extra_tokenizers:
    clip: {path: tokenizer, max_length: 77}
    clip_2: {path: tokenizer_2, max_length: 77}
    t5: {path: tokenizer_3, max_length: 256}
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 8
  load_format: safetensors
  tensor_model_parallel_size: 1
  max_prompt_embed_length: 333  # CLIP's 77 tokens and T5's 256
  pipeline: {height: 384, width: 384, num_inference_steps: 10, guidance_scale: 1.0, max_sequence_length: 256}
  algo: {sde_type: cps, noise_level: 0.8, sde_window_size: 3, sde_window_range: [0, 5]}
