"""Starting a model whose weights will arrive by sync."""

from typing import Any

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

LOAD_FORMAT = "dummy_parameters"


@register_model_loader(LOAD_FORMAT)
class DummyParameterLoader(DummyModelLoader):
    """vLLM's own also scrambles buffers that no trainer sends, such as Qwen-VL's pixel mean and deviation."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        kept = [(buffer, buffer.clone()) for buffer in model.buffers()]
        super().load_weights(model, model_config)
        for buffer, values in kept:
            buffer.copy_(values)
