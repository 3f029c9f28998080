"""The keyword options of the pool and of the HTTP client. docs/pool.md describes each."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from omni_rollout.base.validation import Strict


class RetryPolicy(Strict):
    max_attempts: PositiveInt = 4
    backoff: NonNegativeFloat = 0.5
    max_backoff: NonNegativeFloat = 30
    timeout: PositiveFloat = 3600


class SamplerOptions(RetryPolicy):
    deduplicate: bool = False
    dataset: str | None = None
    client_rank: int | None = None
    on_metrics: Callable[[dict[str, float]], Any] | None = None


class PoolOptions(SamplerOptions):
    backfill: bool = False
    max_staleness: NonNegativeInt | None = None
    samples_per_replica: PositiveInt = 256
    health_interval: PositiveFloat = 2
    health_timeout: PositiveFloat = 120
    launch_attempts: PositiveInt = 3
    placement_timeout: PositiveFloat = 300
    cpus_per_replica: NonNegativeFloat = 1
    gpus_per_replica: NonNegativeFloat | None = None
    transport: Literal["auto", "broadcast", "gloo"] = "auto"
    weight_store_dir: Annotated[str, BeforeValidator(str)] = "/var/tmp"
    api_key: str | None = None
    server_class: type | None = None
