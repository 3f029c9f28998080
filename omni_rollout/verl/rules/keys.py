"""What becomes of each key of verl-omni's diffusion rollout config. docs/reference/configuration.md lists them."""

from collections.abc import Iterator, Mapping
from typing import Any

from omni_rollout.api.config import RolloutConfig
from omni_rollout.diffusion.launching.refusals import INEXACT, UNSERVED

HONOURED = {*RolloutConfig.model_fields, "name", "prometheus", "ulysses_degree", "llm_calculate_log_probs"}
REFUSED = {key.partition(".")[0] for key in (*INEXACT, *UNSERVED)}
TRAINERS_OWN = {
    *("mode", "nnodes", "n_gpus_per_node", "n", "prompt_length", "max_prompt_embed_length", "calculate_log_probs"),
    *("log_prob_micro_batch_size_per_gpu", "log_prob_use_dynamic_bsz", "log_prob_max_token_len_per_gpu"),
    *("rollout_adapter", "layered_summon", "checkpoint_engine", "agent", "multi_turn"),
}
WITHOUT_MEANING = {
    *("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "max_model_len", "logprobs_mode"),
    *("max_num_batched_tokens", "enable_chunked_prefill", "enable_prefix_caching", "cudagraph_capture_sizes"),
    *("scheduling_policy", "skip_tokenizer_init", "step_execution"),
}


def unknown_keys(rollout: Mapping[str, Any]) -> Iterator[str]:
    """A message for each key that a newer verl-omni sets. Only its diffusion config has `val_kwargs.pipeline`."""
    if "pipeline" in (rollout.get("val_kwargs") or {}):
        for key in sorted(rollout.keys() - HONOURED - REFUSED - TRAINERS_OWN - WITHOUT_MEANING):
            if rollout[key] and not key.startswith("_"):
                yield f"rollout.{key} is {rollout[key]!r:.60}, and this engine does not know it; unset it to be sure"
