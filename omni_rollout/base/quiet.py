"""Keeping upstream's progress reports out of a user's own output. Warnings stay, unless they concern nobody."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator

from omni_rollout.base.upstream import SharedPatch, patched

LEVEL_VARIABLE = "VLLM_LOGGING_LEVEL"


def set_upstream_level(verbose: bool) -> str:
    """For this process and the engine's. The user's own variable wins. Returns the level."""
    level = os.environ.setdefault(LEVEL_VARIABLE, "INFO" if verbose else "WARNING").upper()
    # vLLM reads the variable only when it is imported, which may have been before.
    logging.getLogger("vllm").setLevel(level)
    return level


def hide(logger: str, message: str) -> None:
    """Drop the records of one logger that match this pattern."""
    logging.getLogger(logger).addFilter(lambda record: not re.search(message, record.getMessage()))


@contextlib.contextmanager
def _without_loading_bars() -> Iterator[None]:
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    # Their own switches would also hide a download's progress, and cannot be put back as they were.
    with patched(diffusers_logging, "_tqdm_active", False), patched(transformers_logging, "_tqdm_active", False):
        yield


NO_LOADING_BARS = SharedPatch(_without_loading_bars)
