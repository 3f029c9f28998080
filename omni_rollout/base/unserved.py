"""Models and algorithms that verl-omni trains and this engine does not serve."""

import re
from collections.abc import Iterable

from omni_rollout.base.errors import InputError

UNSERVED = {
    r"minicpm_?o": "MiniCPM-o",
    r"qwen3_?tts": "Qwen3-TTS",
    r"^omni_nft$": "LTX-2's OmniNFT",
    r"^BooguImageTurboPipeline$": "Boogu-Image Turbo, whose sampler draws new noise at each step,",
}
"""By a pattern for the names that configs have for each."""


def refuse_unserved(names: Iterable[object], field: str) -> None:
    for name in filter(None, names):
        for pattern, title in UNSERVED.items():
            if re.search(pattern, str(name), re.IGNORECASE):
                raise InputError(f"{title} is not served by this engine; use rollout.name=vllm_omni", field)


def refuse_unserved_checkpoint(model: str) -> None:
    """By its config.json, which is read without running any code of the checkpoint's."""
    from transformers import PretrainedConfig

    try:
        config, _ = PretrainedConfig.get_config_dict(model)
    except (OSError, ValueError) as error:
        raise InputError(f"has no config of a language model: {error}", "model_config.path") from error
    refuse_unserved([config.get("model_type"), *(config.get("architectures") or ())], "model_config.path")
