"""Qwen-Image for dual GRPO: its text encoder is a policy too, and writes a response to each sample's prompt."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import torch
import transformers
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from omni_rollout.api.gaps import TOKEN_GAPS, tolerance_in
from omni_rollout.base.devices import to_device
from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.families.qwen_image import QwenImage
from omni_rollout.pipelines.family import MAIN, Prompt
from omni_rollout.pipelines.shared.qwen_templates import GENERATE_INSTRUCTION
from omni_rollout.pipelines.shared.token_rows import id_tensor
from omni_rollout.sampling.noise import key_of
from omni_rollout.sampling.settings import SamplingSettings

ENCODER = "text_encoder"
REVISED = "Revised Prompt:"
LEAST_TEMPERATURE = 1e-5
"""Below it the response is greedy, and is scored at a temperature of 1."""


class DualSettings(SamplingSettings):
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    """Of the response. 0 is greedy."""
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = -1
    """Off at 0 and -1."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Off at 1."""
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """As in transformers."""
    max_new_tokens: Annotated[int, Field(ge=1, le=4096)] = 256
    """The length to which the response is padded."""
    llm_logprobs: bool = False
    """Also return the whole vocabulary's log-probs for each token."""
    stage: Literal["ar", "diffusion"] | None = None
    """`ar` gives only a response, and `diffusion` only an image. By default a sample has both."""
    response_length: Annotated[int, Field(ge=1, le=4096)] | None = None
    """verl-omni's later name for `max_new_tokens`. It wins."""
    ar_logprobs: bool = True
    """Whether the `ar` stage returns its tokens' log-probs."""

    @property
    def makes_media(self) -> bool:
        return self.stage != "ar"

    @property
    def wants_response(self) -> bool:
        # verl-omni's later trainers ask for a response by its stage, and for an image by none.
        return self.stage == "ar" or (self.stage is None and not self.for_verl_omni)


