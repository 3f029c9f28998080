"""Token ids and media, as the input that the engine takes."""

import asyncio
import functools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm.inputs import tokens_input
from vllm.model_executor.model_loader import get_model_cls

from omni_rollout.api.request import Request
from omni_rollout.base.digests import digest_of_values
from omni_rollout.base.errors import InputError
from omni_rollout.base.token_ids import check_vocabulary, drop_masked, normalize_token_ids
from omni_rollout.sampling.noise import key_of
from omni_rollout.tokens.faults import refusing
from omni_rollout.tokens.prompts.media import Media, UnreadMedia, read_media, with_whole_metadata
from omni_rollout.tokens.prompts.media_room import check_room
from omni_rollout.tokens.prompts.placeholders import find_runs
from omni_rollout.tokens.prompts.video_timing import timed_as_by_a_trainer

UNUSED = ("negative_prompt_ids", "extra_prompt_ids", "negative_extra_prompt_ids")
FRAMES_IN_A_SECOND = 100
"""Of a clip's spectrogram."""


@dataclass(frozen=True)
class TokenPrompt:
    engine_input: dict[str, Any]
    has_foreign_media: bool = False
    """Its media were not made by the model's own processor with its own settings, so the encoder may fail on them."""

    @property
    def token_ids(self) -> list[int]:
        return self.engine_input["prompt_token_ids"]

    @property
    def key(self) -> str:
        return f"{key_of(self.token_ids, sorted(self.engine_input.get('mm_hashes', {}).items())):016x}"

    @property
    def content_key(self) -> str:
        """Of the tokens and of what the encoders get. `key` is quicker, but vLLM's hashes include the model's path."""
        media = self.engine_input.get("mm_kwargs", {})
        return digest_of_values([self.token_ids, {kind: [x.get_data() for x in media[kind]] for kind in media}])

    def followed_by(self, token_ids: list[int]) -> dict[str, Any]:
        return {**self.engine_input, "prompt_token_ids": self.token_ids + token_ids}


