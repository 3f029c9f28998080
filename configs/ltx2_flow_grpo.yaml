# @package actor_rollout_ref
# Flow-GRPO on LTX-2.3's video and sound, with the settings of verl-omni's recipe.
model:
  path: dg845/LTX-2.3-Diffusers
  algorithm: flow_grpo
  lora_rank: 64
  lora_alpha: 128
  target_modules: [to_q, to_k, to_v, to_out.0, net.0.proj, net.2]
actor:
  fsdp_config: {wrap_policy: {transformer_layer_cls_to_wrap: [LTX2VideoTransformerBlock]}}
rollout:
  name: omni_rollout
  calculate_log_probs: true
  n: 8
  load_format: safetensors
  layered_summon: true
  tensor_model_parallel_size: 1
  agent: {default_agent_loop: ltx2_diffusion_single_turn_agent}
  pipeline:
    {height: 256, width: 384, num_frames: 81, num_inference_steps: 24, guidance_scale: 4.0, max_sequence_length: 1024}
  algo:
    {sde_type: cps, noise_level: 0.8, sde_window_size: 3, sde_window_range: [0, 10], sde_contiguous: false}
