"""The options that this engine adds to a trainer's config."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from omni_rollout.base.validation import Strict


class Options(Strict):
    """The project's own options, from `engine_kwargs.omni_rollout`."""

    pixel_dtype: Literal["float32", "uint8"] = "float32"
    """`float32` in [0, 1], or `uint8`, which verl's replica, the pool and the commands choose."""
    sampling: dict[str, Any] = {}
    """Default sampling settings for which the trainer's config has no key, such as `share_start`."""
    validation_sampling: dict[str, Any] = {}
    """The same, for verl-omni's validation alone."""
    branch_points: list[int] = []
    """The default of `generate_group`."""
    exact_batch: PositiveInt | None = None
    """The trainer's micro-batch size. It turns on exact mode. In a trainer's config, `auto` takes the actor's, and
    `bypass_mode` in half precision implies that."""
    accept_gap: bool = False
    """Keep `bypass_mode` on even if the trainer's log-probs are not far inside its clip range of the rollout's."""
    fast_steps: Literal["merged", "fp8"] | None = None
    """`merged` or `fp8`: cheaper arithmetic outside the window."""
    fast_validation: bool = False
    """Whether validation has `fast_steps` too."""
    compile_on_cpu: bool = False
    """Compile the blocks without a GPU too."""
    encoders: Literal["auto", "device", "host", "layers"] = "auto"
    """Where the text encoders stay: `device`, `host` or `layers`. `auto` chooses by the device's memory."""
    device_memory: PositiveFloat | None = None
    """The GiB to plan for, in place of what the device reports."""
    max_batch_tokens: PositiveInt | None = None
    """The most tokens in a forward pass of several rows: 32,768, or 8,192 on a CPU. An OOM halves it until the next
    update or sleep."""
    max_sample_tokens: PositiveInt = 131_072
    """A sample with more latent tokens is refused. So is a trajectory over 2 GiB."""
    prompt_cache_bytes: Annotated[int, Field(ge=0)] = 2**29
    """The bound on cached encodings, which are on the device."""
    step_cache_bytes: Annotated[int, Field(ge=0)] = 2**28
    """The bound on shared steps, which are on the device."""
    threads: PositiveInt | None = None
    """For each CPU worker. By default it takes all usable cores."""
    launch_timeout: PositiveFloat = 1800
    """Seconds for the launch, with its compiling."""
    stall_timeout: PositiveFloat = 600
    """Seconds for one step of the running samples."""
    sync_timeout: PositiveFloat = 600
    """Seconds for each message of a weight update."""
    max_restarts: NonNegativeInt = 3
    """Under verl, how often in a row a replica is launched again before its death ends the run. A request may be on
    that many dying replicas too. With 0, no copy of the weights is kept."""
    health_timeout: PositiveFloat = 120
    """Under verl, the seconds for which a replica's process may be frozen before it is restarted."""
    profile_dir: str = "profiles"
    """Where traces go. It wins over `profiler.save_path`."""
    open_routes: bool = False
    """Serve a reward model's HTTP routes on its node's address, with no key."""
    verbose: bool = False
    """Show vLLM's INFO lines. `VLLM_LOGGING_LEVEL` wins."""
    lora: Annotated[str, BeforeValidator(str)] | None = None
    """An adapter to start with: a file, a folder, or a checkpoint of verl-omni's trainer. Without a trainer, the
    default is the model config's `lora_adapter_path`."""
