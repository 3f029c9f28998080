"""How a trainer cuts a step into batches. A rehearsal takes fewer prompts, and keeps the rest."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from omegaconf import DictConfig

from omni_rollout.verl.whole_config import setting

GROUP, MINI_BATCH = "actor_rollout_ref.rollout.n", "actor_rollout_ref.actor.ppo_mini_batch_size"
PROMPTS = "data.train_batch_size"
TRAINING = "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu"
OLD_LOG_PROBS = "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu"
MICRO_BATCHES = (TRAINING, OLD_LOG_PROBS, "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu")
FEWEST_PROMPTS, UNSET_GROUP, UNSET_MICRO_BATCH = 2, 4, 2


@dataclass(frozen=True)
class Batches:
    group: int | None
    prompts: int | None
    mini_batch: int | None
    micro_batches: dict[str, int | None]
    ranks: int | None
    """The trainer's data-parallel ones. None where its batches are not cut into sizes that the config names."""
    is_paired: bool = False
    """Whether it trains on a group's best and worst sample alone, as DPO does."""

    @classmethod
    def read(cls, whole: DictConfig) -> Self:
        actor = setting(whole, "actor_rollout_ref.actor") or {}
        gpus = (setting(whole, "trainer.nnodes") or 0) * (setting(whole, "trainer.n_gpus_per_node") or 0)
        sequence = setting(whole, "actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size") or 1
        is_plain = str(actor.get("strategy")).startswith("fsdp") and not actor.get("use_dynamic_bsz")
        is_paired = bool(setting(whole, "algorithm.paired_preference"))
        group, prompts, mini_batch = (setting(whole, key) for key in (GROUP, PROMPTS, MINI_BATCH))
        micro_batches = {key: setting(whole, key) for key in MICRO_BATCHES}
        return cls(
            group,
            prompts,
            mini_batch,
            micro_batches,
            gpus // sequence if is_plain and not is_paired else None,
            is_paired,
        )

    def faults(self, recomputes: bool) -> Iterator[str]:
        """`recomputes` says whether the trainer makes a pass of its own for the old log-probs."""
        if not (self.group and self.prompts and self.mini_batch and self.ranks):
            return
        cuts = [(MINI_BATCH, self.mini_batch, TRAINING)]
        # Otherwise the v1 trainer pads the step.
        if recomputes and self.prompts % self.mini_batch == 0:
            cuts.append((PROMPTS, self.prompts, OLD_LOG_PROBS))
        for key, prompts, micro_key in cuts:
            if (micro := self.micro_batches[micro_key]) and prompts * self.group % (self.ranks * micro):
                yield (
                    f"{key} is {prompts}, and its {prompts * self.group} samples do not divide among {self.ranks} "
                    f"rank(s) in micro-batches of {micro}; change it, or {micro_key}"
                )

    def scaled(self, replicas: int, ranks: int) -> dict[str, int]:
        """The fewest prompts that go round the replicas and fill every rank's micro-batches."""
        group = self.group if self.group and self.group > 1 else UNSET_GROUP
        micro = {key: size or UNSET_MICRO_BATCH for key, size in self.micro_batches.items()}
        step = ranks * math.lcm(*micro.values())
        counts, trained = itertools.count(replicas, replicas), 2 if self.is_paired else group
        prompts = next(count for count in counts if count >= FEWEST_PROMPTS and count * trained % step == 0)
        # With one update in a step, every ratio is taken before it, and shows the gap alone.
        return {GROUP: group, PROMPTS: prompts, MINI_BATCH: prompts, **micro}
