"""The sampling settings of a token request, under vLLM's names."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from omni_rollout.api.token_output import SEEDS
from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import Strict, parse

Penalty = Annotated[float, Field(ge=-2, le=2)]
Texts = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class StructuredOutputs(BaseModel):
    """vLLM's `structured_outputs`, of which one constraint may be set."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True)

    json_schema: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class TokenSettings(Strict, allow_inf_nan=False):
    n: Annotated[int, Field(ge=1, le=4096)] = 1
    """`output.samples()` lists all of them. Their seeds count up."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Off at 1."""
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    """Off at 0 and -1."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Off at 0."""
    presence_penalty: Penalty = 0.0
    """As in vLLM."""
    frequency_penalty: Penalty = 0.0
    """As in vLLM."""
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    """As in vLLM."""
    # Always drawn: replicas start from one engine seed, and would write the same unseeded samples.
    seed: Annotated[int, Field(ge=0, lt=SEEDS)] = Field(default_factory=lambda: secrets.randbelow(SEEDS))
    """Random by default. `output.settings` has the one that was used."""
    max_tokens: PositiveInt | None = None
    """Or `max_new_tokens`. It is cut to the room left in the context, which is the default."""
    min_tokens: NonNegativeInt = 0
    """Nothing stops the output before so many."""
    stop: Texts = []
    """Strings that end the output. What stopped it stays in `token_ids`."""
    stop_token_ids: list[int] = []
    """Tokens that end it."""
    ignore_eos: bool = False
    """Go on past the end-of-sequence token."""
    include_stop_str_in_output: bool = False
    """Changes only the text."""
    skip_special_tokens: bool = True
    """Changes only the text."""
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    """By token id, from -100 to 100."""
    allowed_token_ids: Annotated[list[int], Field(min_length=1)] | None = None
    """Only these are sampled."""
    blocked_token_ids: list[int] = []
    """These are never sampled."""
    bad_words: Texts = []
    """As in vLLM."""
    structured_outputs: StructuredOutputs | None = None
    """One of `json`, `regex`, `choice`, `grammar` and `json_object`, compiled by xgrammar."""
    logprobs: bool = False
    """Return log-probs."""
    topk_log_probs: NonNegativeInt = 0
    """With `logprobs`, also return so many of the likeliest tokens at each position, up to 128."""
    reports_length: bool = False
    """An output that reaches `max_tokens` has the `stop_reason` `length`, as verl's servers after 0.9.1 give it."""

    @property
    def head_size(self) -> int:
        return self.topk_log_probs if self.logprobs else 0

    @property
    def can_be_continued(self) -> bool:
        """False where the engine keeps state about the output, which tokens moved into the prompt would not have."""
        return not (self.structured_outputs or self.bad_words or self.presence_penalty or self.frequency_penalty)


class TrainerLengths(BaseModel):
    """verl sends no `max_tokens`, and throws away whatever is written past these."""

    prompt_length: PositiveInt | None = None
    response_length: PositiveInt | None = None

    def after(self, prompt_tokens: int) -> int | None:
        if self.response_length is None or self.prompt_length is None:
            return self.response_length
        # A later turn's prompt holds the response so far.
        return max(1, self.response_length - max(0, prompt_tokens - self.prompt_length))


class BeamSettings(Strict, allow_inf_nan=False):
    beam_width: PositiveInt
    max_tokens: PositiveInt | None = None
    length_penalty: float = 1.0
    ignore_eos: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    skip_special_tokens: bool = True


class PoolingSettings(Strict):
    task: str | None = None
    dimensions: PositiveInt | None = None
    use_activation: bool | None = None


def read_settings(*layers: Mapping[str, Any]) -> TokenSettings:
    """Later layers win, except where they say None."""
    given: dict[str, Any] = {}
    for layer in layers:
        given |= {key: value for key, value in layer.items() if value is not None}
        if "max_new_tokens" in given:
            given["max_tokens"] = given.pop("max_new_tokens")
    # verl adds its step to every request.
    given.pop("global_steps", None)
    if type(seed := given.get("seed")) is int and -SEEDS <= seed < 2 * SEEDS:
        # Trainers hash their way to any 64 bits. -1 is vLLM's word for no seed.
        given["seed"] = None if seed == -1 else seed % SEEDS
    # To vLLM a number counts the alternatives, so 0 also asks for the sampled token's.
    if type(count := given.get("logprobs")) is int:
        if count not in (0, 1):
            raise InputError(f"must be True, and not {count}; topk_log_probs asks for other tokens' too", "logprobs")
        given["logprobs"] = True
    if isinstance(given.get("temperature"), float) and 0 < given["temperature"] < 0.01:
        raise InputError("must be 0, or at least 0.01, to which the engine would raise it", "temperature")
    settings = parse(TokenSettings, given)
    if settings.head_size and settings.temperature == 0:
        raise InputError("needs a temperature above 0, since greedy output is not drawn", "topk_log_probs")
    return settings
