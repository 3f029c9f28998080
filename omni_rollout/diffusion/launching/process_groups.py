"""Keeping a worker that runs in the caller's process out of the caller's `torch.distributed`.

vllm-omni takes the default process group even for one rank, and needs it only to start and to stop.
"""

import contextlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch.distributed import distributed_c10d as c10d

from omni_rollout.base.environment import changed_environment

RENDEZVOUS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
"""The worker sets these for itself. It would prefer a job script's port, which all replicas on a node inherit."""
TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag", "pg_coalesce_state")
# Groups are named by their count, in one registry for the whole process.
_first_names = itertools.count(1_000_000, 1000)


class PrivateProcessGroups:
    def __init__(self) -> None:
        tables: dict[str, dict] = {name: {} for name in TABLES}
        self._world = SimpleNamespace(default_pg=None, group_count=next(_first_names), comms=[], **tables)

    @contextlib.contextmanager
    def in_use(self, backend: str | None = None) -> Iterator[None]:
        """Meanwhile the process sees only these groups. `backend` starts a default one of one rank, with no port."""
        theirs, c10d._world = c10d._world, self._world  # type: ignore[assignment]
        try:
            with changed_environment(dict.fromkeys(RENDEZVOUS)):
                if backend is not None:
                    torch.distributed.init_process_group(
                        backend, store=torch.distributed.HashStore(), world_size=1, rank=0
                    )
                yield
        finally:
            # Destroying a default group would unregister every group in the process, the caller's too.
            self._world.default_pg = None
            c10d._world = theirs
            c10d._update_default_pg(theirs.default_pg)
