"""The server's methods for an autoregressive policy. docs/reference/tokens.md describes each."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from omni_rollout.api.engine import Admission
from omni_rollout.api.request import Request
from omni_rollout.api.token_output import TokenChunk, TokenOutput
from omni_rollout.base.errors import InputError, UnavailableError
from omni_rollout.base.validation import as_dict
from omni_rollout.server.supervisor import Supervisor

if TYPE_CHECKING:
    from torch import Tensor

    from omni_rollout.tokens.engine import TokenEngine

T = TypeVar("T")


class TokenMethods:
    _supervisor: Supervisor

    async def generate_for_partial(
        self,
        prompt_ids: Any,
        sampling_params: Any,
        request_id: str,
        image_data: Any = None,
        video_data: Any = None,
        audio_data: Any = None,
    ) -> tuple[list[int], list[float], bool]:
        """(token ids, log-probs, whether it was cancelled). To go on, send the prompt followed by those tokens."""
        engine = self._token_engine("generate_for_partial")
        given = as_dict(sampling_params, "sampling_params") | {"logprobs": True}
        with self._supervisor.gate.register(request_id) as call:
            if call.interrupted.is_set():
                self._supervisor.stats.counts["aborted"] += 1
                return [], [], True
            job = await engine.prepare(Request(prompt_ids, given, request_id, image_data, video_data, audio_data))
            if job.settings.n != 1:
                raise InputError("must be 1, since generate_for_partial returns one completion", "n")
            output = await self._supervisor.run(call, job)
        is_cancelled, settings = output.stop_reason == "aborted", job.settings
        # As part of the next prompt, its tokens would not count towards any of these.
        if is_cancelled and (not settings.can_be_continued or settings.stop or settings.min_tokens):
            return [], [], True
        return output.token_ids, output.log_probs, is_cancelled

    async def generate_stream(
        self, prompt_ids: Any = None, sampling_params: Any = None, request_id: str = "", **arguments: Any
    ) -> AsyncIterator[TokenChunk]:
        """As `generate`, in chunks. The last one holds the whole output."""
        engine = self._token_engine("generate_stream")
        request = Request.of(arguments, prompt_ids=prompt_ids, sampling_params=sampling_params, request_id=request_id)
        chunks: asyncio.Queue[TokenChunk | None] = asyncio.Queue()

        async def write() -> TokenOutput:
            with self._supervisor.gate.register(request_id, request.priority) as call:
                job = await engine.prepare(request)
                return await self._supervisor.run(call, dataclasses.replace(job, listener=chunks.put_nowait))

        # A task of its own, so that a slow reader holds up no cancel and no weight update.
        writing = asyncio.ensure_future(write())
        writing.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while (chunk := await chunks.get()) is not None:
                yield chunk
            yield TokenChunk([], [], "", output=writing.result())
        finally:
            writing.cancel()

    async def beam_search(
        self, prompt_ids: Any = None, beam_params: Any = None, request_id: str = "", **arguments: Any
    ) -> list[TokenOutput]:
        """The best `beam_width` completions, best first. `arguments` are those of `generate`."""
        engine = self._token_engine("beam_search")
        request = Request.of(arguments, prompt_ids=prompt_ids, sampling_params=beam_params, request_id=request_id)
        return await self._run_whole(request, engine.prepare_beams, engine.search)

    async def encode(
        self, prompt_ids: Any = None, pooling_params: Any = None, request_id: str = "", **arguments: Any
    ) -> "Tensor":
        """What a pooling model makes of a prompt: an embedding, or scores."""
        engine = self._token_engine("encode")
        request = Request.of(arguments, prompt_ids=prompt_ids, sampling_params=pooling_params, request_id=request_id)
        return await self._run_whole(request, engine.prepare_pooling, engine.pool)

    async def render(self, request: Any) -> Any:
        """A chat request as one that `generate` takes, or a completion request as a list of them."""
        return await self._token_engine("render").renderer.render(request)

    async def get_tokenizer(self) -> Any:
        """A token policy's tokenizer."""
        return self._token_engine("get_tokenizer").llm.get_tokenizer()

    async def get_model_config(self) -> Any:
        """vLLM's `ModelConfig`."""
        return self._token_engine("get_model_config").vllm_config.model_config

    async def get_decoding_config(self) -> Any:
        """vLLM's `StructuredOutputsConfig`, which it used to call `DecodingConfig`."""
        return self._token_engine("get_decoding_config").vllm_config.structured_outputs_config

    def _token_engine(self, method: str) -> "TokenEngine":
        engine: Any = self._supervisor.engine
        # isinstance would import vLLM's whole server for the sake of an error.
        if not hasattr(engine, "llm"):
            raise InputError(f"{method} needs an autoregressive policy: set engine_kwargs.vllm_omni.output_mode=ar")
        return engine

    async def _run_whole(
        self,
        request: Request,
        prepare: Callable[[Request], Awaitable[Any]],
        run: Callable[[Any, Admission], Awaitable[T]],
    ) -> T:
        """Work that cannot be resumed, and so has no use for being cut short."""
        request.refuse("resume_from", model="this method")
        with self._supervisor.gate.register(request.request_id, request.priority) as call:
            job = await prepare(request)
            async with self._supervisor.admit(call, job) as admission:
                result = await self._supervisor.watchdog.guard(run(job, admission)) if admission.key else None
            aborted = result is None or call.interrupted.is_set()
        self._supervisor.stats.counts["aborted" if aborted else "completed"] += 1
        if result is None or aborted:
            raise UnavailableError("the request was aborted: send it again once the server has resumed")
        return result
