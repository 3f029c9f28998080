"""Settings that a diffusion replica refuses by name, where passing over them would mislead."""

from collections.abc import Mapping
from typing import Any

from omni_rollout.api.command_line import FIELD
from omni_rollout.base.errors import InputError

_SPLITS_SEQUENCES = 1, "sequence parallelism does not replay; use tensor_model_parallel_size, or more replicas"
_QUANTIZES = None, "a trainer could not replay quantized layers, and an update cannot load into them; unset it"
INEXACT = {
    **dict.fromkeys(("ulysses_degree", "ring_degree", "allgather_degree", "sequence_parallel_size"), _SPLITS_SEQUENCES),
    **dict.fromkeys(("quantization", "quantization_config", "diffusion_quantization_config"), _QUANTIZES),
}
# verl's rollout keys that ask for what a diffusion replica cannot do, each with the value that asks for nothing.
UNSERVED = {
    "expert_parallel_size": (1, "no family has experts; set it to 1"),
    "enable_rollout_routing_replay": (False, "no family has experts; set it to false"),
    "llm_calculate_log_probs": (False, "no family writes tokens; set it to false"),
    "full_determinism": (False, "batches form as requests arrive, and rounding follows them; set it to false"),
    "external_lib": (None, "verl-omni's pipelines are not run; add a model family instead"),
    "mtp.enable": (False, "it is for policies that write tokens; set it to false"),
    "disaggregation.enabled": (False, "it is for policies that write tokens; set it to false"),
}


def refuse_rollout_keys(rollout: Mapping[str, Any]) -> None:
    _refuse(INEXACT | UNSERVED, rollout)


def refuse_inexact(engine_settings: Mapping[str, Any]) -> None:
    _refuse(INEXACT, engine_settings, f"{FIELD}.")


def _refuse(table: Mapping[str, tuple[Any, str]], settings: Mapping[str, Any], prefix: str = "") -> None:
    for key, (allowed, reason) in table.items():
        section, _, name = key.rpartition(".")
        value = ((settings.get(section) or {}) if section else settings).get(name)
        if value not in (None, allowed):
            raise InputError(f"cannot be {value!r:.60}: {reason}", prefix + key)
