"""What becomes of each key of verl-omni's diffusion rollout config. docs/reference/configuration.md lists them."""

from collections.abc import Iterator, Mapping
from typing import Any

from omni_rollout.api.config import RolloutConfig
from omni_rollout.base.findings import Finding
from omni_rollout.diffusion.launching.refusals import INEXACT, UNSERVED
from omni_rollout.verl.trainer_defaults import default_rollouts, stands_at_default

HONOURED = {*RolloutConfig.model_fields, "name", "prometheus", "ulysses_degree", "llm_calculate_log_probs"}
REFUSED = {key.partition(".")[0] for key in (*INEXACT, *UNSERVED)}
TRAINERS_OWN = {
    *("mode", "nnodes", "n_gpus_per_node", "n", "prompt_length", "max_prompt_embed_length", "calculate_log_probs"),
    *("log_prob_micro_batch_size_per_gpu", "log_prob_use_dynamic_bsz", "log_prob_max_token_len_per_gpu"),
    *("rollout_adapter", "layered_summon", "checkpoint_engine", "agent", "multi_turn"),
    # Dual GRPO's agent loop sends these with each request.
    *("m", "ar", "ar_calculate_log_probs"),
}
WITHOUT_MEANING = {
    *("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "max_model_len", "logprobs_mode"),
    *("max_num_batched_tokens", "enable_chunked_prefill", "enable_prefix_caching", "cudagraph_capture_sizes"),
    *("scheduling_policy", "skip_tokenizer_init", "step_execution"),
    *("enable_prompt_embed_cache", "prompt_embed_cache_size", "enable_prompt_embed_cache_routing_affinity"),
}


def judge_keys(rollout: Mapping[str, Any]) -> Iterator[Finding]:
    """The keys that a newer verl-omni has. Only its diffusion config has `val_kwargs.pipeline`."""
    if (rollout.get("checkpoint_engine") or {}).get("backend") == "delta_sharded":
        message = "verl allows rollout.checkpoint_engine.backend=delta_sharded for its own engines alone"
        yield Finding("FAIL", "config", f"{message}; set it to verl-omni's omni_delta_sharded, or to nccl")
    if "pipeline" not in (rollout.get("val_kwargs") or {}):
        return
    for key in sorted(rollout.keys() - HONOURED - REFUSED - TRAINERS_OWN - WITHOUT_MEANING):
        if key.startswith("_") or rollout[key] is None or stands_at_default(key, rollout[key]):
            continue
        message = f"rollout.{key} is {rollout[key]!r:.60}, and this engine does not serve it"
        if default_rollouts():
            yield Finding("FAIL", "config", f"{message}; leave it at the trainer's default")
        elif rollout[key]:
            yield Finding("warn", "config", f"{message}; a launch refuses it unless it is the trainer's default")
