"""A trainer's config, parsed once into what the server reads. docs/configuration.md describes each key."""

import enum
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt

from omni_rollout.errors import InputError
from omni_rollout.validation import as_dict, parse

SHORT_DTYPES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"],
    BeforeValidator(lambda name: SHORT_DTYPES.get(str(name), str(name).removeprefix("torch."))),
]


class RolloutMode(enum.Enum):
    HYBRID = "hybrid"
    COLOCATED = "colocated"
    STANDALONE = "standalone"


class Options(BaseModel):
    """The project's own options, from `engine_kwargs.omni_rollout`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    pixel_dtype: Literal["float32", "uint8"] = "float32"
    sampling: dict[str, Any] = {}
    branch_points: list[int] = []
    max_batch_tokens: PositiveInt | None = None
    max_sample_tokens: PositiveInt = 131_072
    prompt_cache_bytes: Annotated[int, Field(ge=0)] = 2**29
    step_cache_bytes: Annotated[int, Field(ge=0)] = 2**28
    threads: PositiveInt | None = None
    launch_timeout: PositiveFloat = 1800
    stall_timeout: PositiveFloat = 600
    sync_timeout: PositiveFloat = 600
    profile_dir: str = "profiles"


class RolloutConfig(BaseModel):
    """Keys that are not here are the trainer's own, and are passed over."""

    model_config = ConfigDict(frozen=True)

    dtype: Dtype = "bfloat16"
    load_format: str = "auto"
    enforce_eager: bool = False
    max_num_seqs: PositiveInt = 1024
    tensor_model_parallel_size: PositiveInt = 1
    data_parallel_size: PositiveInt = 1
    pipeline_model_parallel_size: PositiveInt = 1
    rollout_attn_backend: str | None = None
    enable_sleep_mode: bool = True
    free_cache_engine: bool = True
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    pipeline: dict[str, Any] = {}
    algo: dict[str, Any] = {}
    engine_kwargs: dict[str, Any] = {}


class ModelConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    path: Annotated[str, BeforeValidator(str)]
    architecture: str | None = None
    algorithm: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ServerConfig:
    rollout: RolloutConfig
    model: ModelConfig
    options: Options
    output_mode: str
    engine_overrides: dict[str, Any]
    """`engine_kwargs.vllm_omni`, without `output_mode`."""
    given: dict[str, Any]
    """The whole rollout config as plain values, for keys that one kind of engine alone reads."""

    @classmethod
    def read(cls, config: Any, model_config: Any) -> "ServerConfig":
        given, model = as_dict(config, "config"), _model_keys(model_config)
        rollout = parse(RolloutConfig, given)
        for key in ("pipeline_model_parallel_size", "data_parallel_size"):
            if getattr(rollout, key) > 1:
                raise InputError("must be 1: use tensor_model_parallel_size, or more replicas", key)
        options = as_dict(rollout.engine_kwargs.get("omni_rollout"), "engine_kwargs.omni_rollout")
        overrides = as_dict(rollout.engine_kwargs.get("vllm_omni"), "engine_kwargs.vllm_omni")
        overrides = {str(key).replace("-", "_"): value for key, value in overrides.items()}
        return cls(
            rollout,
            parse(ModelConfig, {**model, "path": model.get("local_path") or model.get("path")}, "model_config."),
            parse(Options, options, "engine_kwargs.omni_rollout."),
            overrides.pop("output_mode", None) or "diffusion",
            overrides,
            given,
        )

    @property
    def weights_arrive_by_sync(self) -> bool:
        return str(self.engine_overrides.get("load_format") or self.rollout.load_format).startswith("dummy")

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What a diffusion request's own settings are laid over."""
        merged = {**self.rollout.pipeline, **self.rollout.algo, "algorithm": self.model.algorithm}
        return {key: value for key, value in (merged | self.options.sampling).items() if not key.startswith("_")}


def with_options(config: Any, **defaults: Any) -> dict[str, Any]:
    """A plain copy of a rollout config, with the project's own options filled in where it has not set them."""
    given = as_dict(config, "config")
    engine_kwargs = as_dict(given.get("engine_kwargs"), "engine_kwargs")
    options = defaults | as_dict(engine_kwargs.get("omni_rollout"), "engine_kwargs.omni_rollout")
    return {**given, "engine_kwargs": {**engine_kwargs, "omni_rollout": options}}


def _model_keys(model_config: Any) -> dict[str, Any]:
    # A trainer's model config also holds tokenizers, and interpolations that no longer resolve.
    names = [*ModelConfig.model_fields, "local_path"]
    if hasattr(model_config, "keys"):
        return {name: model_config.get(name) for name in names}
    if not any(hasattr(model_config, name) for name in names):
        raise InputError(f"must be a mapping with a path, not {type(model_config).__name__}", "model_config")
    return {name: getattr(model_config, name, None) for name in names}
