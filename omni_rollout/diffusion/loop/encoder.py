"""Each distinct prompt is encoded once, on the first rank, in a batch with the others that came with it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from cachetools import LRUCache

from omni_rollout.diffusion.loop.batch_limit import BatchLimit
from omni_rollout.diffusion.loop.ranks import Ranks
from omni_rollout.diffusion.loop.running_job import RunningJob
from omni_rollout.diffusion.model.encoder_offload import EncoderOffload
from omni_rollout.pipelines.family import Conditioning, Family, Prompt


class PromptEncoder:
    def __init__(
        self,
        family: Family,
        cache_bytes: int,
        tokens: int,
        ranks: Ranks,
        offload: EncoderOffload | None,
        counts: Counter[str],
    ) -> None:
        self.cache: LRUCache = LRUCache(cache_bytes, lambda named: sum(tensor.nbytes for tensor in named.values()))
        self.limit = BatchLimit(tokens)
        self._family, self._ranks, self._counts = family, ranks, counts
        self._offload = offload

    def encode(self, runs: Sequence[RunningJob]) -> None:
        """Give each run its `encoded` and its `lengths`, or its `error`."""
        found: dict[Hashable, Conditioning | str] = {}
        wanted: dict[Hashable, dict[Hashable, Prompt]] = defaultdict(dict)
        examples: dict[Hashable, RunningJob] = {}
        for run in runs:
            for key, prompt in zip(run.prompt_keys, run.job.prompts, strict=True):
                if key in self.cache:
                    found[key] = self.cache[key]
                else:
                    wanted[key[1]][key], examples[key[1]] = prompt, run
        self._counts["prompt_cache_hits"] += sum(len(run.prompt_keys) for run in runs) - sum(map(len, wanted.values()))
        for kind, prompts in wanted.items():
            own = self._encode_alike(prompts, examples[kind]) if self._ranks.own == 0 else None
            for new, each in zip(prompts, self._ranks.share(own, 0), strict=True):
                found[new] = each
                if not isinstance(each, str) and self.cache.getsizeof(each) <= self.cache.maxsize:
                    self.cache[new] = each
        for run in runs:
            encodings = [found[key] for key in run.prompt_keys]
            errors = [each for each in encodings if isinstance(each, str)]
            if errors := errors or self._ranks.attempt(functools.partial(self._hand_over, run, encodings)):
                run.fail(errors[0])

    def _hand_over(self, run: RunningJob, encodings: list[Any]) -> None:
        run.lengths = [self._family.sequence_length(each, run.job.settings) for each in encodings]
        run.encoded = encodings

    def _encode_alike(self, prompts: Mapping[Hashable, Prompt], run: RunningJob) -> list[Conditioning | str]:
        """The encoding of each, or its error. They all have this run's encoder settings."""
        found: dict[Hashable, Conditioning | str] = {}

        def encode(keys: Sequence[Hashable]) -> None:
            work = functools.partial(self._family.encode_batch, [prompts[key] for key in keys], run.job.settings)
            encoded = self._offload.run(work) if self._offload else work()
            found.update(zip(keys, encoded, strict=True))
            self._counts.update(encoder_calls=len(keys), encoder_batches=1)

        longest = max(len(ids) for prompt in prompts.values() for ids in prompt.ids.values())
        tokens = max(longest, run.padded_length)
        found |= dict(self.limit.run(encode, list(prompts), tokens, self._family.device))
        return [found[key] for key in prompts]
