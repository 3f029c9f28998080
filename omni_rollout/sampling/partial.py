"""An interrupted sample, in a form that outlives the process and the release that made it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from omni_rollout.base.digests import digest_of_values
from omni_rollout.base.errors import InputError
from omni_rollout.sampling.plan import Branch, Plan, boundaries
from omni_rollout.sampling.sample import Progress

FORMAT_VERSION = 2
"""Version 1 has no `model` and no `checksum`. Stored states of it still resume, unchecked by either."""


@dataclass(frozen=True)
class PartialState:
    settings: dict[str, Any]
    branch: Branch
    prompt_key: int
    """A hash of the prompt and the negative prompt, so that no other request can continue it."""
    progress: Progress
    preemptions: int
    position: int | None = None
    """`steps_done` as it was made, against which a damaged copy shows. Stored states of version 1 may have none."""
    model: str | None = None
    """A digest of the checkpoint that the engine was launched on. Updates since then do not change it."""
    checksum: str | None = None

    def sealed(self, model: str) -> "PartialState":
        state = replace(self, model=model)
        return replace(state, checksum=state._digest())

    def check_seal(self, model: str) -> None:
        if self.checksum is None and self.model is None:
            return
        try:
            is_whole = self.checksum == self._digest()
        except (TypeError, ValueError, RuntimeError):
            is_whole = False
        if not is_whole:
            raise InputError("is damaged: it does not match its checksum", "resume_from")
        if self.model != model:
            raise InputError("was made for another model: this checkpoint has other weights", "resume_from")

    def _digest(self) -> str:
        return digest_of_values(vars(self) | {"progress": vars(self.progress), "checksum": None})

    @property
    def steps_done(self) -> int:
        return len(self.progress.versions)

    def to_dict(self) -> dict[str, Any]:
        """Plain values and tensors only."""
        version = 1 if self.checksum is None else FORMAT_VERSION
        return {**vars(self), "progress": dict(vars(self.progress)), "format_version": version}

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles name `restore` and nothing else of ours, so the classes are free to change.
        return restore, (self.to_dict(),)


def restore(stored: dict[str, Any]) -> PartialState:
    """The inverse of `PartialState.to_dict`. Stored pickles import this by name: it must stay where it is."""
    try:
        if stored["format_version"] not in (1, FORMAT_VERSION):
            message = f"has format version {stored['format_version']}, and this release reads up to {FORMAT_VERSION}"
            raise InputError(message, "resume_from")
        branch = tuple((int(step), int(child)) for step, child in stored["branch"])
        progress = Progress(**stored["progress"])
        counts = stored["preemptions"], stored.get("position")
        seal = () if stored["format_version"] == 1 else (str(stored["model"]), str(stored["checksum"]))
        return PartialState(dict(stored["settings"]), branch, stored["prompt_key"], progress, *counts, *seal)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"is not the `partial` of an aborted output ({error!r})", "resume_from") from None


def check_fits(partial: PartialState, plan: Plan, shape: tuple[int, ...], has_trajectory: bool) -> None:
    """Each part of the state must be what the plan makes in that many steps."""
    progress = partial.progress
    if not all(isinstance(part, list) for part in (progress.versions, progress.window_latents, progress.log_probs)):
        raise InputError("is damaged: its versions, window_latents and log_probs must be lists", "resume_from")
    done, recorded = partial.steps_done, boundaries(step for step in plan.window if step < partial.steps_done)
    noisy = sum(step.noise_key is not None for step in plan.steps[:done])
    extrapolates = done < len(plan.steps) and plan.steps[done].step_ratio is not None

    def are(tensors: list[Any], count: int, shape: tuple[int, ...]) -> bool:
        fit = (isinstance(x, Tensor) and (x.shape, x.dtype) == (shape, torch.float32) for x in tensors)
        return len(tensors) == count and all(fit) and all(x.isfinite().all() for x in tensors)

    sound = {
        "versions": 0 < done < len(plan.steps) and partial.position in (None, done),
        "counts": all(type(n) is int and abs(n) < 2**63 for n in (*progress.versions, partial.preemptions)),
        "latent": are([progress.latent], 1, shape),
        "velocity": are([] if progress.velocity is None else [progress.velocity], extrapolates, shape),
        "window_latents": are(progress.window_latents, len(recorded) if has_trajectory else 0, shape),
        "log_probs": are(progress.log_probs, noisy, ()),
    }
    if bad := [name for name, is_sound in sound.items() if not is_sound]:
        message = f"is damaged, or made for another model: its {' and '.join(bad)} cannot be those of step {done}"
        raise InputError(message, "resume_from")
