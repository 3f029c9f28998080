# The Qwen-Image recipe, scaled to the toy model that ships with the package.
model:
  algorithm: flow_grpo
rollout:
  n: 8
  dtype: float32
  enforce_eager: true
  pipeline: {height: 64, width: 64, num_inference_steps: 10, true_cfg_scale: 2.0}
  algo: {sde_type: sde, noise_level: 0.7, sde_window_size: 2, sde_window_range: [0, 5]}
