"""The replay check for tokens: recompute a rollout's log-probs as a trainer would, with transformers."""

import math
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from omni_rollout.api.gaps import TOKEN_GAPS, tolerance_in
from omni_rollout.api.outputs import Replay
from omni_rollout.api.request import Request
from omni_rollout.api.token_output import TokenOutput
from omni_rollout.base.devices import default_device
from omni_rollout.base.errors import InputError
from omni_rollout.base.token_ids import drop_masked, normalize_token_ids
from omni_rollout.tokens.generation.distribution import sampled_log_probs
from omni_rollout.tokens.model.routing import recording_routes, routing_fault
from omni_rollout.tokens.prompts.media import describe, read_media
from omni_rollout.tokens.prompts.placeholders import find_runs
from omni_rollout.tokens.settings import read_settings
from omni_rollout.weights.lora_file import LoraFile

TOKEN_TYPES = {"image": 1, "video": 2}
BEAM_KEYS = ("beam_width", "length_penalty")


class TokenReplayCheck:
    """`model` is a checkpoint. `policy` is a trainer's own model, used in the place of the checkpoint's weights."""

    def __init__(
        self,
        model: str | Path,
        *,
        policy: Any = None,
        dtype: torch.dtype | str = torch.float32,
        device: torch.device | str | None = None,
        trust_remote_code: bool = False,
        lora: str | Path | LoraFile | None = None,
    ) -> None:
        trust = {"trust_remote_code": trust_remote_code}
        try:
            config = transformers.AutoConfig.from_pretrained(model, **trust)
            self._processor = transformers.AutoProcessor.from_pretrained(model, **trust)
            if policy is None:
                if hasattr(config, "enable_audio_output"):
                    config.enable_audio_output = False
                policy = auto_class(config).from_pretrained(model, config=config, dtype=dtype, **trust)
                policy = policy.to(device or default_device())
        except (OSError, ValueError) as error:
            raise InputError(f"transformers cannot load {model}: {error}", "model") from error
        if lora is not None:
            LoraFile.open(lora).add_to({"": policy})
        self.policy = policy

    @torch.no_grad()
    def __call__(self, output: TokenOutput, tolerance: float | None = None, **request: Any) -> Replay:
        """`request` is the keyword arguments that `generate` was given. The replay's timesteps are token positions."""
        if not output.token_ids or output.log_probs is None:
            raise InputError("has no tokens or no log-probs: sample with logprobs on", "output")
        settings = read_settings({key: value for key, value in output.settings.items() if key not in BEAM_KEYS})
        if settings.structured_outputs or settings.bad_words:
            raise InputError("was sampled with structured_outputs or bad_words, whose masks are not replayed", "output")
        tolerance = tolerance_in(TOKEN_GAPS, self.policy.dtype) if tolerance is None else tolerance
        prompt, media = self._read(Request.of(request))
        with recording_routes(self._model) as routes:
            logits = self._logits(prompt, media, output.token_ids)
        replayed = sampled_log_probs(logits, prompt, output.token_ids, settings, self._end_tokens())
        gaps = (replayed - torch.tensor(output.log_probs)).abs().nan_to_num(nan=math.inf, posinf=math.inf).tolist()
        cause = None
        if (length := output.extra_fields.get("num_prompt_tokens", len(prompt))) != len(prompt):
            cause = f"prompt: the rollout's had {length} tokens, and the replay's has {len(prompt)}"
        elif max(gaps) > tolerance:
            cause = "prediction: the prompt's length agrees, so its content, the weights or the settings differ"
        # In half precision a near tie falls either way, and moves every layer after it.
        elif output.routed_experts is not None and self.policy.dtype == torch.float32:
            cause = routing_fault(output.routed_experts, routes, tolerance)
        return Replay([float(position) for position in range(len(gaps))], gaps, [tolerance] * len(gaps), cause)

    def _logits(self, prompt: list[int], media: dict[str, Tensor], written: list[int]) -> Tensor:
        def inputs(token_ids: list[int], earlier: int = 0) -> dict[str, Any]:
            batch = torch.tensor([token_ids], device=self._model.device)
            # Qwen3-Omni needs a mask to number a picture's tokens. With one, Qwen-VL cannot go on from a cache.
            needs_mask = hasattr(self._model, "audio_tower")
            mask = batch.new_ones(1, earlier + len(token_ids)) if needs_mask else None
            return {"input_ids": batch, "attention_mask": mask}

        # Qwen-VL remembers the position offset of the last prompt that had an image.
        for module in self._model.modules():
            if hasattr(module, "rope_deltas"):
                module.rope_deltas = None
        # In two passes, so that a placeholder token that the policy wrote is not taken for an image's.
        first = self._model(**inputs(prompt), **media, use_cache=True, logits_to_keep=1)
        logits = [first.logits[0, -1:]]
        if len(written) > 1:
            rest = inputs(written[:-1], len(prompt))
            if (start := self._position_after(prompt, media)) is not None:
                positions = start + torch.arange(len(written) - 1, device=rest["input_ids"].device)
                rest["position_ids"] = positions.expand(3, 1, -1)
            logits.append(self._model(**rest, past_key_values=first.past_key_values).logits[0])
        return torch.cat(logits).float().cpu()

    def _position_after(self, prompt: list[int], media: dict[str, Tensor]) -> Tensor | None:
        """As in a trainer's one pass. None where transformers finds it by itself when it goes on from a cache."""
        if hasattr(self._model, "audio_tower"):
            # transformers 5.19 would count the positions of the whole mask.
            return len(prompt) + self._model.rope_deltas
        numbering = next((each for each in self._model.modules() if hasattr(type(each), "get_rope_index")), None)
        if numbering is None or not media.keys() >= {"mm_token_type_ids", "video_grid_thw"}:
            return None
        # From a cache it would go on after a long video's last time position, and not after the last token's.
        positions, _ = numbering.get_rope_index(torch.tensor([prompt], device=self._model.device), **media)
        return positions[0, 0, -1] + 1

    @property
    def _model(self) -> Any:
        return getattr(self.policy, "thinker", self.policy)

    def _read(self, request: Request) -> tuple[list[int], dict[str, Tensor]]:
        """The prompt with its placeholders expanded by transformers' processor, and that processor's tensors."""
        given, read = request.prompt_ids, read_media(request)
        media, options = read.items, read.options
        if isinstance(given, Mapping) and "token_ids" in given:
            if given.get("features") and not media:
                kind = min(given["features"].get("mm_hashes") or ["image"])
                raise InputError("is needed to replay a rendered request, whose tensors are vLLM's", f"{kind}_data")
            given = given["token_ids"]
        prompt = drop_masked(normalize_token_ids(given), request.prompt_mask)
        tensors: dict[str, Any] = {}
        fillers = {}
        for kind, items in media.items():
            if not hasattr(self._processor, f"{kind}_token"):
                raise InputError("this model cannot use it", f"{kind}_data")
            fillers[kind] = self._processor.tokenizer.convert_tokens_to_ids(getattr(self._processor, f"{kind}_token"))
            runs = self._runs(kind, items, options)
            if find_runs(prompt, runs) is None:
                rest = iter(runs)
                prompt = [
                    new for token in prompt for new in (next(rest, [token]) if token == fillers[kind] else [token])
                ]
            tensors |= self._process(kind, items, options)
        if "mm_token_type_ids" in tensors:
            tensors["mm_token_type_ids"] = sum(
                TOKEN_TYPES[k] * (torch.tensor([prompt]) == f) for k, f in fillers.items()
            )
        kept = {name: torch.as_tensor(tensors[name]) for name in tensors.keys() - {"input_ids", "attention_mask"}}
        if "input_features" in kept:
            kept["input_features"] = kept["input_features"].to(self._model.dtype)
        return prompt, {name: tensor.to(self._model.device) for name, tensor in kept.items()}

    def _runs(self, kind: str, items: list[Any], options: dict[str, Any]) -> list[list[int]]:
        """The tokens that each item's placeholder becomes."""
        if kind != "audio":
            return [self._process(kind, [item], options)["input_ids"][0].tolist() for item in items]
        # A clip's length depends on the others, so they are processed together, and parted by a token.
        tokenizer = self._processor.tokenizer
        token_ids = self._process(kind, items, options, tokenizer.eos_token)["input_ids"][0].tolist()
        return [list(run) for is_parting, run in groupby(token_ids, tokenizer.eos_token_id.__eq__) if not is_parting]

    def _process(self, kind: str, items: list[Any], options: dict[str, Any], parting: str = "") -> dict[str, Any]:
        contents = [item[0] if isinstance(item, tuple) else item for item in items]
        inputs: dict[str, Any] = {"audio" if kind == "audio" else f"{kind}s": contents}
        if kind == "video" and all(isinstance(item, tuple) for item in items):
            inputs["video_metadata"] = [describe(*item) for item in items]
        text = parting.join([getattr(self._processor, f"{kind}_token")] * len(items))
        return dict(self._processor(text=[text], **inputs, **options, add_special_tokens=False, return_tensors="pt"))

    def _end_tokens(self) -> set[int]:
        configured = self.policy.generation_config.eos_token_id
        own = getattr(self._processor, "tokenizer", self._processor).eos_token_id
        return {own, *(configured if isinstance(configured, list) else [configured])} - {None}


def auto_class(config: Any) -> Any:
    """The class that loads a checkpoint with this config."""
    if hasattr(config, "thinker_config"):
        return transformers.AutoModelForMultimodalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
