"""transformers' own version of a model, which is the one that a trainer holds."""

from typing import Any

import transformers


def auto_class(config: Any) -> Any:
    """The class that loads a checkpoint with this config."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
