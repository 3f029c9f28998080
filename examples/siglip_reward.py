"""A real scorer with verl-omni's signature: how well SigLIP finds that a picture matches its prompt.

omni-rollout tune --config demo --model MODEL --prompts FILE --reward examples/siglip_reward.py:score
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoProcessor

MODEL = "google/siglip-base-patch16-224"


@functools.cache
def load() -> tuple[Any, Any]:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return AutoModel.from_pretrained(MODEL).to(device).eval(), AutoProcessor.from_pretrained(MODEL)


@functools.cache
def text_features(prompt: str) -> Tensor:
    model, processor = load()
    inputs = processor(text=[prompt], padding="max_length", truncation=True, return_tensors="pt")
    return model.get_text_features(**inputs.to(model.device)).pooler_output


@torch.no_grad()
def score(solution_image: Tensor, ground_truth: str, **_: Any) -> float:
    model, processor = load()
    inputs = processor(images=[solution_image], return_tensors="pt").to(model.device)
    return torch.cosine_similarity(model.get_image_features(**inputs).pooler_output, text_features(ground_truth)).item()
