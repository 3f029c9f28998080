"""Where a trainer and a worker meet: at verl's kind of socket, under a name that no other cluster has."""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import stat
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from omni_rollout.base.errors import WeightSyncError

PROBE_SECONDS = 10
JOB_ID_BYTES = 6
"""A socket's path has at most 107 characters."""


@dataclass(frozen=True)
class SyncLink:
    job_id: str
    replica_rank: int
    update_id: str | None = None
    ranks: int = 1
    timeout: float = 600
    """Seconds that either side waits for the other's next message."""
    machine: str = ""

    @property
    def whole_timeout(self) -> float:
        """For all of a transfer, which has many messages."""
        return 3 * self.timeout

    def path(self, rank: int) -> Path:
        if self.update_id is not None and not re.fullmatch(r"[\w.-]{1,40}", str(self.update_id)):
            raise WeightSyncError("must be up to 40 letters, digits, dots or dashes", "zmq_update_id")
        update = "" if self.update_id is None else f"-update-{self.update_id}"
        return Path(f"/tmp/rl-colocate-zmq-{self.job_id}-replica-{self.replica_rank}-rank-{rank}{update}.sock")


def unique_job_id() -> str:
    """The same in every process of one Ray job on one node. Without Ray, it is new each time.

    Every cluster counts its jobs from 1, so the number alone would let two trainers on one machine swap weights.
    """
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return secrets.token_hex(JOB_ID_BYTES)
    context = ray.get_runtime_context()
    job_on_node = f"{context.get_job_id()} {context.get_node_id()}"
    return hashlib.blake2b(job_on_node.encode(), digest_size=JOB_ID_BYTES).hexdigest()


def remove_dead_sockets(link: SyncLink) -> None:
    """Those that killed senders have left for this replica. Another update's may be too new to listen yet."""
    own = set(map(link.path, range(link.ranks)))
    for path in link.path(0).parent.glob(
        replace(link, update_id="ID").path(0).name.replace("0-update-ID", "*-update-*")
    ):
        with contextlib.suppress(FileNotFoundError):
            found = path.lstat()
            is_settled = path in own or found.st_mtime < time.time() - PROBE_SECONDS
            if is_settled and found.st_uid == os.geteuid() and stat.S_ISSOCK(found.st_mode) and not is_listening(path):
                path.unlink()


def is_our_socket(path: Path) -> bool:
    """False if nothing is there yet. Anyone can write to /tmp, so someone else's file raises."""
    try:
        found = path.lstat()
    except FileNotFoundError:
        return False
    if found.st_uid != os.geteuid() or not stat.S_ISSOCK(found.st_mode):
        raise WeightSyncError(f"{path} is not a socket of this user's (its owner is uid {found.st_uid})")
    return True


def is_listening(address: Path | tuple[str, int]) -> bool:
    """A killed sender leaves its socket's file behind, and nobody answers there."""
    try:
        if isinstance(address, tuple):
            socket.create_connection(address, PROBE_SECONDS).close()
        else:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(PROBE_SECONDS)
                probe.connect(str(address))
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    except OSError:
        # A suspended process's backlog fills up. Whoever waits for it has a deadline.
        return True
    return True


def machine_id() -> str:
    """Equal in processes that see the same /tmp and the same processes."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    folders = [(found.st_dev, found.st_ino) for found in map(os.stat, ("/tmp", "/proc/self/ns/pid"))]
    return f"{socket.gethostname()} {boot} {folders} {os.geteuid()}"
