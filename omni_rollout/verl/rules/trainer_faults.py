"""Settings with which the trainer would fail, after it has taken its GPUs and with an error that names no key."""

from collections.abc import Iterator

from torch import nn

from omni_rollout.api.config import is_dummy
from omni_rollout.base.upstream import has_older_diffusers, installed
from omni_rollout.pipelines.registry import family_class
from omni_rollout.pipelines.storage.model_index import BAGEL_ARCHITECTURE
from omni_rollout.verl.batches import Batches
from omni_rollout.verl.trainer_config import TrainerConfig
from omni_rollout.verl.versions import TRIED
from omni_rollout.weights.lora_config import ALL_LINEAR, LoraSettings

FSDP2_UNITS = ("transformer_blocks.", "single_transformer_blocks.", "blocks.")
NEED_THE_OLD_MEAN = ("flow_dppo", "grpo_guard")
"""Losses that read `old_prev_sample_mean`, which only the trainer's own pass gives."""


def trainer_faults(trainer: TrainerConfig) -> Iterator[str]:
    # Under bypass_mode too, the trainer recomputes the old log-probs now and then.
    yield from Batches.read(trainer.whole).faults(recomputes=trainer.has_log_probs)
    if trainer.bypasses and not trainer.rollout.get("calculate_log_probs"):
        yield "bypass_mode trains on the rollout's log-probs; set rollout.calculate_log_probs=true"
    if trainer.is_diffusion:
        for rule in (_losses, _attention, _unsent_weights, _embeddings, _families):
            yield from rule(trainer)


def _losses(trainer: TrainerConfig) -> Iterator[str]:
    if trainer.bypasses and (loss := trainer.actor("diffusion_loss.loss_mode")) in NEED_THE_OLD_MEAN:
        yield f"{loss} needs the pass that bypass_mode skips; set algorithm.rollout_correction.bypass_mode=false"
    if (settings := trainer.settings).has_window and settings.noise_level == 0:
        yield f"{settings.algorithm} has no log-probs to train on with noise_level=0; raise it"


def _attention(trainer: TrainerConfig) -> Iterator[str]:
    is_native = trainer.model.get("attn_backend") == "native" and trainer.actor("strategy") != "veomni"
    if is_native and (attention := trainer.rollout.get("rollout_attn_backend")) not in (None, "TORCH_SDPA"):
        cure = "set rollout.rollout_attn_backend=TORCH_SDPA"
        yield f"verl-omni refuses model.attn_backend=native beside {attention}; {cure}"


def _unsent_weights(trainer: TrainerConfig) -> Iterator[str]:
    if not trainer.model.get("lora_rank"):
        return
    summons, strategy = trainer.rollout.get("layered_summon"), trainer.actor("strategy")
    if is_dummy(trainer.rollout.get("load_format")) and (summons or strategy == "fsdp"):
        how = "layered_summon" if summons else "strategy=fsdp"
        yield f"with {how}, verl-omni cannot send a LoRA's base weights; set rollout.load_format=safetensors"
    if summons:
        blocks = tuple(trainer.model.get("fsdp_layer_prefixes") or FSDP2_UNITS[:1])
        sent = f"layered_summon sends only the layers under model.fsdp_layer_prefixes {list(blocks)}"
    elif strategy == "fsdp2":
        blocks, sent = FSDP2_UNITS, "FSDP2 sends only the layers in the blocks"
    else:
        return
    if unsent := _targets_outside(blocks, trainer):
        listed = ", ".join(unsent if len(unsent) <= 4 else [*unsent[:4], "..."])
        yield f"{sent}, and the LoRA also targets {listed}; list only the others in model.target_modules"


def _targets_outside(blocks: tuple[str, ...], trainer: TrainerConfig) -> list[str]:
    targets, excluded = trainer.model.get("target_modules"), trainer.model.get("exclude_modules")
    if trainer.family is None:
        return ["the input and output layers"] if targets == ALL_LINEAR and not excluded else []
    lora = LoraSettings(r=1, lora_alpha=1, target_modules=targets, exclude_modules=excluded)
    modules = trainer.family.checkpoint.empty("transformer").named_modules()
    linears = (name for name, module in modules if isinstance(module, nn.Linear))
    return [name for name in linears if lora.targets(name, True) and not name.startswith(blocks)]


def _embeddings(trainer: TrainerConfig) -> Iterator[str]:
    """The trainer pads them to one length, and fails on a longer one."""
    # Only a trainer's config has this key.
    if "max_prompt_embed_length" not in trainer.rollout:
        return
    settings = trainer.settings
    lengths = [settings.max_sequence_length]
    if trainer.architecture:
        in_validation = trainer.server.trainer_requests.get("val_kwargs", {}).get("max_sequence_length")
        longest = settings.model_copy(update={"max_sequence_length": max(lengths[0], in_validation or 0)})
        lengths.append(family_class(trainer.architecture).padded_length(longest))
    if (trainer.rollout["max_prompt_embed_length"] or settings.max_sequence_length) < (needed := max(lengths)):
        yield f"embeddings have up to {needed} tokens; set rollout.max_prompt_embed_length={needed}"


def _families(trainer: TrainerConfig) -> Iterator[str]:
    if not trainer.actor("strategy"):
        return
    if trainer.architecture == "StableDiffusion3Pipeline" and not trainer.model.get("extra_tokenizers"):
        yield (
            "SD3 reads ids for each of its encoders, and the trainer would send none; set model.extra_tokenizers="
            "{clip: {path: tokenizer, max_length: 77}, t5: {path: tokenizer_3, max_length: 256}}"
        )
    if trainer.architecture == BAGEL_ARCHITECTURE and installed("verl-omni") == TRIED and not has_older_diffusers():
        yield (
            f"verl-omni's BAGEL trainer cannot find its own timesteps with diffusers {installed('diffusers')}; "
            "train it in the environment of verl-omni's guide, with vllm-omni 0.27"
        )
