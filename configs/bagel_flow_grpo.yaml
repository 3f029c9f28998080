# @package actor_rollout_ref
# Flow-GRPO on BAGEL, with the settings of verl-omni's recipe. Its data needs a prompt_token_ids column.
model:
  path: ByteDance-Seed/BAGEL-7B-MoT
  tokenizer_path: ByteDance-Seed/BAGEL-7B-MoT
  architecture: OmniBagelForConditionalGeneration
  algorithm: flow_grpo
  lora_rank: 64
  lora_alpha: 128
  target_modules: [q_proj_moe_gen, k_proj_moe_gen, v_proj_moe_gen, o_proj_moe_gen]
  fsdp_layer_prefixes: [layers.]
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 16
  load_format: safetensors
  layered_summon: true
  tensor_model_parallel_size: 1
  pipeline: {height: 512, width: 512, num_inference_steps: 15, max_sequence_length: 256}
  algo: {sde_type: sde, noise_level: 0.7, sde_window_size: 2, sde_window_range: [0, 7]}
