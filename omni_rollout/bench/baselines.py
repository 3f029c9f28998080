"""What people run today. Each is an actor that times itself, so it pays nothing for sending its results."""

import asyncio
import time
import uuid
from typing import Any

import torch
from peft import LoraConfig

from omni_rollout.base.devices import default_device
from omni_rollout.base.errors import EngineError
from omni_rollout.base.media import to_uint8
from omni_rollout.bench.adapter import add_adapter
from omni_rollout.bench.meter import PeakMemory, bytes_in
from omni_rollout.bench.work import NEGATIVE_PROMPT, Work
from omni_rollout.pipelines.checkpoint import open_checkpoint
from omni_rollout.pipelines.reference import reference_class

STOCK_SETTINGS = {
    *("height", "width", "num_frames", "num_inference_steps"),
    *("true_cfg_scale", "guidance_scale", "max_sequence_length"),
}


class DiffusersLoop(PeakMemory):
    """One encoding for each prompt, and a group to a batch. It is spared the noise and the log-probs."""

    def start(self, work: Work, lora: LoraConfig | None = None) -> None:
        """`lora` stands in for the work's own."""
        torch.set_num_threads(work.threads)
        self.work = work
        self.device = default_device()
        checkpoint = open_checkpoint(work.model)
        self.reference = reference_class(checkpoint.architecture)(checkpoint, getattr(torch, work.dtype), self.device)
        self.pipeline = self.reference.pipeline
        parts = self.pipeline.components.items()
        self.transformers = [module for name, module in parts if name.startswith("transformer") and module is not None]
        for module in self.transformers:
            if lora or work.lora:
                add_adapter(module, lora)
            if work.compiles:
                compile_blocks(module)

    def run(self) -> tuple[float, int]:
        work, started = self.work, time.perf_counter()
        groups = [
            self.reference.run(work.settings.model_dump(), prompt, NEGATIVE_PROMPT, work.images, count=work.n)[0]
            for prompt in work.prompts
        ]
        pixels = [to_uint8(group).cpu() for group in groups]
        return time.perf_counter() - started, bytes_in(pixels)

    def sleep(self) -> None:
        self.pipeline.to("cpu")
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()

    def wake_up(self) -> None:
        self.pipeline.to(self.device)


def compile_blocks(transformer: Any) -> None:
    """As diffusers' `compile_repeated_blocks` does, which not all of its models support."""
    for name, blocks in transformer.named_children():
        if isinstance(blocks, torch.nn.ModuleList) and name.endswith(("blocks", "layers", "refiner")):
            for block in blocks:
                block.compile()


class StockPipeline(PeakMemory):
    """vllm-omni's own pipeline, which returns pictures only. It is spared the LoRA."""

    async def start(self, work: Work, step_execution: bool) -> None:
        from vllm_omni.entrypoints.async_omni import AsyncOmni

        self.work, self.outputs_per_request = work, 1 if step_execution else work.n
        self.omni = await asyncio.to_thread(
            AsyncOmni,
            model=work.model,
            dtype=work.dtype,
            enforce_eager=not work.compiles,
            step_execution=step_execution,
            max_num_seqs=work.n // self.outputs_per_request,
            enable_sleep_mode=True,
        )
        torch.set_num_threads(work.threads)

    async def run(self) -> tuple[float, int]:
        started, repeats = time.perf_counter(), self.work.n // self.outputs_per_request
        pictures = await asyncio.gather(
            *(self._generate(prompt) for prompt in self.work.prompts for _ in range(repeats))
        )
        return time.perf_counter() - started, bytes_in(pictures)

    async def sleep(self) -> None:
        await self.omni.sleep(level=1)

    async def wake_up(self) -> None:
        await self.omni.wake_up()

    async def _generate(self, text: str) -> Any:
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        prompt: dict[str, Any] = {"prompt": text, "negative_prompt": NEGATIVE_PROMPT}
        if self.work.images:
            prompt["multi_modal_data"] = {"image": self.work.images}
        settings = self.work.settings.model_dump(include=STOCK_SETTINGS)
        parameters = OmniDiffusionSamplingParams(**settings, num_outputs_per_prompt=self.outputs_per_request, seed=0)
        outputs = [output async for output in self.omni.generate(prompt, parameters, uuid.uuid4().hex)]
        if not len(outputs[-1].images):
            raise EngineError(f"the stock pipeline made no picture: {outputs[-1].error}")
        return outputs[-1].images
