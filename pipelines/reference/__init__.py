"""A checkpoint in diffusers' own pipeline, to compare results and speed with. It uses none of a family's code."""

from omni_rollout.pipelines.reference.base import Reference
from omni_rollout.pipelines.reference.kinds import KleinReference, Ltx2Reference, MiniMaxH3Reference, WanReference

KINDS: dict[str, type[Reference]] = {
    "Flux2KleinPipeline": KleinReference,
    "LTX2Pipeline": Ltx2Reference,
    "MiniMaxH3ModularPipeline": MiniMaxH3Reference,
    "WanImageToVideoPipeline": WanReference,
    "WanPipeline": WanReference,
}


def reference_class(architecture: str) -> type[Reference]:
    return KINDS.get(architecture, Reference)
