"""verl-omni's v1 trainer takes samples in the order in which they finished, so its micro-batches mix prompts.

The shorter prompts are then padded, and exact mode's log-probs are no longer the trainer's. It has no hook for this.
"""

import functools
import pkgutil
from typing import Any

from omni_rollout.base.upstream import patch

BUFFER = "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer"


@functools.cache
def train_group_by_group() -> str | None:
    """Patch verl's buffer, or else say why not."""
    try:
        buffer = pkgutil.resolve_name(BUFFER)
        sample = buffer.sample
    except (ImportError, AttributeError) as error:
        return str(error)

    @functools.wraps(sample)
    def sample_by_group(*args: Any, **kwargs: Any) -> Any:
        batch, metrics = sample(*args, **kwargs)
        # A key begins with its group's id.
        rows = sorted(zip(batch.keys, batch.tags, strict=True), key=lambda row: row[0])
        batch.keys, batch.tags = [key for key, _ in rows], [tag for _, tag in rows]
        return batch, metrics

    patch(buffer, "sample", sample_by_group)
    return None
