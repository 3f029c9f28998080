"""The passes that a launch makes, so that each graph that a rollout needs has been compiled before it."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.job import DiffusionJob, DiffusionJobMaker
from omni_rollout.pipelines.requests import tokenize_prompts

logger = logging.getLogger(__name__)

ANY_SIZE = {"height": 256, "width": 256}
"""For a config that names none. A graph takes any size, and is tuned for the first that it sees."""
ONE_PLAIN_PASS = {
    "output_type": "latent",
    "noise_level": 0.0,
    "logprobs": False,
    "trajectory": False,
    "share_start": False,
    "truncate_prompt": True,
    "seed": 0,
}
MOST_ROWS = 48
WARM_UP = "warm-up"
"""The key of its result."""
ONE_TOKEN, SHORT, MOST_WORDS = "a", "a red fox", 1024


@dataclass(frozen=True)
class WarmUp:
    steps: list[list[DiffusionJob]]
    """The jobs of each, which take one step together."""

    @classmethod
    def plan(cls, maker: DiffusionJobMaker, config: ServerConfig, pass_tokens: int) -> "WarmUp":
        steps = []
        for given in config.trainer_requests.values() or [ANY_SIZE | config.sampling_defaults]:
            try:
                steps += list(_steps(maker, given, pass_tokens))
            except InputError as error:
                # Requests may still override what is wrong.
                logger.warning("The first rollout will compile, since the config's own settings cannot: %s", error)
        fast = [[replace(job, may_be_fast=True) for job in jobs] for jobs in steps if config.options.fast_steps]
        return cls([*fast, *steps])


def _steps(maker: DiffusionJobMaker, given: Mapping[str, Any], pass_tokens: int) -> Iterator[list[DiffusionJob]]:
    """One row has a graph of its own. So has a text of one token, and a text with no padding to drop."""
    images = [Image.new("RGB", (256, 256))] * max(maker.family.image_counts[0], maker.family.needs_images)

    def jobs(text: str, count: int) -> list[DiffusionJob]:
        sent = tokenize_prompts(maker.family, text, None, images) | {"sampling_params": {**given, **ONE_PLAIN_PASS}}
        return maker.unguided(Request.of(sent), count)

    settings = jobs(SHORT, 1)[0].settings
    rows = min(MOST_ROWS, max(1, pass_tokens // maker.family.tokens(settings)))
    longest = " ".join(["fox"] * min(settings.max_sequence_length, MOST_WORDS))
    yield jobs(SHORT, rows)
    yield jobs(SHORT, 1)
    for text in (longest, ONE_TOKEN):
        yield jobs(text, 2)
        yield jobs(text, 1)
