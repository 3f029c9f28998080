"""A pytest plugin for the token tests: a tiny Qwen2.5-VL in one Ray actor, on vLLM's real engine."""

import base64
import io
import uuid

import numpy as np
import pytest
import ray
import transformers
from PIL import Image

from omni_rollout import RolloutServer
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tokens.replay import TokenReplayCheck

# Prefill comes in chunks of 64 tokens, and the cache holds 1,536, so that chunking and preemption both happen.
ENGINE = {"output_mode": "ar", "max_model_len": 1024, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 48}
CONFIG = {"dtype": "float32", "engine_kwargs": {"vllm_omni": ENGINE}}
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 84, 112, 3), dtype=np.uint8)
IMAGE, OTHER_IMAGE = Image.fromarray(PIXELS[0]), Image.fromarray(PIXELS[1, :56, :56])
SAMPLED = {"temperature": 0.7, "seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": True}
GREEDY = {**SAMPLED, "temperature": 0}
LONG = 64


class Client:
    """Blocking calls, which raise the server's own error."""

    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, method):
        def call(*args, **kwargs):
            try:
                return ray.get(getattr(self.actor, method).remote(*args, **kwargs))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None

        return call

    def start(self, prompt, **settings):
        return self.actor.generate.remote(**prompt, sampling_params=settings, request_id=uuid.uuid4().hex)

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


@pytest.fixture(scope="session")
def token_model(tmp_path_factory):
    return build_tiny_model("qwen-vl", tmp_path_factory.mktemp("qwen-vl"))


@pytest.fixture(scope="session")
def token_server(ray_cluster, token_model):
    client = Client(ray.remote(RolloutServer).remote(CONFIG, {"path": str(token_model)}))
    client.launch_server()
    yield client
    client.shutdown()
    ray.kill(client.actor)


@pytest.fixture(scope="session")
def token_replay(token_model):
    return TokenReplayCheck(token_model)


@pytest.fixture(scope="session")
def token_processor(token_model):
    return transformers.AutoProcessor.from_pretrained(token_model)


@pytest.fixture(scope="session")
def token_prompts(token_server, token_processor):
    clip = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What happens?"}]}]
    clip_ids = token_processor.tokenizer.apply_chat_template(clip, add_generation_prompt=True)["input_ids"]
    return {
        "text": token_server.tokenize("Tell me about the lighthouse, at a length that takes several chunks. " * 2),
        "image": token_server.tokenize("What is this?", image_data=IMAGE),
        "images": token_server.tokenize("Is <image> like <image>?", image_data=[IMAGE, OTHER_IMAGE]),
        "video": {"prompt_ids": clip_ids, "video_data": [np.concatenate([PIXELS, PIXELS])]},
        "timed video": {"prompt_ids": clip_ids, "video_data": (PIXELS[:4].repeat(3, 2)[:, :28], {"fps": 2.0})},
    }


def image_part(image):
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    url = "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


CHAT = [{"role": "user", "content": [image_part(IMAGE), {"type": "text", "text": "What is this?"}]}]


def letters(token_processor):
    return {"allowed_token_ids": token_processor.tokenizer.convert_tokens_to_ids(list("bcdfghjkmpqvwxyz"))}
