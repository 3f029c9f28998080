"""The keyword options of the pool and of the HTTP client. docs/reference/pool.md describes each."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from omni_rollout.base.validation import Strict


class RetryPolicy(Strict):
    max_attempts: PositiveInt = 4
    """How often a request is tried."""
    backoff: NonNegativeFloat = 0.5
    """The first wait between tries, in seconds. It doubles, with jitter."""
    max_backoff: NonNegativeFloat = 30
    """The longest wait."""
    timeout: PositiveFloat = 3600
    """Seconds for one call, from when a replica gets it."""


class SamplerOptions(RetryPolicy):
    deduplicate: bool = False
    """Compute identical seeded requests once while they overlap. Their samples share tensors."""
    dataset: str | None = None
    """Copied into errors."""
    client_rank: int | None = None
    """Copied into errors."""
    on_metrics: Callable[[dict[str, float]], Any] | None = None
    """Called with the metrics, under `rollout/`, after each `generate`, `generate_groups` or stream. An error in it
    is logged."""


class PoolOptions(SamplerOptions):
    backfill: bool = False
    """Keep one more replica, on the caller's node, for when the attempts run out. It needs resources of its own."""
    max_staleness: NonNegativeInt | None = None
    """Begin a sample again if its first step is more versions than this behind when its group ends."""
    samples_per_replica: PositiveInt = 256
    """The most that a replica holds. The rest wait in the pool, lowest `priority` first."""
    health_interval: PositiveFloat = 2
    """Seconds between health checks of a replica."""
    health_timeout: PositiveFloat = 120
    """Seconds for which a replica may be silent."""
    launch_attempts: PositiveInt = 3
    """Failed launches after which nobody waits for that replica. Launches go on being tried."""
    placement_timeout: PositiveFloat = 300
    """Seconds to wait for a replica's resources."""
    cpus_per_replica: NonNegativeFloat = 1
    """In each replica's placement group."""
    gpus_per_replica: NonNegativeFloat | None = None
    """By default a replica's devices, if the cluster has GPUs. Set it on a cluster that scales up from none."""
    transport: Literal["auto", "broadcast", "gloo"] = "auto"
    """`broadcast` uses the collective on the caller's own machine too. `gloo` does so, and never uses NCCL."""
    weight_store_dir: Annotated[str, BeforeValidator(str)] = "/var/tmp"
    """Where the pool keeps its copy of the weights."""
    api_key: str | None = None
    """Guards each replica's own HTTP port."""
    server_class: type | None = None
    """A subclass of `RolloutServer` to run instead."""
