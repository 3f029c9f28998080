"""A tiny Qwen2.5-VL in one Ray actor, on vLLM's real engine."""

import numpy as np
import pytest
import ray
import transformers

from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tokens.replay import TokenReplayCheck
from tests.e2e.tokens.support import CONFIG, IMAGE, OTHER_IMAGE, PIXELS, TokenRemote


@pytest.fixture(scope="package")
def token_model(tmp_path_factory):
    return build_tiny_model("qwen-vl", tmp_path_factory.mktemp("qwen-vl"))


@pytest.fixture(scope="package")
def token_server(ray_cluster, token_model):
    server = TokenRemote.launch(CONFIG, token_model)
    yield server
    server.shutdown()
    ray.kill(server.handle)


@pytest.fixture(scope="package")
def token_replay(token_model):
    return TokenReplayCheck(token_model)


@pytest.fixture(scope="package")
def token_processor(token_model):
    return transformers.AutoProcessor.from_pretrained(token_model)


@pytest.fixture(scope="package")
def token_prompts(token_server, token_processor):
    clip = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What happens?"}]}]
    clip_ids = token_processor.tokenizer.apply_chat_template(clip, add_generation_prompt=True)["input_ids"]
    return {
        "text": token_server.tokenize("Tell me about the lighthouse, at a length that takes several chunks. " * 2),
        "image": token_server.tokenize("What is this?", image_data=IMAGE),
        "images": token_server.tokenize("Is <image> like <image>?", image_data=[IMAGE, OTHER_IMAGE]),
        "video": {"prompt_ids": clip_ids, "video_data": [np.concatenate([PIXELS, PIXELS])]},
        "timed video": {"prompt_ids": clip_ids, "video_data": (PIXELS[:4].repeat(3, 2)[:, :28], {"fps": 2.0})},
        # It has more time positions than rows or columns.
        "long video": {
            "prompt_ids": clip_ids,
            "video_data": (np.tile(PIXELS[:, :56, :56], (3, 1, 1, 1)), {"fps": 1.0}),
        },
    }
