"""Rolling out the same seeds under each saving, into a rollout folder for each, and timing that."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict

from omni_rollout.api.config import ServerConfig, with_options
from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.model.fast_steps import arithmetics_for
from omni_rollout.files.folder import FolderWriter, Group, load_rollouts
from omni_rollout.files.row_media import RowMedia, refuse_changed_media
from omni_rollout.files.rows import PromptRow
from omni_rollout.pipelines.registry import open_family
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tuning.savings import IN_FULL, Saving, savings_for
from omni_rollout.weights.made_up import lora_config_of

SECONDS = "tune_seconds"
"""In the extra fields of a group's first sample: the group's share of its saving's time."""


@dataclass(frozen=True)
class Study:
    config: dict[str, Any]
    model: dict[str, Any]
    rows: Sequence[PromptRow]
    n: int
    seed: int
    negative_prompt: str
    description: dict[str, Any]
    """All that decides the samples, but for the saving."""
    out: Path
    repeats: int = 1
    try_first: Callable[[PromptRow, DiffusionOutput], None] | None = None
    """It gets one sample before any other is made, while the engine sleeps."""

    def folder(self, saving: Saving) -> Path:
        return self.out / saving.name

    def seconds(self, saving: Saving) -> float:
        return sum(group.samples[0].extra_fields[SECONDS] for group in load_rollouts(self.folder(saving)))

    def sample(self, say: Callable[[str], None]) -> list[Saving]:
        """Gives those that this device can do. What an earlier run has stored is kept, and needs no engine."""
        done = []
        with contextlib.ExitStack() as stack:
            server = None
            for saving in self._savings():
                with FolderWriter(self.folder(saving), self.description | {"saving": saving.name}) as writer:
                    refuse_changed_media(writer, self.rows)
                    if missing := [index for index in range(len(self.rows)) if not writer.has(index)]:
                        server = server or stack.enter_context(self._engine())
                        if refusal := server.collective_rpc("set_fast_steps", args=[saving.fast_steps])[0]:
                            say(f"Left out {saving.name}: {refusal}")
                            continue
                        say(f"Sampling {saving.name}")
                        for group in self._timed(server, saving, missing):
                            writer.write(group)
                done.append(saving)
        return done

    def _savings(self) -> list[Saving]:
        config = ServerConfig.read(self.config, self.model)
        family = open_family(config.model.path, config.model.architecture)
        settings = family.read_settings(config.sampling_defaults)
        return savings_for(settings, family.guidance_scale(settings) > 1, arithmetics_for(self.model))

    @contextlib.contextmanager
    def _engine(self) -> Iterator[BlockingServer]:
        config = with_options(self.config)
        config["engine_kwargs"]["omni_rollout"] |= {
            "pixel_dtype": "uint8",
            "fast_steps": "merged",
            "fast_validation": True,
        }
        with BlockingServer(config, self.model) as server:
            if self.model.get("lora_rank") and "lora" not in self.description:
                self._send_blank_adapter(server)
            if self.try_first is not None:
                sample = server.generate(**self._unsampled(server, Saving(), 0).request)
                server.sleep()
                self.try_first(self.rows[0], sample)
                server.wake_up()
            yield server

    def _send_blank_adapter(self, server: BlockingServer) -> None:
        """As in a run's first step: it changes no picture, and costs what a trained one does."""
        family, lora = open_family(self.model["path"], self.model.get("architecture")), lora_config_of(self.model)
        with torch.device("meta"):
            (module := family.checkpoint.empty("transformer")).add_adapter(lora)
        zeros = {name: torch.zeros(like.shape) for name, like in get_peft_model_state_dict(module).items()}
        server.update_weights(zeros, lora, component="transformer")

    def _timed(self, server: BlockingServer, saving: Saving, indices: Sequence[int]) -> list[Group]:
        unsampled = [self._unsampled(server, saving, index) for index in indices]
        requests = [group.request for group in unsampled]

        def roll_out(requests: Sequence[dict[str, Any]]) -> tuple[float, list[Any]]:
            server.reset_prefix_cache()
            started = time.perf_counter()
            groups = [x.result() for x in [server.submit("generate_group", **each, n=self.n) for each in requests]]
            return time.perf_counter() - started, groups

        # The first use of a setting may compile, or tune kernels.
        roll_out(requests[:1])
        times, rounds = zip(*(roll_out(requests) for _ in range(self.repeats)), strict=True)
        groups = [replace(group, samples=x.samples()) for group, x in zip(unsampled, rounds[-1], strict=True)]
        for group in groups:
            group.samples[0].extra_fields[SECONDS] = statistics.median(times) / len(groups)
        return groups

    def _unsampled(self, server: BlockingServer, saving: Saving, index: int) -> Group:
        row = self.rows[index]
        negative = self.negative_prompt if row.negative_prompt is None else row.negative_prompt
        seed = self.seed + index * self.n
        settings = {**IN_FULL, **saving.sampling, "seed": seed, "group_seed": seed, "trajectory": False}
        try:
            media = RowMedia.read(row)
            sent = server.tokenize(row.prompt, negative, *media.arguments)
        except InputError as error:
            raise InputError(str(error), f"prompt {index + 1}") from None
        request = sent | {"sampling_params": settings, "request_id": f"prompt-{index + 1}"}
        return Group(index, row, request, [], media_digest=media.digest)
