"""Chat and completion requests, as requests that an engine can run. This needs no accelerator and no weights."""

import asyncio
import copy
import functools
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.scale_out.token_in_token_out.mm_features import extract_mm_features
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.multimodal.media import MediaConnector
from vllm.renderers import ChatParams, renderer_from_config
from vllm.renderers.hf import resolve_chat_template, safe_apply_chat_template
from vllm.renderers.online_renderer import OnlineRenderer

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.audio import open_audios
from omni_rollout.base.errors import InputError, did_you_mean
from omni_rollout.base.media import open_images
from omni_rollout.base.video import open_videos
from omni_rollout.routes.faults import NotFoundError
from omni_rollout.tokens.faults import refusing
from omni_rollout.tokens.launch import engine_arguments
from omni_rollout.tokens.prompts.chat import check_messages, take_media, with_media
from omni_rollout.tokens.prompts.media import Media
from omni_rollout.tokens.prompts.placeholders import expand_mask
from omni_rollout.tokens.prompts.prompt import PromptMaker
from omni_rollout.tokens.prompts.rendered import rendered_settings
from omni_rollout.tokens.settings import TokenSettings, read_settings

Rendered = dict[str, Any]
OUR_MEDIA = "omni_rollout_media"
FETCH_SECONDS = 30
ASSISTANT_MASK, GENERATION_MARK = "return_assistant_tokens_mask", re.compile(r"\{%-?\s*generation\s*-?%\}")


