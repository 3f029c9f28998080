"""When exact mode's log-probs are the trainer's own, and when `bypass_mode` can do without that."""

from collections.abc import Iterator

from omni_rollout.base.findings import Finding
from omni_rollout.pipelines.storage.model_index import WITHOUT_DIFFUSERS
from omni_rollout.verl.gaps import ACCEPT_IT, NORMAL_GAPS, clip_range, is_far_inside
from omni_rollout.verl.trainer_config import TrainerConfig
from omni_rollout.verl.whole_config import BYPASS_MODE

HAS_POSITION_TABLES = ("StableDiffusion3Pipeline", "FluxPipeline", "WanPipeline")
"""The trainer rounds them with its stored weights."""
PADS_EVERY_PROMPT_ALIKE = (*HAS_POSITION_TABLES, "LTX2Pipeline")
UNPROVED_WHEN_SPLIT = (
    "ulysses_degree gives every matrix product fewer rows than the trainer's, and a GPU may then choose other "
    "kernels, so exactness is unproved there; run omni-rollout selftest with this config"
)


def judge_exactness(trainer: TrainerConfig) -> Iterator[Finding]:
    options = trainer.server.options
    if options.exact_batch:
        for obstacle in (*obstacles(trainer), *_other_micro_batches(trainer, options.exact_batch)):
            yield Finding("warn" if options.accept_gap else "FAIL", "config", f"exact_batch is set, but {obstacle}")
        if trainer.server.parallelism.ulysses_degree > 1:
            yield Finding("warn", "config", UNPROVED_WHEN_SPLIT)
        return
    clip, usual = clip_range(trainer.whole), NORMAL_GAPS[mode_of(trainer)]
    if not trainer.bypasses or not trainer.is_half_precision or clip is None or is_far_inside(usual, clip):
        return
    rows = trainer.actor("ppo_micro_batch_size_per_gpu") or "the actor's micro-batch"
    why = ". Also, ".join(obstacles(trainer)) or f"it is off; set engine_kwargs.omni_rollout.exact_batch to {rows}"
    message = f"under bypass_mode, half precision's gap of up to {usual:.0e} would clip ratios at {clip:g}"
    if options.accept_gap:
        yield Finding("warn", "config", f"{message}, which accept_gap allows")
    else:
        cure = f"Exact mode closes the gap, but {why}. Otherwise set {BYPASS_MODE}=false, or {ACCEPT_IT}"
        yield Finding("FAIL", "config", f"{message}. {cure}")


def mode_of(trainer: TrainerConfig) -> str:
    """Its key in NORMAL_GAPS."""
    precision = "half precision" if trainer.is_half_precision else "float32"
    if not trainer.is_diffusion:
        return f"tokens in {precision}"
    return "exact mode" if trainer.server.options.exact_batch else precision


def obstacles(trainer: TrainerConfig) -> Iterator[str]:
    """What keeps exact mode from giving this trainer's log-probs. Each says what to set, if anything helps."""
    if not trainer.is_diffusion:
        yield "a token policy has no exact mode"
        return
    if (name := WITHOUT_DIFFUSERS.get(trainer.architecture or "")) and trainer.model.get("attn_backend"):
        yield f"verl-omni's {name} is a module of its own, whose sums the engine does not repeat"
        return
    if trainer.actor("strategy") == "veomni":
        yield "VeOmni has modules of its own, whose sums the engine does not repeat; set actor.strategy=fsdp2"
    if trainer.server.parallelism.tensor_ranks > 1:
        yield "sharded layers sum in another order; set rollout.tensor_model_parallel_size=1, or use ulysses_degree"
    if (trainer.model.get("lora") or {}).get("merge"):
        yield "the engine would get a merged adapter, which rounds differently; set model.lora.merge=false"
    if trainer.model.get("use_regional_compile"):
        yield "the trainer's compiled blocks round differently; set model.use_regional_compile=false"
    yield from _padding(trainer)
    yield from _dtypes(trainer)


def _padding(trainer: TrainerConfig) -> Iterator[str]:
    rows = trainer.server.options.exact_batch or trainer.actor("ppo_micro_batch_size_per_gpu") or 1
    if trainer.architecture not in PADS_EVERY_PROMPT_ALIKE:
        mixing = "so a micro-batch mixes prompts, and pads the shorter ones"
        if (group := trainer.rollout.get("n") or rows) % rows:
            yield f"rollout.n is {group}, {mixing}; make it a multiple of actor.ppo_micro_batch_size_per_gpu, {rows}"
        if trainer.actor("shuffle"):
            yield f"actor.shuffle is on, {mixing}; set it to false"
    if (trainer.actor("fsdp_config.ulysses_sequence_parallel_size") or 1) > 1:
        yield "sequence parallelism pads the text; set actor.fsdp_config.ulysses_sequence_parallel_size=1"


def _dtypes(trainer: TrainerConfig) -> Iterator[str]:
    if not trainer.actor("fsdp_config"):
        return
    defaults = {"mixed_precision.param_dtype": "bf16"}
    if trainer.architecture in HAS_POSITION_TABLES:
        defaults["model_dtype"] = "fp32"
    if trainer.architecture == "WanPipeline" and trainer.actor("strategy") == "fsdp":
        defaults["mixed_precision.buffer_dtype"] = "fp32"
    for key, default in defaults.items():
        if (theirs := trainer.actor_dtype(key, default)) != (ours := trainer.server.rollout.dtype):
            yield f"the trainer computes with {key}={theirs}; set actor.fsdp_config.{key}={ours}"


def _other_micro_batches(trainer: TrainerConfig, rows: int) -> Iterator[str]:
    sizes = {
        "actor.ppo_micro_batch_size_per_gpu": trainer.actor("ppo_micro_batch_size_per_gpu"),
        "rollout.log_prob_micro_batch_size_per_gpu": trainer.rollout.get("log_prob_micro_batch_size_per_gpu"),
    }
    for key, size in sizes.items():
        if size not in (None, rows):
            yield f"{key} is {size}, and kernels round differently in each shape; set it to exact_batch, {rows}"
