"""A checkpoint in diffusers' own pipeline, to compare results and speed with. It uses none of a family's code."""

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.reference.base import Reference
from omni_rollout.pipelines.reference.kinds import (
    KleinReference,
    Ltx2Reference,
    MiniMaxH3FromReferencesReference,
    MiniMaxH3Reference,
    WanReference,
    ZImageReference,
)
from omni_rollout.pipelines.storage.model_index import WITHOUT_DIFFUSERS

KINDS: dict[str, type[Reference]] = {
    "Flux2KleinPipeline": KleinReference,
    "LTX2Pipeline": Ltx2Reference,
    "LTX2ImageToVideoPipeline": Ltx2Reference,
    "MiniMaxH3Ref2VA": MiniMaxH3FromReferencesReference,
    "MiniMaxH3ModularPipeline": MiniMaxH3Reference,
    "WanImageToVideoPipeline": WanReference,
    "WanPipeline": WanReference,
    "ZImagePipeline": ZImageReference,
}


def reference_class(architecture: str) -> type[Reference]:
    if architecture in WITHOUT_DIFFUSERS:
        raise InputError(f"diffusers has no pipeline for {WITHOUT_DIFFUSERS[architecture]} to compare with", "model")
    return KINDS.get(architecture, Reference)
