"""Running a job's completions, and putting their spans together."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import torch

from omni_rollout.api.engine import Admission
from omni_rollout.api.token_output import TokenChunk, TokenOutput
from omni_rollout.base.errors import EngineError
from omni_rollout.tokens.generation.heads import head_fields, with_heads
from omni_rollout.tokens.generation.progress import Completion, TokenPartialState
from omni_rollout.tokens.generation.submit import all_or_none, submit
from omni_rollout.tokens.generation.text import completion_text, ends_in_stop, seam_length
from omni_rollout.tokens.job import TokenJob, TokenJobMaker

OWN_FIELDS = ("token_ids", "log_probs", "num_preempted", "extra_fields")
"""What differs between the `n` completions of one request."""


class CompletionRunner:
    def __init__(self, llm: Any, jobs: TokenJobMaker) -> None:
        self._llm, self._jobs, self._tokenizer = llm, jobs, llm.get_tokenizer()

    async def run(self, job: TokenJob, admission: Admission) -> TokenOutput:
        samples = await all_or_none(self._continue(job, index, admission) for index in range(len(job.samples)))
        return self.output(replace(job, samples=samples), admission)

    def output(self, job: TokenJob, admission: Admission) -> TokenOutput:
        """The job as it stands."""
        first, *others = (self._sample_output(job, sample, admission) for sample in job.samples)
        first.settings = job.settings.model_dump(mode="json")
        if others:
            own = (*OWN_FIELDS, "routed_experts") if any(sample.routing for sample in job.samples) else OWN_FIELDS
            first.extra_fields["other_samples"] = [{name: getattr(o, name) for name in own} for o in others]
        if any(sample.finish_reason is None for sample in job.samples):
            keep = job.settings.can_be_continued
            kept = [s if keep or s.finish_reason else Completion(preemptions=s.preemptions) for s in job.samples]
            first.stop_reason = "aborted"
            first.partial = TokenPartialState(
                prompt_key=job.prompt.content_key, settings=first.settings, samples=kept, model=self._jobs.model_digest
            ).sealed()
        elif job.settings.reports_length and job.samples[0].finish_reason == "length":
            first.stop_reason = "length"
        return first

    async def _continue(self, job: TokenJob, index: int, admission: Admission) -> Completion:
        earlier = job.samples[index]
        if earlier.finish_reason is not None:
            return earlier
        token_ids: list[int] = []
        log_probs: list[float] = []
        streamed, has_stopped = 0, False
        engine_input, parameters = job.prompt.followed_by(earlier.token_ids), self._jobs.parameters(job, index)
        request = submit(self._llm, engine_input, parameters, admission, job.priority, lambda: has_stopped)
        async with contextlib.aclosing(request) as outputs:
            async for output in outputs:
                so_far = output.outputs[0]
                if has_stopped:
                    continue
                new_ids = list(so_far.token_ids[len(token_ids) :])
                kept = self._until_stop(job, earlier.token_ids, token_ids, new_ids)
                new_ids, has_stopped = new_ids[:kept], kept is not None
                new_log_probs = _sampled_log_probs(so_far, len(token_ids), len(new_ids))
                token_ids += new_ids
                log_probs += new_log_probs
                if job.listener is not None and (new_ids or so_far.text[streamed:]):
                    job.listener(TokenChunk(new_ids, new_log_probs, so_far.text[streamed:], index))
                    streamed = len(so_far.text)
        reason = "stop" if has_stopped else so_far.finish_reason
        if reason == "error":
            raise EngineError("the engine failed the request, and its log says why")
        aborted = reason == "abort"
        changes = {
            "finish_reason": None if aborted else reason,
            "preemptions": earlier.preemptions + output.metrics.num_preemptions + aborted,
        }
        if job.settings.head_size:
            changes |= with_heads(earlier, so_far.logprobs, len(token_ids), job.settings.head_size)
        if so_far.routed_experts is not None:
            read = len(engine_input["prompt_token_ids"]) + len(token_ids) - 1
            changes["routing"] = earlier.routing_after(so_far.routed_experts[:read])
        return earlier.extended(token_ids, log_probs, admission.policy_version, **changes)

    def _until_stop(self, job: TokenJob, earlier: list[int], so_far: list[int], new: list[int]) -> int | None:
        """How many of the new tokens it takes to complete a stop string that began in an earlier span."""
        if not earlier or not job.settings.stop:
            return None
        counts = range(1, min(len(new), seam_length(job.settings.stop) - len(so_far)) + 1)
        return next(
            (n for n in counts if ends_in_stop(self._tokenizer, earlier + so_far + new[:n], job.settings)), None
        )

    def _sample_output(self, job: TokenJob, sample: Completion, admission: Admission) -> TokenOutput:
        versions = [span.policy_version for span in sample.spans] or [admission.policy_version]
        fields = {
            "text": completion_text(self._tokenizer, sample, job.settings, self._jobs.stop_ids(job.settings)),
            "finish_reason": sample.finish_reason or "abort",
            "policy_version": versions[-1],
            "first_policy_version": versions[0],
            "policy_spans": [span.model_dump() for span in sample.spans],
            "global_steps": admission.global_steps,
            "num_prompt_tokens": len(job.prompt.token_ids),
        }
        if job.settings.head_size:
            fields |= head_fields(sample, job.settings.head_size, self._jobs.prompts.vocabulary_size)
        log_probs = list(sample.log_probs) if job.settings.logprobs else None
        output = TokenOutput(
            list(sample.token_ids), log_probs, "completed", sample.preemptions, fields, admission.request_id
        )
        output.routed_experts = None if sample.routing is None else torch.from_numpy(sample.routing.experts)
        return output


def _sampled_log_probs(completion: Any, first: int, count: int) -> list[float]:
    flat = completion.logprobs
    log_probs = [flat.logprobs[start] for start in flat.start_indices[first : first + count]] if count else []
    if not all(map(math.isfinite, log_probs)):
        raise EngineError("a log-prob is not finite: the logits overflowed, or the settings left no token to sample")
    return log_probs
