"""A user's reward function, called as verl-omni calls it."""

import asyncio
import inspect
import math
import pkgutil
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.base.errors import InputError, RolloutError, did_you_mean
from omni_rollout.files.rows import PromptRow

OF_EACH_SAMPLE = ("data_source", "solution_image", "ground_truth", "extra_info")
FLAGS = {"reward_router_address": "--reward-address", "server_url": "--reward-address"}
FLAGS |= {"model_name": "--reward-model", "reward_model_tokenizer": "--reward-model"}


@dataclass(frozen=True)
class RewardOptions:
    name: str
    """`module:function`, or `file.py:function`."""
    address: str | None = None
    model: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Those that are the same for every sample."""

    @classmethod
    def load(cls, options: RewardOptions) -> Self:
        function = _find_function(options.name)
        parameters = inspect.signature(function).parameters
        arguments = {**_server_arguments(options, parameters), **options.arguments}
        for name in arguments:
            if not _takes(parameters, name):
                message = f"{options.name} has no argument {name!r}{did_you_mean(name, parameters)}"
                raise InputError(message, FLAGS.get(name, "--reward-arg"))
        for name, parameter in parameters.items():
            if _is_required(parameter) and name not in arguments and name not in OF_EACH_SAMPLE:
                flag = FLAGS.get(name, f"--reward-arg {name}=VALUE")
                raise InputError(f"{options.name} needs {name}; give it with {flag}", "--reward")
        return cls(options.name, function, arguments)

    def of(self, row: PromptRow, sample: DiffusionOutput, runner: asyncio.Runner) -> float:
        parameters = inspect.signature(self.function).parameters
        declared = {name: value for name, value in _sample_arguments(row, sample).items() if _takes(parameters, name)}
        try:
            result = self.function(**{**declared, **self.arguments})
            result = runner.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            raise RolloutError(f"{self.name} raised {error!r}") from error
        if (score := _finite(result.get("score") if isinstance(result, Mapping) else result)) is None:
            raise RolloutError(f"{self.name} returned {result!r:.80}, and not a finite number or a dict with a score")
        return score


def _find_function(name: str) -> Callable[..., Any]:
    place, _, attribute = name.rpartition(":")
    if not place:
        raise InputError(f"must be module:function or file.py:function, not {name!r}", "--reward")
    # An installed command does not look in the working folder, as `python -m` does.
    sys.path.append(str(Path.cwd()))
    try:
        function = runpy.run_path(place)[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(f"{name} could not be loaded: {error!r}", "--reward") from error
    if not callable(function):
        raise InputError(f"{name} is a {type(function).__name__}, and not a function", "--reward")
    return function


def _sample_arguments(row: PromptRow, sample: DiffusionOutput) -> dict[str, Any]:
    """Columns of the prompt file fill them as a data set's do. The prompt stands in only for what the row lacks."""
    columns = row.extra
    reward_model, extra_info = _mapping(columns.get("reward_model")), _mapping(columns.get("extra_info"))
    defaults = {"prompt": row.prompt, "num_turns": 2, "rollout_reward_scores": {}}
    return {
        "data_source": columns.get("data_source", "tune"),
        "solution_image": sample.diffusion_output,
        "ground_truth": reward_model.get("ground_truth", columns.get("ground_truth", row.prompt)),
        "extra_info": {**defaults, **columns, **extra_info, **sample.extra_fields},
    }


def _mapping(cell: Any) -> Mapping[str, Any]:
    return cell if isinstance(cell, Mapping) else {}


def _server_arguments(options: RewardOptions, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if options.address and "server_url" in parameters:
        arguments["server_url"] = options.address if "://" in options.address else f"http://{options.address}"
    elif options.address:
        arguments["reward_router_address"] = options.address.removeprefix("http://").rstrip("/")
    if options.model:
        arguments["model_name"] = options.model
        # A server may know its model by a name that is no checkpoint's.
        tokenizer = parameters.get("reward_model_tokenizer")
        if tokenizer is not None and (_is_required(tokenizer) or Path(options.model).is_dir()):
            arguments["reward_model_tokenizer"] = _load_tokenizer(options.model)
    return arguments


def _load_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise InputError(f"has no tokenizer: {error}", "--reward-model") from error


def _takes(parameters: Mapping[str, inspect.Parameter], name: str) -> bool:
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def _finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, RuntimeError):
        return None
