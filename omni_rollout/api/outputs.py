"""What a diffusion request returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from omni_rollout.sampling.partial import PartialState

PROMPT_FIELDS = ("prompt_embeds", "prompt_embeds_mask", "pooled_prompt_embeds")
GROUP_FIELDS = (
    *PROMPT_FIELDS,
    *(f"negative_{name}" for name in PROMPT_FIELDS),
    *("condition_image_latents", "img_ids", "txt_ids"),
)
"""The extra fields that are the same for all samples of a prompt."""


@dataclass
class DiffusionOutput:
    """One sample. Tensors are on the CPU and have no batch axis; docs/server.md lists the extra fields."""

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
        finished = [sample.extra_fields for sample in samples if sample.stop_reason == "completed"]
        shared = {name: finished[0][name] for name in GROUP_FIELDS if finished and name in finished[0]}
        group = cls(request_id, shared, [], [], [], [])
        for sample in samples:
            own = {name: value for name, value in sample.extra_fields.items() if name not in shared}
            group.paths.append(group._add_path(own.pop("all_latents", ())))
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

    def _add_path(self, trajectory: Sequence[Tensor]) -> list[int]:
        path: list[int] = []
        for latent in trajectory:
            parent = path[-1] if path else -1
            siblings = (node for node, other in enumerate(self.parents) if other == parent)
            node = next((node for node in siblings if torch.equal(self.latents[node], latent)), len(self.latents))
            if node == len(self.latents):
                self.latents.append(latent.clone())
                self.parents.append(parent)
            path.append(node)
        return path
