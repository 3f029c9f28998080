"""Python values as JSON. What JSON cannot hold becomes an object with one key, a tag that starts with "$".

Rollout folders are stored in this form, so what a tag means can never change.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy


def encode(value: Any, field: str, write: Callable[[Any, str], Any], sort_keys: bool = False) -> Any:
    """`write` is given each value that is no scalar or container, with the dotted name of its place."""
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, field, write, sort_keys) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if not isinstance(value, Mapping):
        return write(value, field)
    if all(isinstance(key, str) and not key.startswith("$") for key in value):
        keys = sorted(value) if sort_keys else value
        return {key: encode(value[key], f"{field}.{key}", write, sort_keys) for key in keys}
    return {"$dict": [encode(list(pair), field, write, sort_keys) for pair in value.items()]}


def decode(value: Any, readers: Mapping[str, Callable[[Any], Any]]) -> Any:
    """`readers` holds the caller's own tags. Any other, such as a JSON schema's `$ref`, is an ordinary key."""
    if isinstance(value, list):
        return [decode(item, readers) for item in value]
    if not isinstance(value, dict):
        return value
    match next(iter(value.items())) if len(value) == 1 else None:
        case ("$float", str(spelling)):
            return float(spelling)
        case ("$tuple", list(items)):
            return tuple(decode(items, readers))
        case ("$dict", list(pairs)):
            return dict(decode(pairs, readers))
        case (tag, held) if tag in readers:
            return readers[tag](decode(held, readers))
    return {key: decode(item, readers) for key, item in value.items()}