class Renderer:
    """Turns OpenAI-style requests into token ids and processed media. Make one with `open`."""

    def __init__(self, config: ServerConfig, renderer: Any) -> None:
        self._renderer, self._model, self._defaults = renderer, renderer.model_config, config.options.sampling
        self._prompts = PromptMaker(renderer, config.has_trainer)
        self.model_name: str = self._model.served_model_name
        self._names = {self.model_name, config.model.path}
        self._template = _read_template(config.engine_overrides.get("chat_template"))
        # vLLM's own would decode a chat's media with readers of its own.
        with_our_readers = copy.copy(renderer)
        with_our_readers.render_messages_async = self._render_messages
        with_our_readers.process_for_engine_async = self._process
        self._online = OnlineRenderer(
            self._model,
            with_our_readers,
            request_logger=None,
            chat_template=self._template,
            chat_template_content_format="auto",
        )

    @classmethod
    def open(cls, config: Any, model_config: Any) -> "Renderer":
        """Load the tokenizer and the processor of a server that has these configs."""
        parsed = ServerConfig.read(config, model_config)
        arguments = engine_arguments(parsed)
        with refusing("model_config"):
            model = arguments.create_model_config()
            # It would be checked against a device that is not going to be used.
            model.quantization = None
            return cls(parsed, renderer_from_config(VllmConfig(model_config=model)))

    async def render(self, request: Any) -> Rendered | list[Rendered]:
        """One rendered request for a chat, and a list of them for a completion request."""
        if not isinstance(request, Mapping) or ("messages" in request) == ("prompt" in request):
            raise InputError("must be a mapping with either `messages` or `prompt`", "request")
        return await (self.render_chat if "messages" in request else self.render_completion)(request)

    async def render_chat(self, body: Mapping[str, Any]) -> Rendered:
        """One rendered request, from a chat."""
        self.check_model(body)
        check_messages(body.get("messages"), self._may_fetch)
        if not isinstance(wants_mask := body.get(ASSISTANT_MASK) or False, bool):
            raise InputError("must be true or false", ASSISTANT_MASK)
        request = self._parse(ChatCompletionRequest, {key: x for key, x in body.items() if key != ASSISTANT_MASK})
        with refusing("messages"):
            conversation, (engine_input,) = _unless_error(await self._online.render_chat(request, skip_mm_cache=True))
            rendered = await asyncio.to_thread(self._rendered, request, body, engine_input)
            if wants_mask:
                mask = await asyncio.to_thread(self._assistant_mask, request, conversation)
                places = [(p.offset, p.length) for ps in engine_input.get("mm_placeholders", {}).values() for p in ps]
                rendered["assistant_tokens_mask"] = expand_mask(mask, places, len(rendered["token_ids"]))
        return rendered

    async def render_completion(self, body: Mapping[str, Any]) -> list[Rendered]:
        """A rendered request for each prompt of a completion request."""
        self.check_model(body)
        prompt = body.get("prompt")
        if not prompt or (isinstance(prompt, list) and any(part in ("", []) for part in prompt)):
            raise InputError("is empty", "prompt")
        request = self._parse(CompletionRequest, body)
        with refusing("prompt"):
            inputs = _unless_error(await self._online.render_completion(request, skip_mm_cache=True))
            return [self._rendered(request, body, engine_input) for engine_input in inputs]

    def tokenize(
        self, prompt: Any, image_data: Any = None, audio_data: Any = None, video_data: Any = None
    ) -> dict[str, Any]:
        """The prompt arguments of `generate`. A text is one user's turn, unless the model has no chat template."""
        given = {
            "image": [image.source for image in open_images(image_data)],
            "video": [video.given for video in open_videos(video_data)],
            "audio": [clip.given for clip in open_audios(audio_data)],
        }
        self._prompts.refuse_unusable(kind for kind in given if given[kind])
        tokenizer = self._renderer.get_tokenizer()
        if isinstance(prompt, str) and not prompt.strip() and not any(given.values()):
            raise InputError("is empty", "prompt")
        if isinstance(prompt, str) and not resolve_chat_template(
            tokenizer, self._template, None, model_config=self._model
        ):
            return {"prompt_ids": tokenizer.encode(prompt)} | _as_arguments(self._read(given))
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        check_messages(messages := with_media(turns, given, self._prompts.markers), self._may_fetch, "prompt")
        options = {"add_generation_prompt": True, "tokenize": True}
        with refusing("prompt"):
            messages, media = self._take_media(messages)
            _, made = self._renderer.render_messages(messages, ChatParams(self._template, chat_template_kwargs=options))
        return {"prompt_ids": list(made["prompt_token_ids"])} | _as_arguments(media)

    def check_model(self, body: Mapping[str, Any]) -> None:
        """Refuse a request that names another model."""
        if body.get("model") not in (None, *self._names):
            raise NotFoundError(f"{body['model']!r} is not served here: the model is {self.model_name!r}", "model")

    def _take_media(self, messages: Any, params: ChatParams | None = None) -> tuple[list[dict[str, Any]], Media]:
        connector = MediaConnector(
            allowed_local_media_path=self._model.allowed_local_media_path,
            allowed_media_domains=self._model.allowed_media_domains,
        )
        messages, files = take_media(messages, functools.partial(connector.load_from_url, fetch_timeout=FETCH_SECONDS))
        return messages, self._read(files, params)

    def _read(self, media: Mapping[str, list[Any]], params: ChatParams | None = None) -> Media:
        options = params and params.mm_processor_kwargs
        request = Request.of({f"{kind}_data": each for kind, each in media.items()}, mm_processor_kwargs=options)
        return self._prompts.read_media(request, params and params.media_io_kwargs)

    async def _render_messages(self, messages: Any, params: ChatParams) -> tuple[Any, dict[str, Any]]:
        messages, media = await asyncio.to_thread(self._take_media, messages, params)
        conversation, prompt = await self._renderer.render_messages_async(messages, params)
        if media.items:
            prompt.pop("multi_modal_uuids", None)
            prompt |= {"multi_modal_data": prompt["multi_modal_data"] | media.items, OUR_MEDIA: media}
        return conversation, prompt

    async def _process(self, prompt: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        if (media := prompt.pop(OUR_MEDIA, None)) is None:
            return await self._renderer.process_for_engine_async(prompt, *args, **kwargs)
        prompt["mm_processor_kwargs"] = media.options
        engine_input = await self._renderer.process_for_engine_async(prompt, *args, **kwargs)
        return self._prompts.timed(engine_input, media.items.get("video", ()))

    @property
    def _may_fetch(self) -> bool:
        return bool(self._model.allowed_media_domains)

    def _parse(self, kind: Any, body: Mapping[str, Any]) -> Any:
        if body.get("use_beam_search"):
            raise InputError("a beam search cannot be rendered: call the server's beam_search", "use_beam_search")
        known = kind.model_fields.keys() | TokenSettings.model_fields.keys()
        if unknown := [str(key) for key in body if key not in known]:
            raise InputError(f"unknown key{did_you_mean(unknown[0], known)}", unknown[0])
        with refusing("request"):
            try:
                # As in generate, max_tokens is cut to the room left, where vLLM would refuse it or make it 16.
                return kind.model_validate({**body, "max_tokens": 1, "min_tokens": 0, "max_completion_tokens": None})
            except ValidationError as error:
                fault = error.errors()[0]
                raise InputError(fault["msg"], ".".join(map(str, fault["loc"][:1])) or "request") from None

    def _rendered(self, request: Any, body: Mapping[str, Any], engine_input: dict[str, Any]) -> Rendered:
        token_ids, limit = list(engine_input.get("prompt_token_ids") or ()), self._model.max_model_len
        if not 0 < len(token_ids) < limit:
            raise InputError(f"has {len(token_ids)} tokens, and needs 1 to {limit - 1} (max_model_len)", "prompt")
        room = limit - len(token_ids)
        rendered = GenerateRequest(
            request_id=uuid.uuid4().hex,
            token_ids=token_ids,
            features=extract_mm_features(engine_input),
            sampling_params=request.to_sampling_params(room, {}),
            model=self.model_name,
            stream=bool(request.stream),
            priority=request.priority,
            cache_salt=request.cache_salt,
            token_offsets=engine_input.get("prompt_token_offsets"),
        ).model_dump(mode="json")
        asked = rendered_settings(rendered["sampling_params"])
        # What the request spells out wins over the server's defaults, even where it is vLLM's default.
        asked |= {key: body[key] for key in TokenSettings.model_fields.keys() - asked.keys() if key in body}
        asked = {key: value for key, value in asked.items() if value != [] and key != "max_tokens"}
        lengths = [{"max_tokens": body.get(key)} for key in ("max_tokens", "max_completion_tokens")]
        settings = read_settings(self._defaults, asked, *lengths)
        resolved = settings.model_dump(mode="json") | {"max_tokens": min(room, settings.max_tokens or room)}
        # Each run of a request that names no seed draws its own.
        rendered["sampling_params"] = resolved | ({} if "seed" in settings.model_fields_set else {"seed": None})
        for kind, places in engine_input.get("mm_placeholders", {}).items():
            for sent, place in zip(rendered["features"]["mm_placeholders"][kind], places, strict=True):
                sent["is_embed"] = [True] * place.length if place.is_embed is None else place.is_embed.tolist()
        return rendered

    def _assistant_mask(self, request: Any, conversation: list[Any]) -> list[int]:
        """By the template's generation marks. Without them, a turn is what it adds to the prompt that asks for it."""
        options = request.build_chat_params(self._template, "auto").get_apply_chat_template_kwargs()
        options |= {"tokenize": True, "tools": request.tools and [tool.model_dump() for tool in request.tools]}
        tokenizer = self._renderer.get_tokenizer()
        template = resolve_chat_template(
            tokenizer, options.get("chat_template"), options["tools"], model_config=self._model
        )
        if GENERATION_MARK.search(template):
            options |= {"chat_template": template, "return_dict": True, ASSISTANT_MASK: True}
            return list(tokenizer.apply_chat_template(conversation, **options)["assistant_masks"])

        def tokens(turns: int, **changes: Any) -> list[int]:
            return safe_apply_chat_template(self._model, tokenizer, conversation[:turns], **options | changes)

        whole = tokens(len(conversation))
        mask = [0] * len(whole)
        for turn in (index for index, message in enumerate(conversation) if message["role"] == "assistant"):
            asking = tokens(turn, add_generation_prompt=True, continue_final_message=False)
            answered = tokens(turn + 1, add_generation_prompt=False, continue_final_message=False)[: len(whole)]
            if whole[: len(answered)] != answered or answered[: len(asking)] != asking:
                message = "the chat template rewrites earlier turns: give it {% generation %} marks"
                raise InputError(message, ASSISTANT_MASK)
            mask[len(asking) : len(answered)] = [1] * (len(answered) - len(asking))
        return mask


def _read_template(given: Any) -> str | None:
    """A Jinja template, or the path of one."""
    if given is None or "{" in str(given):
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, TypeError) as error:
        message = f"is neither a Jinja template nor the file of one: {error}"
        raise InputError(message, "engine_kwargs.vllm_omni.chat_template") from None


def _unless_error(result: Any) -> Any:
    if isinstance(result, ErrorResponse):
        raise InputError(result.error.message, result.error.param)
    return result


def _as_arguments(media: Media) -> dict[str, Any]:
    options = {"mm_processor_kwargs": media.options} if media.options else {}
    return {f"{kind}_data": items for kind, items in media.items.items()} | options
