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


@contextlib.contextmanager
def kept_log_levels() -> Iterator[None]:
    """A library that vLLM's app imports sets the root logger to ERROR, which would hide every warning."""
    root = logging.getLogger()
    level, levels = root.level, {handler: handler.level for handler in root.handlers}
    try:
        yield
    finally:
        root.setLevel(level)
        for handler in root.handlers:
            handler.setLevel(levels.get(handler, logging.NOTSET))


def show_warnings() -> None:
    """Ours, whatever becomes of the root logger. A trainer's vLLM reward model imports that library too."""
    logger = logging.getLogger("omni_rollout")
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s omni_rollout: %(message)s"))
        handler.addFilter(lambda record: not _is_printed_by_the_root(record))
        logger.addHandler(handler)


def _is_printed_by_the_root(record: logging.LogRecord) -> bool:
    printing = (handler for handler in logging.getLogger().handlers if type(handler) is logging.StreamHandler)
    return any(record.levelno >= handler.level and handler.filter(record) for handler in printing)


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
