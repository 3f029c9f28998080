"""A trainer's config, parsed once into what the server reads. docs/reference/configuration.md describes each key."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from omni_rollout.api.algorithms import check_algorithm, sampled_as
from omni_rollout.api.options import Options
from omni_rollout.base.errors import InputError
from omni_rollout.base.unserved import refuse_unserved
from omni_rollout.base.validation import as_dict, parse, plain
from omni_rollout.sampling.settings import overlay

SHORT_DTYPES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"],
    BeforeValidator(lambda name: SHORT_DTYPES.get(str(name), str(name).removeprefix("torch."))),
]
VARIANTS = {
    "QwenImageDualGrpo": ("algorithm", "dual_grpo", ("QwenImagePipeline",)),
    "MiniMaxH3Ref2VA": ("task", "ref2va", ("MiniMaxH3Pipeline", "MiniMaxH3ModularPipeline")),
}
"""Families that load other parts of a checkpoint: the setting that asks for each, and the models that have it."""
HAS_TRAINER = "_has_trainer"
"""A key of the rollout config, set where verl's trainer sends the weights and replays the samples."""


class RolloutMode(enum.Enum):
    """How a replica shares its devices with a trainer, under verl's names."""

    HYBRID = "hybrid"
    COLOCATED = "colocated"
    STANDALONE = "standalone"


class ProfilerConfig(BaseModel):
    """verl's. It calls `start_profile` on every replica, and leaves it to each to know whether it is meant."""

    enable: bool | None = None
    tool: str | None = "torch"
    all_ranks: bool | None = None
    ranks: list[int] | None = None
    save_path: str | None = None

    def records(self, replica_rank: int) -> bool:
        return bool(self.enable and self.tool == "torch" and (self.all_ranks or replica_rank in (self.ranks or [0])))


class RolloutConfig(BaseModel, frozen=True):
    """Keys that are not here are the trainer's own, and are passed over."""

    dtype: Dtype = "bfloat16"
    """Also `float32` and `float16`. Without an accelerator, `omni-rollout sample` defaults to `float32`."""
    load_format: str = "auto"
    """With a name that starts with `dummy`, the transformer arrives by sync, and nothing is served until all of it
    has. Once an adapter arrives, tensors that were never sent come from the checkpoint, as Wan 2.2's second
    transformer always does."""
    enforce_eager: bool = False
    """Otherwise the transformer's blocks are compiled during the launch, on a GPU."""
    max_num_seqs: PositiveInt = 1024
    """The most samples under way. A diffusion engine admits fewer if they fill 4 forward passes. In exact mode it is
    at least twice `exact_batch`."""
    tensor_model_parallel_size: PositiveInt = 1
    """All of a replica's devices, on one node. `ulysses_degree` takes its share of them."""
    data_parallel_size: PositiveInt = 1
    """Must be 1. Use more replicas."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Must be 1."""
    rollout_attn_backend: str | None = None
    """By default the engine chooses. float32 always uses `TORCH_SDPA`. In exact mode,
    `TORCH_SDPA` is passed over."""
    enable_sleep_mode: bool = True
    """Without it, `sleep` frees no weights."""
    free_cache_engine: bool = True
    """Without it, `sleep` does nothing."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """Passed to the engine. A diffusion engine has no cache that it sizes."""
    seed: int | None = None
    """Passed to the engine."""
    vae_use_tiling: bool | None = None
    """Decode in tiles, which needs less memory."""
    disable_log_stats: bool = True
    """False adds a progress line every 10 s."""
    profiler: ProfilerConfig | None = None
    """verl's. `start_profile` then records only with `enable` and the `torch` tool, on the replicas in `ranks` or
    `all_ranks`, into `save_path`."""
    val_kwargs: dict[str, Any] = {}
    """verl-omni's validation settings. If they are given, they and the training settings are checked at the launch."""
    pipeline: dict[str, Any] = {}
    """Default sampling settings. An unknown one is refused at the launch."""
    algo: dict[str, Any] = {}
    """More of them."""
    engine_kwargs: dict[str, Any] = {}
    """The two sections below."""


