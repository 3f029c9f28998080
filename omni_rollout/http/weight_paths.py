"""Keeping the paths that a request names inside one folder."""

from pathlib import Path

from omni_rollout.base.errors import InputError
from omni_rollout.routes.faults import Forbidden

ADAPTER_CONFIG = "adapter_config.json"


def confine(path: str, weights_dir: Path | None) -> Path:
    """The real path, if everything that an update could read from it lies inside `weights_dir`."""
    if weights_dir is None:
        raise Forbidden("cannot be read: the service was started without --weights-dir", "path")
    root = weights_dir.resolve()
    try:
        target = (root / path).resolve()
        # The same answer whether or not something is there.
        _check_inside(target, root, path)
        if not target.exists():
            raise InputError(f"there is no {path!r} in --weights-dir", "path")
        # A checkpoint's tensors are up to three levels down, and an adapter's config is beside its file.
        reached = [target.with_name(ADAPTER_CONFIG)]
        if target.is_dir():
            reached = [entry for pattern in ("*", "*/*", "*/*/*") for entry in target.glob(pattern)]
        for entry in reached:
            _check_inside(entry.resolve(), root, path)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path!r:.80} is not a usable path ({type(error).__name__})", "path") from None
    return target


def _check_inside(resolved: Path, root: Path, asked: str) -> None:
    if not resolved.is_relative_to(root):
        raise Forbidden(f"{asked!r:.80} leads outside --weights-dir", "path")
