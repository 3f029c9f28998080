"""What happens when a batch fails: it is halved until the fault stands alone."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from omni_rollout.base.devices import wait_for

logger = logging.getLogger(__name__)
Item = TypeVar("Item")


class BatchLimit:
    """The most tokens in a batch. Running out of memory lowers it."""

    def __init__(self, tokens: int) -> None:
        self.tokens = self._configured = tokens
        self.isolates_faults = True
        """Otherwise only a lack of memory halves a batch, and any other error fails all of it."""

    def reset(self) -> None:
        self.tokens = self._configured

    def run(
        self, work: Callable[[Sequence[Item]], None], items: Sequence[Item], item_tokens: int, device: torch.device
    ) -> Iterator[tuple[Item, str]]:
        """Do `work` on all items, in batches that fit. Yields each item that fails, with its error."""
        # An item may have no tokens, as BAGEL's empty negative prompt has.
        item_tokens = max(item_tokens, 1)
        while items:
            count = max(1, self.tokens // item_tokens)
            batch, items = items[:count], items[count:]
            if (error := self._attempt(work, batch, item_tokens)) is None:
                continue
            # If the device itself is lost, smaller batches cannot help.
            wait_for(device)
            is_too_large = len(batch) * item_tokens > self.tokens
            if len(batch) > 1 and (is_too_large or self.isolates_faults):
                for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                    yield from self.run(work, half, item_tokens, device)
            else:
                yield from ((item, error) for item in batch)

    def _attempt(self, work: Callable[[Sequence[Item]], None], batch: Sequence[Item], item_tokens: int) -> str | None:
        """The error as text, since an exception would keep the failed batch's tensors."""
        try:
            work(batch)
        except Exception as error:
            logger.warning("A batch of %d failed", len(batch), exc_info=True)
            if isinstance(error, torch.OutOfMemoryError) and len(batch) > 1:
                self.tokens = (len(batch) + 1) // 2 * item_tokens
            return repr(error)
        return None
