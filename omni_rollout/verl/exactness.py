"""Settings of verl-omni's trainer under which exact mode's log-probs are no longer the trainer's own."""

from collections.abc import Iterator, Mapping
from typing import Any

from omni_rollout.api.config import SHORT_DTYPES, ServerConfig
from omni_rollout.pipelines.storage.model_index import BAGEL_ARCHITECTURE

HAS_POSITION_TABLES = ("StableDiffusion3Pipeline", "FluxPipeline", "WanPipeline")
"""The trainer rounds them with its stored weights."""
PADS_EVERY_PROMPT_ALIKE = (*HAS_POSITION_TABLES, "LTX2Pipeline")


def inexact_settings(
    config: ServerConfig, attention: str | None, architecture: str | None, actor: Mapping[str, Any], bypass: bool
) -> Iterator[str]:
    """Each says what to set. A replica is not told of `actor`, and judges the rest."""
    if (rows := config.options.exact_batch) is None:
        return
    if architecture == BAGEL_ARCHITECTURE and attention is not None:
        yield "verl-omni's BAGEL is a module of its own, whose sums the engine does not repeat; unset exact_batch"
    fsdp, dtype = actor.get("fsdp_config") or {}, config.rollout.dtype
    sizes = {
        "actor.ppo_micro_batch_size_per_gpu": actor.get("ppo_micro_batch_size_per_gpu"),
        "rollout.log_prob_micro_batch_size_per_gpu": None
        if bypass
        else config.given.get("log_prob_micro_batch_size_per_gpu"),
    }
    for key, size in sizes.items():
        if size not in (None, rows):
            yield f"{key} is {size}, and kernels round differently in each shape; set it to exact_batch, {rows}"
    if attention not in (None, "native"):
        yield f"the engine's exact steps use PyTorch's attention, not {attention}; set model.attn_backend=native"
    if architecture not in PADS_EVERY_PROMPT_ALIKE:
        mixing = "so a micro-batch mixes prompts, and pads the shorter ones"
        if (group := config.given.get("n") or rows) % rows:
            yield f"rollout.n is {group}, {mixing}; make it a multiple of exact_batch, {rows}"
        if actor.get("shuffle"):
            yield f"actor.shuffle is on, {mixing}; set it to false"
    if (fsdp.get("ulysses_sequence_parallel_size") or 1) > 1:
        yield "sequence parallelism pads the text; set actor.fsdp_config.ulysses_sequence_parallel_size=1"
    if not fsdp:
        return
    mixed = fsdp.get("mixed_precision") or {}
    dtypes = {"mixed_precision.param_dtype": mixed.get("param_dtype") or "bf16"}
    if architecture in HAS_POSITION_TABLES:
        dtypes["model_dtype"] = fsdp.get("model_dtype") or "fp32"
    if architecture == "WanPipeline" and actor.get("strategy") == "fsdp":
        dtypes["mixed_precision.buffer_dtype"] = mixed.get("buffer_dtype") or "fp32"
    for key, theirs in dtypes.items():
        if SHORT_DTYPES.get(theirs, theirs) != dtype:
            yield f"the trainer computes with {key}={theirs}; set actor.fsdp_config.{key}={dtype}"
