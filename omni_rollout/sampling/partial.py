"""An interrupted sample, in a form that outlives the process and the release that made it."""

from dataclasses import dataclass
from typing import Any

from omni_rollout.base.errors import InputError
from omni_rollout.sampling.plan import Branch
from omni_rollout.sampling.sample import Progress

FORMAT_VERSION = 1


@dataclass(frozen=True)
class PartialState:
    settings: dict[str, Any]
    branch: Branch
    prompt_key: int
    """A hash of the prompt and the negative prompt, so that no other request can continue it."""
    progress: Progress
    preemptions: int

    @property
    def steps_done(self) -> int:
        return len(self.progress.versions)

    def to_dict(self) -> dict[str, Any]:
        """Plain values and tensors only."""
        return {**vars(self), "progress": dict(vars(self.progress)), "format_version": FORMAT_VERSION}

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles name `restore` and nothing else of ours, so the classes are free to change.
        return restore, (self.to_dict(),)


def restore(stored: dict[str, Any]) -> PartialState:
    """The inverse of `PartialState.to_dict`. Stored pickles import this by name: it must stay where it is."""
    try:
        if stored["format_version"] != FORMAT_VERSION:
            message = f"has format version {stored['format_version']}, and this release reads {FORMAT_VERSION}"
            raise InputError(message, "resume_from")
        branch = tuple((int(step), int(child)) for step, child in stored["branch"])
        progress = Progress(**stored["progress"])
        return PartialState(dict(stored["settings"]), branch, stored["prompt_key"], progress, stored["preemptions"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"is not the `partial` of an aborted output ({error!r})", "resume_from") from None
