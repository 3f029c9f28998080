"""What a `sample` run will do, settled and checked before any engine starts."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omni_rollout.api.config import ServerConfig, with_checkpoint_loaded, with_lora
from omni_rollout.api.request import read_group_size
from omni_rollout.base.devices import default_dtype
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.launching.refusals import check_family
from omni_rollout.files.attachments import with_places_for_media
from omni_rollout.files.rows import PromptRow
from omni_rollout.pipelines.checkpoint import locate
from omni_rollout.pipelines.checkpoint_digest import checkpoint_digest
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.registry import open_family, read_settings
from omni_rollout.weights.lora_file import LoraFile

DEFAULT_GROUP = 4


@dataclass(frozen=True)
class RunPlan:
    config: dict[str, Any]
    model_config: dict[str, Any]
    rows: Callable[[], Iterable[PromptRow]]
    """Reads the prompts anew each time, so that a file need not fit in memory."""
    count: int
    digest: str
    """Of the rows with their media's paths, by which stored folders without `content` know them."""
    content: dict[str, str]
    n: int
    negative_prompt: str | None
    sampling: dict[str, Any]
    reads_chats: bool
    lora: LoraFile | None

    @classmethod
    def make(
        cls, recipe: dict[str, Any], rows: Callable[[], Iterable[PromptRow]], negative_prompt: str, remote: bool = False
    ) -> "RunPlan":
        """`remote` says that the engines run on another machine than this one."""
        config, model = dict(recipe["rollout"]), dict(recipe["model"])
        if not model.get("path"):
            raise InputError("is needed, unless the config has model.path", "--model")
        n = read_group_size(config.pop("n", DEFAULT_GROUP))
        config.setdefault("dtype", "bfloat16" if remote else default_dtype())
        # A trainer's config leaves the weights to a trainer, and there is none here.
        config = with_checkpoint_loaded(config)
        if not remote and (folder := locate(model["path"])) == Path(model["path"]).expanduser().resolve():
            model["path"] = str(folder)

        server = ServerConfig.read(config, model)
        tokens = server.output_mode == "ar"
        family = None if tokens or remote else open_family(server.model.path, server.model.architecture)
        sampling = {"logprobs": True, "seed": 0} if tokens else _diffusion_sampling(server, family)
        count, digest, without_paths = 0, hashlib.sha256(), hashlib.sha256()
        for count, row in enumerate(rows(), 1):
            _refuse_unread_recordings(row, count, family)
            digest.update(f"{row!r}{row.audios or ''}{row.videos or ''}".encode())
            without_paths.update(_without_paths(row).encode())
        if (seed := server.sampling_defaults.get("seed")) is not None:
            sampling["seed"] = seed
        lora = LoraFile.open(server.options.lora) if server.options.lora else None
        if lora is not None:
            config = with_lora(config, lora.source)
        content = {"prompts": without_paths.hexdigest()}
        if checkpoint := _on_this_machine(model["path"], remote):
            content["checkpoint"] = checkpoint_digest(checkpoint, server.model.architecture)
        negative = None if tokens else negative_prompt
        return cls(config, model, rows, count, digest.hexdigest(), content, n, negative, sampling, tokens, lora)

    @property
    def description(self) -> dict[str, Any]:
        """All that decides the samples. A folder belongs to one such description."""
        description = {
            "model": self.model_config["path"],
            "n": self.n,
            "negative_prompt": self.negative_prompt,
            "prompts": {"count": self.count, "sha256": self.digest},
            "model_config": self.model_config,
            "config": self.config,
            "content": self.content,
        }
        if lora := self.lora:
            description["lora"] = {"path": lora.source, "sha256": lora.sha256, "components": lora.components}
        return description

    def texts(self, row: PromptRow) -> tuple[Any, str | None]:
        if self.reads_chats:
            return with_places_for_media(row) or row.prompt, None
        return row.prompt, self.negative_prompt if row.negative_prompt is None else row.negative_prompt

    def sampling_params(self, index: int) -> dict[str, Any]:
        return self.sampling | {"seed": self.sampling["seed"] + index * self.n}


def _diffusion_sampling(config: ServerConfig, family: Family | None) -> dict[str, Any]:
    given = config.sampling_defaults
    logprobs = given.get("logprobs", given.get("noise_level") != 0)
    # Checked here, a mistake is reported now and not after the engine's start.
    if family is not None:
        check_family(family, config)
    read_settings(given | {"logprobs": logprobs}, family)
    return {"logprobs": logprobs, "seed": 0}


def _refuse_unread_recordings(row: PromptRow, number: int, family: Family | None) -> None:
    if family is None or family.recording_rates() is not None:
        return
    for kind, files in (("audio", row.audios), ("video", row.videos)):
        if files:
            message = f"has {kind} that {family.checkpoint.architecture} cannot use"
            raise InputError(f"{message}; if it is for a reward, pass --{kind}-column ''", f"prompt {number}")


def _without_paths(row: PromptRow) -> str:
    counts = len(row.images), len(row.audios), len(row.videos)
    return repr((replace(row, images=(), messages=with_places_for_media(row)), counts))


def _on_this_machine(path: str, remote: bool) -> Path | None:
    """A checkpoint that only a cluster has is known by its path."""
    if not remote:
        return locate(path)
    return Path(path) if Path(path).is_dir() else None
