"""The rollout folder: a manifest, and one subfolder for each finished group.

Everything is written under a staging folder and renamed into place, so whatever has its final name is whole.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.files.codec import json_bytes
from omni_rollout.files.group import RECORD, Group, load_group, pack_group, record_with_gaps
from omni_rollout.files.run_identity import run_differences

__all__ = ["FolderWriter", "Group", "RolloutFolder", "load_rollouts"]

FORMAT = "omni-rollout"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_GROUPS, _STAGING, _LOCK = "groups", ".staging", ".lock"
_NOT_CONTENT = {_STAGING, _LOCK, ".DS_Store", "lost+found"}


class RolloutFolder:
    """The groups that were finished when the folder was opened, in order of index, each loaded when asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = _read_run(path)
        names = (entry.name for entry in (path / _GROUPS).glob("*"))
        self.indices = sorted(int(name) for name in names if name.isdecimal() and name == f"{int(name):06d}")

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Group:
        return load_group(group_path(self.path, self.indices[position]))

    def __iter__(self) -> Iterator[Group]:
        return (self[position] for position in range(len(self)))


def load_rollouts(path: str | Path) -> RolloutFolder:
    """Open a rollout folder. Its groups are read one at a time, as they are asked for."""
    return RolloutFolder(Path(path))


def group_path(folder: Path, index: int) -> Path:
    return folder / _GROUPS / f"{index:06d}"


class FolderWriter:
    """Starts the folder of `run`, or continues it. Use it in a `with` block."""

    def __init__(self, path: str | Path, run: Mapping[str, Any]) -> None:
        self.path = Path(path)
        try:
            self.run = json.loads(json_bytes(dict(run)))
        except (TypeError, ValueError) as error:
            raise InputError(f"must hold only what JSON can: {error}", "run") from None
        self._lock: IO[bytes] | None = None

    def __enter__(self) -> Self:
        # Once before the lock file is made, to leave nothing in another's folder, and once under the lock.
        self._check_ownership()
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            lock = stack.enter_context((self.path / _LOCK).open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError("another process is writing to this folder", str(self.path)) from None
            self._check_ownership()
            if (self.path / _STAGING).exists():
                shutil.rmtree(self.path / _STAGING)
            if not (self.path / MANIFEST).exists():
                manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "run": self.run}
                with self._staged(MANIFEST, {MANIFEST: json_bytes(manifest, indent=2)}) as staged:
                    (staged / MANIFEST).rename(self.path / MANIFEST)
            (self.path / _GROUPS).mkdir(exist_ok=True)
            _sync(self.path)
            stack.pop_all()
        self._lock = lock
        return self

    def __exit__(self, *exception: object) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def has(self, index: int) -> bool:
        """Whether the group with this number has been written whole."""
        return group_path(self.path, index).is_dir()

    def write(self, group: Group) -> None:
        """Store a group whole or not at all. Call it from one thread at a time."""
        if self._lock is None:
            raise RolloutError("a FolderWriter writes only inside its `with` block")
        if type(group.index) is not int or group.index < 0:
            raise InputError(f"must be an integer from 0 up, not {group.index!r}", "index")
        if self.has(group.index):
            raise InputError(f"already holds group {group.index}", str(self.path))
        target = group_path(self.path, group.index)
        with self._staged(f"group {group.index}", pack_group(group)) as staged:
            staged.rename(target)
            _sync(target.parent)

    def set_gaps(self, index: int, gaps: list[list[float]], checks: list[dict[str, Any]] | None = None) -> None:
        """Record a stored group's replay gaps, whole or not at all."""
        target = group_path(self.path, index)
        with self._staged(f"the gaps of group {index}", {RECORD: record_with_gaps(target, gaps, checks)}) as staged:
            (staged / RECORD).replace(target / RECORD)

    @contextlib.contextmanager
    def _staged(self, what: str, files: Mapping[str, bytes]) -> Iterator[Path]:
        staging = self.path / _STAGING
        try:
            staging.mkdir()
            for name, data in files.items():
                (staging / name).write_bytes(data)
                _sync(staging / name)
            _sync(staging)
            yield staging
        except OSError as error:
            message = f"could not write {what} to {self.path} ({error.strerror}); the same command continues the run"
            raise OSError(error.errno, message) from error
        finally:
            if staging.exists():
                shutil.rmtree(staging)

    def _check_ownership(self) -> None:
        if (self.path / MANIFEST).exists():
            if differences := run_differences(_read_run(self.path), self.run):
                more = f", and {len(differences) - 5} more" if len(differences) > 5 else ""
                message = f"holds another run ({'; '.join(differences[:5])}{more}); choose another folder"
                raise InputError(message, str(self.path))
        elif self.path.is_dir():
            if foreign := {entry.name for entry in self.path.iterdir()} - _NOT_CONTENT:
                message = f"is not a rollout folder and is not empty (it holds {min(foreign)!r}); choose another folder"
                raise InputError(message, str(self.path))
        elif self.path.exists():
            raise InputError("is a file, not a folder", str(self.path))


def _read_run(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"is not a rollout folder: it has no {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(cause, str(folder))
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"is damaged: {error}", str(path)) from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"is not a rollout folder: its {MANIFEST} belongs to something else", str(folder))
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        message = f"has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade omni-rollout"
        raise InputError(message, str(folder))
    if version != FORMAT_VERSION or not isinstance(manifest.get("run"), dict):
        raise InputError("is damaged: it lacks a valid format_version or run", str(path))
    return manifest["run"]


def _sync(path: Path) -> None:
    """Without this, a power cut could keep a rename and lose the contents."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
