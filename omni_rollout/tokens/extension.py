"""The colocate worker extension for vLLM's workers."""

import logging
import os
import threading
from operator import attrgetter
from typing import Any

import psutil
import torch
from vllm.config import set_current_vllm_config
from vllm.v1.serial_utils import MsgpackEncoder

from omni_rollout.tokens.model.weight_loader import TokenModelLoader
from omni_rollout.tokens.prompts.media_check import media_fault
from omni_rollout.weights.loader import WeightLoader
from omni_rollout.weights.worker import ColocatedWorker

logger = logging.getLogger(__name__)


class TokenExtension(ColocatedWorker):
    vllm_config: Any
    get_model: Any
    _token_policy: WeightLoader | None = None

    def answer_call(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[bool, Any]:
        """(succeeded, value or error). If one rank raised, the others' answers would be left for the next call."""
        try:
            with set_current_vllm_config(self.vllm_config):
                value = getattr(self, method)(*args, **kwargs)
            # A value that cannot be sent would end the thread that sends all outputs.
            MsgpackEncoder().encode(value)
        except Exception as error:
            logger.exception("%s failed", method)
            return False, repr(error)
        return True, value

    def weight_loader(self) -> WeightLoader:
        if self._token_policy is None:
            self._token_policy = TokenModelLoader(self.get_model(), self.vllm_config)
        return self._token_policy

    def park_adapter(self, parked: bool) -> None:
        # Not every model that generates can be synced, so no policy is made just for this.
        if self._token_policy is not None:
            super().park_adapter(parked)

    def try_media(self, kind: str, encoded: str, length: int, embeddings: int) -> str | None:
        return media_fault(self.get_model(), self.device, kind, encoded, length, embeddings)

    def end_with_process(self, pid: int) -> None:
        """A server that is killed cannot stop its engine, which would keep the device."""
        server = psutil.Process(pid)

        def wait() -> None:
            server.wait()
            os._exit(1)

        threading.Thread(target=wait, daemon=True).start()

    def engine_settings(self, *names: str) -> dict[str, Any]:
        """The fields of this worker's config with these dotted names, and its thread count."""
        return {name: attrgetter(name)(self.vllm_config) for name in names} | {"threads": torch.get_num_threads()}
