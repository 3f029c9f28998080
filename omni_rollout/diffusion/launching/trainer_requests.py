"""Checking at the launch what verl-omni will ask for, since its first validation may be hours away."""

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.options import Options
from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.registry import read_settings
from omni_rollout.sampling.settings import SamplingSettings


def check_trainer_requests(config: ServerConfig, family: Family | None) -> None:
    """Without a family, only what holds for any model is checked."""
    for section, given in config.trainer_requests.items():
        try:
            settings = read_settings(given, family)
            if family is None:
                continue
            checked_tokens(family, settings, config.options)
            family.cached_schedule(settings)
        except InputError as error:
            raise InputError(str(error), section) from None


def checked_tokens(family: Family, settings: SamplingSettings, options: Options) -> int:
    tokens = family.tokens(settings)
    if tokens > options.max_sample_tokens:
        message = f"{settings.height}x{settings.width} in {settings.num_frames} frame(s) is {tokens} latent tokens"
        modest = {"frame_rate": max(24.0, settings.frame_rate), "num_frames": 1}
        tried = {key: family.tokens(settings.model_copy(update={key: value})) for key, value in modest.items()}
        key = next((key for key in tried if tried[key] <= options.max_sample_tokens), "height, width")
        raise InputError(f"{message}, over max_sample_tokens={options.max_sample_tokens}", key)
    return tokens
