# @package actor_rollout_ref
# DiffusionNFT on MiniMax-H3's video and sound, with the settings of verl-omni's recipe.
# The trainer also needs algorithm.trainer_type=direct_preference.
model:
  path: MiniMaxAI/MiniMax-H3
  architecture: MiniMaxH3Pipeline
  algorithm: diffusion_nft
  model_type: diffusion_nft_model
  lora_rank: 64
  lora_alpha: 128
  policy_state_adapters: [default, old]
  target_modules: [to_q, to_k, to_v, to_out.0, ff.net.0.proj, ff.net.2]
  fsdp_layer_prefixes: [transformer_blocks., token_refiner.refiner_blocks.]
actor:
  strategy: fsdp2
  fsdp_config: {wrap_policy: {transformer_layer_cls_to_wrap: [MiniMaxH3TransformerBlock, MiniMaxH3TokenRefinerBlock]}}
rollout:
  name: omni_rollout
  calculate_log_probs: false
  n: 16
  load_format: safetensors
  layered_summon: true
  rollout_adapter: old
  tensor_model_parallel_size: 2
  agent: {default_agent_loop: minimax_h3_diffusion_single_turn_agent}
  pipeline: {height: 256, width: 384, num_frames: 121, num_inference_steps: 10, max_sequence_length: 1024}
