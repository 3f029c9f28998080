"""What a diffusion request returns, and what a replay check says of an output."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from omni_rollout.api.artifacts import PREVIEW, Artifact, artifacts_of
from omni_rollout.sampling.partial import PartialState

SAMPLE_FIELDS = (
    *("all_latents", "all_next_latents", "all_timesteps", "step_policy_versions"),
    *("latents_clean", "train_timesteps", "audio", PREVIEW, "video_latent", "audio_latent"),
    *("llm_response_ids", "llm_response_mask", "llm_log_probs", "llm_all_log_probs", "ar_all_log_probs"),
)
"""The loop's own tensors, which stay with each sample of a group."""


@dataclass
class DiffusionOutput:
    """One sample. Tensors are on the CPU and have no batch axis; docs/reference/server.md lists the extra fields."""

    diffusion_output: Tensor
    log_probs: Tensor | None = None
    stop_reason: Literal["completed", "aborted"] = "completed"
    num_preempted: int = 0
    extra_fields: dict[str, Any] = field(default_factory=dict)
    request_id: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """The sampling settings with every default filled in, the seed among them."""
    partial: PartialState | None = None
    """On an aborted output, what `resume_from` continues. None if the request had not started."""

    @property
    def policy_version(self) -> int:
        """The version of the weights that took the last step."""
        return self.extra_fields["policy_version"]

    @property
    def artifacts(self) -> dict[str, Artifact]:
        """Its media, under names such as `image_preview`, `video_latent` and `audio`. Empty if it was aborted."""
        is_whole = self.stop_reason == "completed" and self.diffusion_output.numel()
        return artifacts_of(self.diffusion_output, self.extra_fields, self.settings) if is_whole else {}

    @property
    def primary_artifact(self) -> str | None:
        """The name of the artifact that `diffusion_output` holds."""
        return next(iter(self.artifacts), None)

    @property
    def preview_artifact(self) -> str | None:
        """The name of the artifact that holds the pixels, if it was decoded."""
        return next((name for name in self.artifacts if name.endswith("_preview")), None)


def transitions_of(fields: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """From an output's extra fields, the latent before each step of its window, and the one after."""
    latents = fields["all_latents"]
    return (latents, fields["all_next_latents"]) if "all_next_latents" in fields else (latents[:-1], latents[1:])


@dataclass
class GroupOutput:
    """The samples of one prompt, holding once whatever they have in common.

    The recorded latents form a forest: `latents[node]` came from `latents[parents[node]]`, a root's parent is -1,
    and `paths[i]` lists the nodes of sample i.
    """

    request_id: str
    shared_fields: dict[str, Any]
    latents: list[Tensor]
    parents: list[int]
    paths: list[list[int]]
    leaves: list[DiffusionOutput]
    """Each sample, without its `all_latents` and the shared fields."""

    @classmethod
    def gather(cls, request_id: str, samples: Sequence[DiffusionOutput]) -> "GroupOutput":
        """Join samples into a group, which holds what they share only once."""
        finished = [sample.extra_fields for sample in samples if sample.stop_reason == "completed"]
        shared = {
            name: value
            for name, value in (finished[0] if finished else {}).items()
            if name not in SAMPLE_FIELDS and all(name in other and _is_same(other[name], value) for other in finished)
        }
        group, children = cls(request_id, shared, [], [], [], []), defaultdict[tuple[int, float], list[int]](list)
        for sample in samples:
            own = {name: value for name, value in sample.extra_fields.items() if name not in shared}
            group.paths.append(group._add_path(own.pop("all_latents", ()), children))
            group.leaves.append(replace(sample, extra_fields=own))
        return group

    def samples(self) -> list[DiffusionOutput]:
        """Each sample as `generate` would have returned it. The shared tensors are not copied."""
        samples = []
        for leaf, path in zip(self.leaves, self.paths, strict=True):
            fields = leaf.extra_fields | (self.shared_fields if leaf.stop_reason == "completed" else {})
            if path:
                fields["all_latents"] = torch.stack([self.latents[node] for node in path])
            samples.append(replace(leaf, extra_fields=fields))
        return samples

    def _add_path(self, trajectory: Sequence[Tensor], children: dict[tuple[int, float], list[int]]) -> list[int]:
        """`children` holds the nodes by their parent and their sum, so that few need comparing."""
        path: list[int] = []
        for latent in trajectory:
            parent = path[-1] if path else -1
            alike = children[parent, latent.sum().item()]
            node = next((node for node in alike if torch.equal(self.latents[node], latent)), len(self.latents))
            if node == len(self.latents):
                alike.append(node)
                # A view would be pickled with its whole trajectory.
                self.latents.append(latent.clone())
                self.parents.append(parent)
            path.append(node)
        return path


def _is_same(one: Any, other: Any) -> bool:
    """Only tensors are worth sharing, and the None that stands for one."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one, other)
    return one is None and other is None


@dataclass(frozen=True)
class Replay:
    """How an output compares with a trainer's recomputation of it."""

    timesteps: list[float]
    gaps: list[float]
    """For each timestep, how far the replayed log-prob is from the stored one."""
    tolerances: list[float]
    """For each timestep, the gap allowed."""
    cause: str | None
    """None if the replay agrees. Or it begins with `schedule`, `weights`, `prompt`, `prediction` or `routing`."""
    velocity_errors: list[float] = field(default_factory=list)
    """For each timestep, the norm of the velocity's error over its own. Empty if the noise is not known."""
    velocity_tolerances: list[float] = field(default_factory=list)
    same_weights: bool | None = None
    """None if the fingerprints could not be compared."""

    @property
    def ok(self) -> bool:
        return self.cause is None

    @property
    def gap(self) -> float:
        return max(self.gaps)

    @property
    def tolerance(self) -> float:
        """The one that `gap` was held to."""
        return self.tolerances[self.gaps.index(self.gap)]
