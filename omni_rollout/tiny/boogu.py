"""A tiny Boogu-Image checkpoint with random weights, in the published layout."""

import json
from pathlib import Path
from typing import Any

from omni_rollout.pipelines.families.boogu.model import BooguTransformer
from omni_rollout.pipelines.shared.qwen_templates import BOOGU_INSTRUCTION, EDIT_INSTRUCTION
from omni_rollout.pipelines.storage.model_index import BOOGU_ARCHITECTURE, INDEX
from omni_rollout.tiny.clip_and_t5 import image_vae
from omni_rollout.tiny.qwen3_text import qwen3_vl_encoder, qwen3_vl_processor
from omni_rollout.tiny.size import Size
from omni_rollout.tiny.tokenizer import byte_tokenizer

SCHEDULER = {"do_shift": True, "dynamic_time_shift": False, "time_shift_version": "v1", "seq_len": 4096}
MAKERS_CLASSES = {
    "scheduler": ["scheduling_flow_match_euler_discrete_time_shifting", "FlowMatchEulerDiscreteScheduler"],
    "transformer": ["transformer_boogu", "BooguImageTransformer2DModel"],
}


class BooguParts:
    def __init__(self, size: Size) -> None:
        tokenizer = byte_tokenizer(["system", "user", BOOGU_INSTRUCTION, EDIT_INSTRUCTION])
        features = {"instruction_feat_dim": size.text_width, "reduce_type": "mean", "num_instruction_feature_layers": 1}
        transformer = BooguTransformer(
            hidden_size=2 * size.heads * size.head_width,
            num_layers=size.layers,
            num_double_stream_layers=size.layers // 2,
            num_refiner_layers=1,
            num_attention_heads=2 * size.heads,
            num_kv_heads=size.heads,
            multiple_of=16,
            axes_dim_rope=size.rope_axes,
            instruction_feature_configs=features,
            prompt_tuning_configs={"use_prompt_tuning": False},
            timestep_scale=1000.0,
        )
        # Norms that all start at 1 would hide two that are swapped.
        for weight in (weight for weight in transformer.parameters() if weight.ndim == 1):
            weight.data += 0.2 * weight.data.clone().normal_()
        self.parts: dict[str, Any] = {
            "processor": qwen3_vl_processor(tokenizer, chat_template=tokenizer.chat_template),
            "mllm": qwen3_vl_encoder(tokenizer, size.text_width, 2),
            "transformer": transformer,
            "vae": image_vae(size),
        }

    def save_pretrained(self, folder: Path) -> None:
        index: dict[str, Any] = {"_class_name": BOOGU_ARCHITECTURE}
        for name, part in self.parts.items():
            part.save_pretrained(folder / name)
            index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
        (folder / "scheduler").mkdir()
        (folder / "scheduler" / "scheduler_config.json").write_text(json.dumps(SCHEDULER, indent=2))
        (folder / INDEX).write_text(json.dumps(index | MAKERS_CLASSES, indent=2))
