"""Finished latents become pixels, in batches. Each of a replica's ranks decodes its share."""

from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from omni_rollout.diffusion.loop.batch_limit import BatchLimit
from omni_rollout.diffusion.loop.pixels import finish_pixels
from omni_rollout.diffusion.loop.ranks import Ranks
from omni_rollout.diffusion.loop.running_job import RunningJob, grouped
from omni_rollout.pipelines.family import Family
from omni_rollout.sampling.settings import SamplingSettings

DECODE_COST = 4
"""Roughly the memory that decoding a latent token takes, over what denoising it does."""
Decoded = tuple[Tensor, Tensor, dict[str, Tensor]]
"""The pixels, whether they were finite, and what else the latent decodes to."""


class LatentDecoder:
    def __init__(self, family: Family, pixel_dtype: str, tokens: int, ranks: Ranks, counts: Counter[str]) -> None:
        self.limit = BatchLimit(tokens)
        self._family, self._pixel_dtype, self._ranks, self._counts = family, pixel_dtype, ranks, counts

    def decode(self, runs: Sequence[RunningJob], may_wait: bool) -> None:
        """Give the finished runs their pixels, or their `error`. A few may wait for their group to fill the ranks."""
        finished, ranks = [run for run in runs if run.awaits_pixels], self._ranks
        if may_wait and (spare := len(finished) % ranks.count):
            going = {run.prompt_keys for run in runs if run.is_going}
            waiting = [run for run in finished if run.prompt_keys in going][-spare:]
            finished = [run for run in finished if run not in waiting]
        shares = [finished[rank :: ranks.count] for rank in range(min(ranks.count, len(finished)))]
        own = self._decode_all(finished[ranks.own :: ranks.count])
        for rank, share in enumerate(shares):
            for run, result in zip(share, ranks.share(own, rank), strict=True):
                if isinstance(result, str):
                    run.fail(result)
                else:
                    run.pixels, run.are_pixels_finite, run.extras = result

    def _decode_all(self, runs: Sequence[RunningJob]) -> list[Decoded | str]:
        family, results = self._family, dict[RunningJob, Decoded | str]()

        def size(run: RunningJob) -> Hashable:
            settings = run.job.settings
            return settings.height, settings.width, settings.num_frames, repr(settings.family_values)

        def decode(batch: Sequence[RunningJob]) -> None:
            settings = batch[0].job.settings
            latents = [family.clean_latent(run.sample.progress.latent, run.encoded[0], settings) for run in batch]
            decoded = decode_batch(family, torch.stack(latents), settings, self._pixel_dtype)
            results.update(zip(batch, decoded, strict=True))
            self._counts["decoder_calls"] += 1

        for alike in grouped(runs, size):
            results |= dict(self.limit.run(decode, alike, alike[0].tokens, family.device))
        return [results[run] for run in runs]


def decode_batch(family: Family, latents: Tensor, settings: SamplingSettings, pixel_dtype: str) -> list[Decoded]:
    pixels, are_finite = finish_pixels(family.decode(latents, settings), settings.num_frames, pixel_dtype)
    extras = family.decode_extras(latents, settings)
    rows = zip(pixels, are_finite, *extras.values(), strict=True)
    return [(own, is_finite, dict(zip(extras, others, strict=True))) for own, is_finite, *others in rows]
