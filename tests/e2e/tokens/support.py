"""What the token tests share."""

import base64
import uuid

import numpy as np
import ray
from PIL import Image

from omni_rollout.base.media import png_bytes
from omni_rollout.tokens.generation.progress import TokenPartialState
from tests.e2e.support import Remote

# Prefill comes in chunks of 64 tokens, and the cache holds 1,536, so that chunking and preemption both happen.
ENGINE = {"output_mode": "ar", "max_model_len": 1024, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 48}
ENGINE |= {"block_size": 32}
CONFIG = {
    "dtype": "float32",
    "enforce_eager": True,
    "gpu_memory_utilization": 0.1,
    "engine_kwargs": {"vllm_omni": ENGINE},
}
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 84, 112, 3), dtype=np.uint8)
IMAGE, OTHER_IMAGE = Image.fromarray(PIXELS[0]), Image.fromarray(PIXELS[1, :56, :56])
SAMPLED = {"temperature": 0.7, "seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": True}
GREEDY = {**SAMPLED, "temperature": 0}
LONG = 64


class TokenRemote(Remote):
    def start(self, prompt, **settings):
        return self.handle.generate.remote(**prompt, sampling_params=settings, request_id=uuid.uuid4().hex)

    def write(self, prompt, **settings):
        return self.generate(**prompt, sampling_params=SAMPLED | settings, request_id=uuid.uuid4().hex)

    def cut_short(self, start, tokens=3):
        """The result of the call that `start` makes, cancelled once the engine has written some tokens."""
        before = self.get_stats()["generated_tokens"]
        call = start()
        while self.get_stats()["generated_tokens"] < before + tokens:
            assert not ray.wait([call], timeout=0)[0], ray.get(call)
        self.cancel()
        self.resume()
        return ray.get(call)


def image_part(image):
    url = "data:image/png;base64," + base64.b64encode(png_bytes(image)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


CHAT = [{"role": "user", "content": [image_part(IMAGE), {"type": "text", "text": "What is this?"}]}]


def letters(token_processor):
    return {"allowed_token_ids": token_processor.tokenizer.convert_tokens_to_ids(list("bcdfghjkmpqvwxyz"))}


def with_settings(partial, **changes):
    """As if the request had been made with these, which a test can only choose once it has seen the tokens."""
    state = TokenPartialState.read(partial)
    return state.model_copy(update={"settings": state.settings | changes}).sealed()