class PromptMaker:
    def __init__(self, renderer: Any, under_verl: bool) -> None:
        self.renderer, self.model, self._under_verl = renderer, renderer.model_config, under_verl
        self.vocabulary_size = self.model.get_vocab_size()

    @functools.cached_property
    def markers(self) -> dict[str, list[int]]:
        """For each kind of media that the model takes, the tokens that stand for one item in a chat."""
        if self.renderer.mm_processor is None:
            return {}
        limits, encode = self.renderer.mm_processor.info.allowed_mm_limits, self.renderer.get_tokenizer().encode
        kinds = [kind for kind in ("image", "video", "audio") if limits.get(kind)]
        texts = {kind: get_model_cls(self.model).get_placeholder_str(kind, 1) for kind in kinds}
        return {kind: encode(text or "", add_special_tokens=False) for kind, text in texts.items()}

    def timed(self, engine_input: dict[str, Any], videos: Sequence[Any] = ()) -> dict[str, Any]:
        return timed_as_by_a_trainer(engine_input, self.model, videos, self._under_verl)

    async def read(self, request: Request) -> TokenPrompt:
        request.refuse(*UNUSED, model="an autoregressive policy")
        token_ids = drop_masked(normalize_token_ids(request.prompt_ids), request.prompt_mask)
        check_vocabulary(token_ids, self.vocabulary_size, "prompt_ids")
        has_media = any(data is not None for data in (request.image_data, request.video_data, request.audio_data))
        read = await asyncio.to_thread(self.read_media, request) if has_media else Media({}, {})
        media, options = read.items, read.options
        self.check_media(token_ids, set(media))
        if not media:
            return TokenPrompt(tokens_input(token_ids))
        expanded = await self.process(token_ids, media, options)
        engine_input = _as_given(token_ids, expanded) or expanded
        _refuse_leftovers(engine_input)
        self._refuse_unfilled(engine_input)
        engine_input = self.timed(engine_input, media.get("video", ()))
        # verl names the rate with every clip. The processor only checks it.
        is_foreign = options.keys() - {"sampling_rate"} or self.model.multimodal_config.mm_processor_kwargs
        return TokenPrompt(engine_input, bool(is_foreign))

    def read_media(self, request: Request, media_io_kwargs: Any = None) -> Media:
        """`media_io_kwargs` are a chat request's own."""

        def check(media: UnreadMedia) -> None:
            kinds = {"image": media.images, "video": media.videos, "audio": media.clips}
            self.refuse_unusable(kind for kind, items in kinds.items() if items)
            if any(kinds.values()):
                check_room(self.renderer, media)

        layers = getattr(self.model.multimodal_config, "media_io_kwargs", None), media_io_kwargs
        sampling = {key: value for layer in layers for key, value in (layer or {}).get("video", {}).items()}
        return read_media(request, sampling, check)

    async def process(self, token_ids: list[int], media: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        if "video" in media and self.renderer.mm_processor.info.data_parser.video_needs_metadata:
            media = media | {"video": [with_whole_metadata(video) for video in media["video"]]}
        prompt = {"prompt_token_ids": token_ids, "multi_modal_data": media, "mm_processor_kwargs": options}
        with refusing(f"{min(media)}_data"):
            try:
                # The cache that is shared with the engine assumes that whatever is processed is also submitted.
                return await self.renderer.process_for_engine_async(prompt, time.time(), skip_mm_cache=True)
            except AssertionError as error:
                raise InputError(
                    f"lacks a placeholder for an image, a video or a clip: {error}", "prompt_ids"
                ) from error

    def refuse_unusable(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            if kind not in self.markers:
                raise InputError(f"{self.model.served_model_name} cannot use it", f"{kind}_data")

    def check_media(self, token_ids: list[int], kinds: set[str]) -> None:
        self.refuse_unusable(kinds)
        for kind, marker in self.markers.items():
            if kind not in kinds and marker and marker[0] in token_ids and find_runs(token_ids, [marker[:2]]):
                raise InputError("is missing, and the prompt has a placeholder for it", f"{kind}_data")

    def room_after(self, prompt: TokenPrompt, needed: int = 1) -> int:
        length, limit = len(prompt.token_ids), self.model.max_model_len
        if limit - length < needed:
            raise InputError(f"its {length} tokens leave no room in a context of {limit} (max_model_len)", "prompt_ids")
        return limit - length

    def _refuse_unfilled(self, engine_input: dict[str, Any]) -> None:
        """vLLM would read a placeholder that has no item as text."""
        rest = list(engine_input["prompt_token_ids"])
        for place in (place for places in engine_input["mm_placeholders"].values() for place in places):
            rest[place.offset : place.offset + place.length] = [-1] * place.length
        for kind, places in engine_input["mm_placeholders"].items():
            if self.markers[kind] and find_runs(rest, [self.markers[kind][:2]]):
                raise InputError(f"has {len(places)} item(s), and the prompt has more placeholders", f"{kind}_data")


def refuse_short_clips(prompt: TokenPrompt, config: Any) -> None:
    """Qwen3-Omni pads a clip to the longest in its batch, up to a chunk, and the padding changes its encoding."""
    clips = prompt.engine_input.get("mm_kwargs", {}).get("audio")
    if not clips or config.model_type != "qwen3_omni_moe":
        return
    longest = max(int(clip["audio_feature_lengths"].data) for clip in clips)
    if longest < (chunk := 2 * config.thinker_config.audio_config.n_window):
        raise InputError(
            f"lasts {longest / FRAMES_IN_A_SECOND:g} s, so a trainer's log-probs would depend on the other clips in "
            f"its micro-batch; pad it with silence to {chunk / FRAMES_IN_A_SECOND:g} s",
            "audio_data",
        )


def _as_given(token_ids: list[int], expanded: dict[str, Any]) -> dict[str, Any] | None:
    """The input with the caller's own tokens, if every item's placeholder is already expanded in them."""
    placeholders = {}
    for kind, ranges in expanded["mm_placeholders"].items():
        runs = [expanded["prompt_token_ids"][place.offset :][: place.length] for place in ranges]
        if (offsets := find_runs(token_ids, runs)) is None:
            return None
        placeholders[kind] = [replace(place, offset=offset) for place, offset in zip(ranges, offsets, strict=True)]
    return {**expanded, "prompt_token_ids": token_ids, "mm_placeholders": placeholders}


def _refuse_leftovers(engine_input: dict[str, Any]) -> None:
    """A placeholder that runs on past its item was expanded by a processor with other settings."""
    token_ids = engine_input["prompt_token_ids"]
    ranges = [place for places in engine_input["mm_placeholders"].values() for place in places]
    starts = {place.offset for place in ranges}
    for place in ranges:
        end, filler = place.offset + place.length, token_ids[place.extract_embeds_range()[0][0]]
        if end not in starts and token_ids[end : end + 1] == [filler]:
            message = f"has a placeholder that does not fit its item's {place.length} tokens"
            raise InputError(f"{message}: expand all or none, with the same mm_processor_kwargs", "prompt_ids")
