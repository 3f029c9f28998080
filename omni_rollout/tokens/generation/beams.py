"""vLLM's beam search, under an admission."""

import math
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin
from vllm.sampling_params import BeamSearchParams

from omni_rollout.api.engine import Admission
from omni_rollout.api.token_output import TokenOutput
from omni_rollout.base.errors import EngineError
from omni_rollout.tokens.generation.submit import submit
from omni_rollout.tokens.prompts.prompt import TokenPrompt
from omni_rollout.tokens.settings import BeamSettings


@dataclass(frozen=True)
class BeamJob:
    prompt: TokenPrompt
    settings: BeamSettings
    priority: int

    @property
    def cost(self) -> int:
        return self.settings.beam_width


class BeamSearch(BeamSearchOnlineMixin):
    def __init__(self, llm: Any, job: BeamJob, admission: Admission) -> None:
        self._llm, self._job, self._ticket = llm, job, admission
        # The search sends each step through `generate` below, where an interruption reaches it.
        self.renderer, self.input_processor, self.engine_client = llm.renderer, llm.input_processor, self

    def generate(self, engine_input: Any, parameters: Any, *_: Any, **__: Any) -> AsyncGenerator[Any, None]:
        return submit(self._llm, engine_input, parameters, self._ticket, self._job.priority)

    async def run(self) -> list[TokenOutput]:
        parameters = BeamSearchParams(**self._job.settings.model_dump(), include_stop_str_in_output=True)
        results = [result async for result in self.beam_search(self._job.prompt.engine_input, "beams", parameters)]
        beams = results[-1].outputs
        if any(beam.finish_reason == "error" or not math.isfinite(beam.cumulative_logprob) for beam in beams):
            raise EngineError("the engine failed the beam search, or its logits are not finite")
        return [self._output(beam) for beam in beams]

    def _output(self, beam: Any) -> TokenOutput:
        admission, token_ids = self._ticket, list(beam.token_ids)
        fields = {
            "text": beam.text,
            "finish_reason": beam.finish_reason,
            "cumulative_log_prob": float(beam.cumulative_logprob),
            "policy_version": admission.policy_version,
            "global_steps": admission.global_steps,
        }
        return TokenOutput(
            token_ids,
            [step[token].logprob for token, step in zip(token_ids, beam.logprobs, strict=True)],
            extra_fields=fields,
            request_id=admission.request_id,
            settings=self._job.settings.model_dump(),
        )
