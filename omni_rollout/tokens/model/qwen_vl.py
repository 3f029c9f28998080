"""vLLM's Qwen2-VL and Qwen2.5-VL, with the positions that the installed transformers gives a trainer."""

from typing import Any

import torch
from torch import Tensor
from transformers import Qwen2_5_VLModel, Qwen2VLModel
from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VLForConditionalGeneration
from vllm.model_executor.models.qwen2_vl import Qwen2VLForConditionalGeneration

TOKEN_TYPES = {"image": 1, "video": 2}


class TrainersPositions:
    """After a video with more time positions than rows or columns, vLLM would number the text from further on."""

    config: Any
    in_transformers: Any

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        # One more token, whose position is the response's first.
        types = torch.zeros(1, len(input_tokens) + 1, dtype=torch.long, device="cpu")
        values: dict[str, list[Tensor]] = {}
        for feature in sorted(mm_features, key=lambda feature: feature.mm_position.offset):
            place = feature.mm_position
            types[0, place.offset : place.offset + place.length] = TOKEN_TYPES[feature.modality]
            for name in feature.data.keys() & {"image_grid_thw", "video_grid_thw", "second_per_grid_ts"}:
                values.setdefault(name, []).append(feature.data[name].data)
        # Its positions need its config, and none of its layers.
        model = object.__new__(self.in_transformers)
        vars(model)["config"] = self.config
        stacked = {name: torch.stack(each) for name, each in values.items()}
        positions, _ = model.get_rope_index(torch.zeros_like(types), mm_token_type_ids=types, **stacked)
        return positions[:, 0, :-1], int(positions[0, 0, -1]) - len(input_tokens)


class Qwen25VL(TrainersPositions, Qwen2_5_VLForConditionalGeneration):
    in_transformers = Qwen2_5_VLModel


class Qwen2VL(TrainersPositions, Qwen2VLForConditionalGeneration):
    in_transformers = Qwen2VLModel
