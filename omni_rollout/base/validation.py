"""Foreign mappings in, typed settings out."""

import dataclasses
import enum
import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import pydantic

from omni_rollout.base.errors import InputError, did_you_mean

Model = TypeVar("Model", bound=pydantic.BaseModel)


class Strict(pydantic.BaseModel):
    """Settings in which an unknown key is a mistake."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


def plain(value: Any) -> Any:
    """Dataclasses, OmegaConf nodes and array scalars as plain dicts, lists and numbers."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        # Iterating a DictConfig's items would raise on an unset mandatory value, which `in` passes over.
        return {key: plain(value[key]) for key in value if key in value}
    if isinstance(value, list | tuple) or type(value).__name__ == "ListConfig":
        return [plain(item) for item in value]
    if isinstance(value, set):
        return sorted(map(plain, value), key=str)
    if isinstance(value, enum.Enum):
        return value.value
    return value.tolist() if hasattr(value, "tolist") else value


def as_dict(value: Any, field: str) -> dict[str, Any]:
    converted = {} if value is None else plain(value)
    if not isinstance(converted, dict):
        raise InputError(f"must be a mapping, not {type(value).__name__}", field)
    return converted


def read_integer(value: Any, field: str, least: float = -math.inf, most: float = math.inf) -> int:
    number = plain(value)
    if type(number) is not int or not least <= number <= most:
        bounds = f" from {least}" if math.isfinite(least) else ""
        if math.isfinite(most):
            bounds += f" to {most}"
        raise InputError(f"must be an integer{bounds} (got {value!r:.80})", field)
    return number


def check_text(value: Any, field: str) -> None:
    """Every string in it. JSON and Python can both hold half of a surrogate pair, and no tokenizer can."""
    try:
        json.dumps(value, ensure_ascii=False, default=lambda _: None, skipkeys=True).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"is not valid Unicode: it holds a lone {error.object[error.start]!a}", field) from None


def parse(model: type[Model], values: Mapping[str, Any], prefix: str = "") -> Model:
    """Validate `values`, and name the first bad field. A key that is None is passed over, known or not."""
    values = {key: value for key, value in values.items() if value is not None}
    if model.model_config.get("extra") == "forbid":
        for key in values:
            if key not in model.model_fields:
                raise InputError(f"unknown key{did_you_mean(str(key), model.model_fields)}", f"{prefix}{key}")
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        field = prefix + ".".join(str(part) for part in fault["loc"])
        got = "" if fault["type"] == "missing" else f" (got {fault['input']!r:.80})"
        raise InputError(fault["msg"] + got, field) from None