class QwenImageDual(QwenImage):
    settings_class = DualSettings
    trained_encoders = (ENCODER,)
    # `compute_log_probs` tells this family's outputs by their algorithm.
    defaults: ClassVar = {**QwenImage.defaults, "algorithm": "dual_grpo"}

    def __init__(self, checkpoint: Checkpoint) -> None:
        if (found := checkpoint.index.get("_class_name")) != "QwenImagePipeline":
            raise InputError(f"dual_grpo is served for Qwen-Image alone, and not for {found}", "algorithm")
        super().__init__(checkpoint)

    @property
    def reader(self) -> Any:
        return self.parts[ENCODER].model

    def is_encoder(self, part: str) -> bool:
        """It takes updates, so every rank keeps it on its device."""
        return False

    def load_frozen(self, part: str) -> nn.Module:
        return self.checkpoint.load(part, dtype=self.dtype) if part == ENCODER else super().load_frozen(part)

    def respond(self, prompts: Sequence[Prompt], settings: Sequence[Any]) -> list[dict[str, Any]]:
        first, encoder = settings[0], self.parts[ENCODER]
        count = first.response_length or first.max_new_tokens
        rows = [prompt.ids[MAIN] for prompt in prompts]
        # Padded with each row's own first token, which the repetition penalty would count anyway.
        ids = to_device([[row[0]] * (max(map(len, rows)) - len(row)) + [*row] for row in rows], self.device)
        mask = to_device([[0] * (ids.shape[1] - len(row)) + [1] * len(row) for row in rows], self.device)
        draws = to_device(torch.stack([_draws(own.seed, count) for own in settings]), self.device)
        ends, is_open, cache, tables = ids.new_tensor(self._end_tokens()), ids.new_ones(len(ids)), None, []
        chosen: list[Tensor] = []
        for draw in draws.T:
            new, positions = (slice(-1 if chosen else 0, None)), (mask.cumsum(1) - 1).clamp(min=0)
            read = encoder.model.language_model(
                ids[:, new], attention_mask=mask, position_ids=positions[:, new], past_key_values=cache, use_cache=True
            )
            table = _distribution(ids, encoder.lm_head(read.last_hidden_state[:, -1]), first)
            token = table.argmax(1) if first.temperature < LEAST_TEMPERATURE else _pick(table, draw)
            chosen.append(table.gather(1, token[:, None])[:, 0] * is_open)
            tables += [table.where(is_open[:, None].bool(), 0).cpu()] if first.llm_logprobs else []
            token = token.where(is_open.bool(), self.tokenizer.pad_token_id)
            ids, mask = torch.cat([ids, token[:, None]], dim=1), torch.cat([mask, is_open[:, None]], dim=1)
            is_open, cache = is_open * ~torch.isin(token, ends), read.past_key_values
            if not is_open.any():
                break
        written, unused = slice(-len(chosen), None), (0, count - len(chosen))
        texts = self.tokenizer.batch_decode(ids[:, written], skip_special_tokens=True)
        named = {
            "llm_response_ids": F.pad(ids[:, written], unused, value=self.tokenizer.pad_token_id),
            "llm_response_mask": F.pad(mask[:, written], unused),
            "llm_log_probs": F.pad(torch.stack(chosen, dim=1), unused),
            "llm_all_log_probs": F.pad(torch.stack(tables, dim=1), (0, 0, *unused)) if tables else [None] * len(ids),
            "text_encoder_responses": texts,
        }
        responses = [{name: values[row] for name, values in named.items()} for row in range(len(ids))]
        return [_as_ar_stage(response, first) for response in responses] if first.stage == "ar" else responses

    def response_fault(self, prompt: Prompt, settings: Any, fields: Mapping[str, Any]) -> str | None:
        if not settings.wants_response:
            return None
        count, start = int(fields["llm_response_mask"].sum()), len(prompt.ids[MAIN])
        ids = id_tensor(self.device, [*prompt.ids[MAIN], *fields["llm_response_ids"][:count].tolist()])
        logits = self.parts[ENCODER](ids[:, :-1], use_cache=False, logits_to_keep=count).logits
        replayed = [
            _distribution(ids[:, : start + at], logits[:, at], settings)[0, ids[0, start + at]] for at in range(count)
        ]
        gap = (torch.stack(replayed).cpu() - fields["llm_log_probs"][:count]).abs().max().item()
        return (
            None
            if gap <= tolerance_in(TOKEN_GAPS, self.dtype)
            else f"prediction: a token of the response is off by {gap:.1e}"
        )

    def _end_tokens(self) -> list[int]:
        ends = self.parts[ENCODER].generation_config.eos_token_id or self.tokenizer.eos_token_id
        return ends if isinstance(ends, list) else [ends]


def _as_ar_stage(response: Mapping[str, Any], settings: Any) -> dict[str, Any]:
    """The image is then made from `refined_prompt`: what follows the model's reasoning, or else all that it wrote."""
    text = response["text_encoder_responses"]
    _, mark, revised = text.partition(REVISED)
    refined = (revised if mark else text).strip()
    return {
        "ar_response_ids": response["llm_response_ids"].tolist(),
        "ar_response_mask": response["llm_response_mask"].tolist(),
        "ar_all_log_probs": response["llm_log_probs"] if settings.ar_logprobs else None,
        "refined_prompt": [{"role": "system", "content": GENERATE_INSTRUCTION}, {"role": "user", "content": refined}],
        "text_encoder_responses": text,
    }


def _distribution(ids: Tensor, logits: Tensor, settings: Any) -> Tensor:
    """The log-probs of the next token, after the steps of transformers' own sampling."""
    steps: list[Any] = [transformers.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty))]
    if settings.temperature >= LEAST_TEMPERATURE:
        steps.append(transformers.TemperatureLogitsWarper(float(settings.temperature)))
        steps += [transformers.TopKLogitsWarper(settings.top_k)] if settings.top_k > 0 else []
        steps += [transformers.TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
    return transformers.LogitsProcessorList(steps)(ids, logits.float()).log_softmax(1)


def _draws(seed: int, count: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(key_of("response", seed))
    return torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")


def _pick(log_probs: Tensor, draws: Tensor) -> Tensor:
    summed = log_probs.double().exp().cumsum(1)
    return torch.searchsorted(summed, draws[:, None] * summed[:, -1:], right=True)[:, 0].clamp(max=summed.shape[1] - 1)
