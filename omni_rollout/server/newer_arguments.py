"""Arguments that a newer verl sends, and that the server's methods do not have."""

import difflib
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from cachetools import LRUCache, cached

from omni_rollout.base.errors import InputError, did_you_mean
from omni_rollout.pipelines.registry import BUILT_IN_KEYS
from omni_rollout.sampling.settings import SamplingSettings

logger = logging.getLogger(__name__)

FOR_ROUTING = ("session_id",)
"""verl's client has already used these to choose the replica."""
SAMPLING_KEYS = {*SamplingSettings.model_fields, *BUILT_IN_KEYS, "n", "max_tokens"}
NAMES_AN_INPUT = re.compile("prompt|image|video|audio|media|lora")
LIKENESS_OF_A_MISSPELLING = 0.8


def known_arguments(given: Mapping[str, Any], method: Callable[..., Any]) -> dict[str, Any]:
    """Those that `method` has. Each of the others is passed over with one warning, unless that could lose an input."""
    given = {name: value for name, value in given.items() if value is not None and name not in FOR_ROUTING}
    if not given:
        return {}
    known = [name for name, each in inspect.signature(method).parameters.items() if each.kind != each.VAR_KEYWORD]
    for name in sorted(given.keys() - known):
        if name in SAMPLING_KEYS and "sampling_params" in known:
            raise InputError("unknown argument; put it in sampling_params", name)
        is_misspelt = difflib.get_close_matches(name, known, cutoff=LIKENESS_OF_A_MISSPELLING)
        if is_misspelt or NAMES_AN_INPUT.search(name) or not _is_plain(given[name]):
            raise InputError(f"unknown argument{did_you_mean(name, known)}", name)
        _warn_once(method.__name__, name)
    return {name: value for name, value in given.items() if name in known}


def _is_plain(value: Any) -> bool:
    """A list could be token ids or media."""
    values = value.values() if isinstance(value, Mapping) else [value]
    return all(each is None or isinstance(each, bool | int | float | str) for each in values)


@cached(LRUCache(256))
def _warn_once(method: str, name: str) -> None:
    logger.warning("%s was given %r, which this release does not know, and goes on without it", method, name)