class Parallelism(BaseModel, frozen=True):
    """verl gives a replica `tensor_model_parallel_size` devices, so the sequence is split over some of those."""

    devices: PositiveInt
    ulysses_degree: PositiveInt = 1
    tensor_parallel_size: PositiveInt | None = None
    """The engine's own option, which wins."""

    @property
    def tensor_ranks(self) -> int:
        return self.tensor_parallel_size or max(1, self.devices // self.ulysses_degree)

    @property
    def ranks(self) -> int:
        return self.tensor_ranks * self.ulysses_degree


class ModelConfig(BaseModel, frozen=True):
    path: Annotated[str, BeforeValidator(str)]
    """A checkpoint's folder, or its name on the Hugging Face hub. `local_path` wins, if it is given."""
    architecture: str | None = None
    """Overrides `_class_name` in model_index.json, which chooses the family."""
    algorithm: str | None = None
    """The default algorithm. Another name is refused, unless verl-omni has registered it. Then it is taken to change
    only the loss, and is sampled as `flow_grpo`."""
    model_type: str | None = None
    """It can say that such an algorithm is sampled as DiffusionNFT or DPO instead."""
    external_lib: Annotated[Any, BeforeValidator(plain)] = None
    """verl-omni's modules that register such a name."""
    config_path: str | None = None
    """With these two a trainer takes its transformer from elsewhere. Without a trainer, that is refused."""
    transformer_subfolder: str = "transformer"
    """The same."""
    trust_remote_code: bool = False
    """Passed to the engine."""
    attn_backend: str | None = None
    """The trainer's attention, by diffusers' name for it. Exact mode's window uses it. The default is `native`."""
    lora_rank: Any = None
    """Sizes the adapter in the estimate of memory."""
    target_modules: Annotated[Any, BeforeValidator(plain)] = None
    """So does this."""

    @property
    def sampled_as(self) -> str | None:
        return sampled_as(self.algorithm, self.model_type)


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
        if options.get("exact_batch") == "auto":
            message = "is auto, and no actor.ppo_micro_batch_size_per_gpu is known here; give the number"
            raise InputError(message, "engine_kwargs.omni_rollout.exact_batch")
        if not given.get(HAS_TRAINER):
            options["lora"] = options.get("lora") or model.get("lora_adapter_path")
        overrides = as_dict(rollout.engine_kwargs.get("vllm_omni"), "engine_kwargs.vllm_omni")
        overrides = {str(key).replace("-", "_"): value for key, value in overrides.items()}
        read = cls(
            rollout,
            parse(ModelConfig, {**model, "path": model.get("local_path") or model.get("path")}, "model_config."),
            parse(Options, options, "engine_kwargs.omni_rollout."),
            overrides.pop("output_mode", None) or "diffusion",
            overrides,
            given,
        )
        refuse_unserved([read.model.architecture, read.model.algorithm, overrides.get("pipeline_name")], "model_config")
        if read.output_mode == "diffusion":
            check_algorithm(read.model.algorithm, read.model.external_lib)
        variant = variant_for(read.sampling_defaults)
        if variant is None or read.model.architecture not in (None, *VARIANTS[variant][2]):
            return read
        return replace(read, model=read.model.model_copy(update={"architecture": variant}))

    @property
    def has_trainer(self) -> bool:
        return bool(self.given.get(HAS_TRAINER))

    @cached_property
    def parallelism(self) -> Parallelism:
        overrides, devices = self.engine_overrides, self.rollout.tensor_model_parallel_size
        degrees = overrides.get("ulysses_degree"), overrides.get("usp"), self.given.get("ulysses_degree")
        degree = next((each for each in degrees if each is not None), 1)
        given = {"ulysses_degree": degree, "tensor_parallel_size": overrides.get("tensor_parallel_size")}
        split = parse(Parallelism, {"devices": devices, **given})
        if devices > 1 and not split.tensor_parallel_size and devices % split.ulysses_degree:
            message = f"must divide tensor_model_parallel_size, {devices}, which counts all of a replica's devices"
            raise InputError(message, "ulysses_degree")
        return split

    @property
    def encoders(self) -> Literal["auto", "device", "host", "layers"]:
        is_offloaded = self.options.encoders == "auto" and self.engine_overrides.get("enable_cpu_offload")
        return "host" if is_offloaded else self.options.encoders

    @property
    def sleeps(self) -> bool:
        """Whether `sleep` takes the weights off the device."""
        is_enabled = self.engine_overrides.get("enable_sleep_mode", self.rollout.enable_sleep_mode)
        return bool(is_enabled) and self.rollout.free_cache_engine

    @property
    def decodes_in_tiles(self) -> bool:
        return bool(self.engine_overrides.get("vae_use_tiling", self.rollout.vae_use_tiling))

    @property
    def weights_arrive_by_sync(self) -> bool:
        return is_dummy(self.engine_overrides.get("load_format") or self.rollout.load_format)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What a diffusion request's own settings are laid over."""
        algorithm = {"algorithm": self.model.sampled_as}
        return _public(overlay(self.rollout.pipeline, self.rollout.algo, algorithm, self.options.sampling))

    @property
    def trainer_requests(self) -> dict[str, dict[str, Any]]:
        """The settings that verl-omni will send in training and in validation, by where its config has them."""
        if "pipeline" not in (validation := self.rollout.val_kwargs):
            return {}
        training = self.sampling_defaults | {"logprobs": self.given.get("calculate_log_probs")}
        changes = (_public(as_dict(validation.get(key), f"val_kwargs.{key}")) for key in ("pipeline", "algo"))
        return {
            "rollout": training,
            "val_kwargs": overlay(training, *changes, self.options.validation_sampling, {"logprobs": False}),
        }


def variant_for(settings: Mapping[str, Any]) -> str | None:
    return next((name for name, (key, value, _) in VARIANTS.items() if settings.get(key) == value), None)


def with_options(config: Any, **defaults: Any) -> dict[str, Any]:
    """A plain copy of a rollout config, with the project's own options filled in where it has not set them."""
    given = as_dict(config, "config")
    engine_kwargs = as_dict(given.get("engine_kwargs"), "engine_kwargs")
    options = defaults | as_dict(engine_kwargs.get("omni_rollout"), "engine_kwargs.omni_rollout")
    return {**given, "engine_kwargs": {**engine_kwargs, "omni_rollout": options}}


def with_lora(config: Any, path: object) -> dict[str, Any]:
    """A plain copy of a rollout config that starts with this adapter, or with None with none."""
    config = with_options(config)
    config["engine_kwargs"]["omni_rollout"]["lora"] = path and str(path)
    return config


def with_checkpoint_loaded(config: dict[str, Any]) -> dict[str, Any]:
    """For a server that no trainer is sure to send weights to, whichever way the config asks for a dummy load."""
    engine_kwargs = as_dict(config.get("engine_kwargs"), "engine_kwargs")
    overrides = as_dict(engine_kwargs.get("vllm_omni"), "engine_kwargs.vllm_omni")
    dummies = [key for key in ("load_format", "load-format") if is_dummy(overrides.get(key))]
    kept = {key: value for key, value in overrides.items() if key not in dummies}
    changed: dict[str, Any] = {"engine_kwargs": engine_kwargs | {"vllm_omni": kept}} if dummies else {}
    return config | changed | ({"load_format": "auto"} if is_dummy(config.get("load_format")) else {})


def writes_tokens(config: dict[str, Any]) -> bool:
    return ServerConfig.read(config, {"path": "any"}).output_mode == "ar"


def is_validation(sampling_params: Mapping[str, Any], val_kwargs: Mapping[str, Any]) -> bool:
    """verl-omni does not say which a request is for. Only in validation does it send that one seed as it is."""
    if "pipeline" not in val_kwargs or "seed" not in sampling_params or sampling_params.get("logprobs"):
        return False
    return bool(sampling_params["seed"] == val_kwargs.get("seed"))


def is_dummy(load_format: Any) -> bool:
    """verl also has `dummy_dtensor`, `dummy_hf` and `dummy_megatron`."""
    return str(load_format).startswith("dummy")


def _public(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith("_")}


def _model_keys(model_config: Any) -> dict[str, Any]:
    # A trainer's model config also holds tokenizers, and interpolations that no longer resolve.
    names = [*ModelConfig.model_fields, "local_path", "lora_adapter_path"]
    if hasattr(model_config, "keys"):
        return {name: model_config.get(name) for name in names}
    if not any(hasattr(model_config, name) for name in names):
        raise InputError(f"must be a mapping with a path, not {type(model_config).__name__}", "model_config")
    return {name: getattr(model_config, name, None) for name in names}
