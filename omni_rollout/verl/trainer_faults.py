"""Settings with which verl-omni's trainer cannot work, or cannot send the policy that it trains."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from omegaconf import DictConfig
from pydantic import BaseModel
from torch import nn

from omni_rollout.api.config import SHORT_DTYPES, is_dummy
from omni_rollout.base.upstream import has_older_diffusers, installed
from omni_rollout.base.validation import parse
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.storage.model_index import BAGEL_ARCHITECTURE
from omni_rollout.sampling.settings import SamplingSettings
from omni_rollout.verl.versions import TRIED
from omni_rollout.verl.whole_config import setting
from omni_rollout.weights.lora_config import ALL_LINEAR, LoraSettings

FSDP2_UNITS = ("transformer_blocks.", "single_transformer_blocks.", "blocks.")
TRAINER_KEYS = {
    "sample_source": "algorithm.sample_source",
    "bypass_mode": "algorithm.rollout_correction.bypass_mode",
    "strategy": "actor_rollout_ref.actor.strategy",
    "actor": "actor_rollout_ref.actor",
}


class Trainer(BaseModel):
    """What bears on rollouts outside `model` and `rollout`. A recipe alone has none of it."""

    sample_source: str = "online"
    bypass_mode: bool = False
    strategy: str | None = None
    actor: Any = None

    @classmethod
    def read(cls, whole: DictConfig) -> Self:
        found = (setting(whole, key) for key in TRAINER_KEYS.values())
        return parse(cls, dict(zip(TRAINER_KEYS, found, strict=True)))

    def faults(self, rollout: Mapping[str, Any], model: Mapping[str, Any], empty: nn.Module | None) -> Iterator[str]:
        """`empty` is the transformer without its weights, or None where the checkpoint is not at hand."""
        if self.bypass_mode and not rollout.get("calculate_log_probs"):
            yield "bypass_mode trains on the rollout's log-probs; set rollout.calculate_log_probs=true"
        is_native = model.get("attn_backend") == "native" and self.strategy != "veomni"
        if is_native and (attention := rollout.get("rollout_attn_backend")) not in (None, "TORCH_SDPA"):
            yield (
                f"verl-omni refuses model.attn_backend=native beside {attention}; "
                "set rollout.rollout_attn_backend=TORCH_SDPA"
            )
        if not model.get("lora_rank"):
            dtype = SHORT_DTYPES.get(name := str(rollout.get("dtype") or "bfloat16"), name)
            if self.strategy == "fsdp2" and dtype != "bfloat16":
                yield (
                    f"under FSDP2, verl-omni rounds full weights to bfloat16 as it sends them, and rollout.dtype is "
                    f"{dtype}; set it to bfloat16, or actor.strategy=fsdp"
                )
            return
        summons = rollout.get("layered_summon")
        if is_dummy(rollout.get("load_format")) and (summons or self.strategy == "fsdp"):
            how = "layered_summon" if summons else "strategy=fsdp"
            yield f"with {how}, verl-omni cannot send a LoRA's base weights; set rollout.load_format=safetensors"
        if summons or self.strategy == "fsdp2":
            blocks = tuple(model.get("fsdp_layer_prefixes") or FSDP2_UNITS[:1]) if summons else FSDP2_UNITS
            if unsent := _targets_outside(blocks, model, empty):
                where = f"under model.fsdp_layer_prefixes {list(blocks)}" if summons else "in the blocks"
                yield (
                    f"{'layered_summon' if summons else 'FSDP2'} sends only the layers {where}, and the LoRA also "
                    f"targets {', '.join(unsent[:4])}{', ...' * (len(unsent) > 4)}; "
                    "list only the others in model.target_modules"
                )

    def mixed_prompts(self, rollout: Mapping[str, Any], architecture: str | None) -> Iterator[str]:
        """verl-omni's BAGEL puts each image after the longest prompt of its micro-batch, and not after its own."""
        if architecture != BAGEL_ARCHITECTURE or self.actor is None:
            return
        sizes = self.actor.get("ppo_micro_batch_size_per_gpu"), rollout.get("log_prob_micro_batch_size_per_gpu")
        if self.actor.get("shuffle") or any((rollout.get("n") or 1) % (size or 1) for size in sizes):
            yield (
                "verl-omni gives BAGEL wrong log-probs where a micro-batch mixes prompts of unlike lengths; "
                "set actor.shuffle=false, and make rollout.n a multiple of both micro-batch sizes"
            )

    def unsent_ids(self, model: Mapping[str, Any], architecture: str | None) -> Iterator[str]:
        if architecture == "StableDiffusion3Pipeline" and self.strategy and not model.get("extra_tokenizers"):
            yield (
                "SD3 reads ids for each of its encoders, and the trainer would send none; set model.extra_tokenizers="
                "{clip: {path: tokenizer, max_length: 77}, t5: {path: tokenizer_3, max_length: 256}}"
            )

    def lost_timesteps(self, architecture: str | None) -> Iterator[str]:
        if (
            architecture == BAGEL_ARCHITECTURE
            and self.strategy
            and installed("verl-omni") == TRIED
            and not has_older_diffusers()
        ):
            yield (
                f"verl-omni's BAGEL trainer cannot find its own timesteps with diffusers {installed('diffusers')}; "
                "train it in the environment of verl-omni's guide, with vllm-omni 0.27"
            )

    def unreplayed_steps(self, family: Family, settings: SamplingSettings) -> Iterator[str]:
        """verl-omni loads one transformer, and replays every step with it."""
        if self.strategy is None or not settings.has_window:
            return
        timesteps = family.cached_schedule(settings).timesteps
        low, high = settings.sde_window_range or (0, len(timesteps))
        steps = range(low, min(high, len(timesteps))) if settings.sde_window_size else range(len(timesteps))
        if others := [step for step in steps if family.transformer_at(timesteps[step]) != "transformer"]:
            yield (
                f"from step {others[0]} on, the rollout uses {family.transformer_at(timesteps[others[0]])}, and "
                "verl-omni replays with the first transformer alone; set rollout.algo.sde_window_size, and end "
                f"rollout.algo.sde_window_range at {others[0]}"
            )


def _targets_outside(blocks: tuple[str, ...], model: Mapping[str, Any], empty: nn.Module | None) -> list[str]:
    targets, excluded = model.get("target_modules"), model.get("exclude_modules")
    if empty is None:
        return ["the input and output layers"] if targets == ALL_LINEAR and not excluded else []
    lora = LoraSettings(r=1, lora_alpha=1, target_modules=targets, exclude_modules=excluded)
    linears = (name for name, module in empty.named_modules() if isinstance(module, nn.Linear))
    return [name for name in linears if lora.targets(name, True) and not name.startswith(blocks)]
