"""Keeping libraries' chatter out of a command's output."""

import logging
import os
import warnings

from omni_rollout.base.quiet import LEVEL_VARIABLE

QUIET = {
    LEVEL_VARIABLE: "ERROR",
    "DIFFUSERS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TQDM_DISABLE": "1",
}


def quiet_libraries(verbose: bool = False) -> None:
    """Call it before they are imported. Errors still show, and the user's own variables win."""
    if verbose:
        os.environ.setdefault(LEVEL_VARIABLE, "INFO")
        return
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
    # They warn of a missing CUDA runtime wherever there is no GPU. verl sets its logger's level itself.
    for name in ("torch.utils.cpp_extension", "verl.plugin.platform.platform_manager"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
