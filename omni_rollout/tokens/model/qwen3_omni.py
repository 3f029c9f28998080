"""vLLM's Qwen3-Omni thinker, changed wherever it would read a prompt otherwise than transformers does."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature
from vllm.model_executor.models import qwen3_omni_moe_thinker as upstream
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.parse import AudioProcessorItems, MultiModalDataParser

from omni_rollout.base.audio import SAMPLE_RATE
from omni_rollout.base.errors import InputError
from omni_rollout.sampling.noise import key_of

GROUPS = ("audio_kwargs", "images_kwargs", "videos_kwargs")
FIXED_BY_THE_ENCODERS = {"n_window", "patch_size", "merge_size", "temporal_patch_size", "hop_length", "n_fft"}


class ClipParser(MultiModalDataParser):
    def _parse_audio_data(self, data: Any) -> Any:
        """Clips come at 16 kHz, and vLLM need not resample them."""
        return AudioProcessorItems([clip[0] if isinstance(clip, tuple) else clip for clip in data])


class ThinkerInfo(upstream.Qwen3OmniMoeThinkerProcessingInfo):
    def get_data_parser(self) -> Any:
        return ClipParser(expected_hidden_size=self._get_expected_hidden_size())


class ThinkerProcessor(upstream.Qwen3OmniMoeThinkerMultiModalProcessor):
    """Upstream pads each clip to a whole frame, which transformers cuts off, and so can give it one token more."""

    def _apply_hf_processor_main(self, mm_items: Any, *by_place: Any, **by_name: Any) -> Any:
        """With the checkpoint's own processor and the options as they are. vLLM would build another from them."""
        # The options have another name in each release.
        [given] = *by_place, *by_name.values()
        options = self.info.ctx.get_merged_mm_kwargs(given)
        if options.get("use_audio_in_video"):
            raise InputError("is not supported: give the sound a placeholder of its own", "use_audio_in_video")
        given_keys = {*options, *(key for group in GROUPS for key in options.get(group) or ())}
        if fixed := FIXED_BY_THE_ENCODERS & given_keys:
            raise InputError("is fixed by the model's encoders", f"mm_processor_kwargs.{min(fixed)}")
        counts = mm_items.get_all_counts()
        data = {key: x for items in mm_items.values() if len(items) for key, x in items.get_processor_data().items()}

        def process(counts: Mapping[str, int], **media: Any) -> Any:
            inputs = {"text": self.dummy_inputs.get_dummy_text(counts), **media}
            return self.info.ctx.call_hf_processor(self.info.get_hf_processor(), inputs, options)

        clips = data.pop("audios", [])
        made = process({**counts, "audio": 0}, **data) if data else BatchFeature()
        made.update(self._sound(clips, lambda batch: process({"audio": len(batch)}, audio=batch)) if clips else {})
        if "video_second_per_grid" in made:
            made["second_per_grid_ts"] = made["video_second_per_grid"]
        made["use_audio_in_video"] = torch.tensor(False)
        made.pop("input_ids", None)
        return made

    def _sound(self, clips: list[np.ndarray], process: Callable[[list[np.ndarray]], Any]) -> dict[str, Any]:
        """As if all were padded to the longest. Padding beyond a second changes nothing, so none gets more."""
        longest, features, masks = max(map(len, clips)), [], []
        for clip in clips:
            padded = min(longest, len(clip) + SAMPLE_RATE)
            made = process([clip] if padded == len(clip) else [clip, np.zeros(padded, np.float32)])
            masks.append(made["feature_attention_mask"][0])
            features.append(made["input_features"][0][:, masks[-1].bool()])
        lengths = torch.stack([mask.sum() for mask in masks])
        named = {"feature_attention_mask": masks, "audio_feature_lengths": lengths}
        return named | {"input_audio_features": torch.cat(features, dim=1)}

    def _cached_apply_hf_processor(self, inputs: Any, timing_ctx: Any) -> Any:
        """transformers pads a prompt's clips to the longest, so the end of each depends on the others."""
        if inputs.mm_data_items.get_all_counts().get("audio", 0) < 2:
            return super()._cached_apply_hf_processor(inputs, timing_ctx)
        made = self._apply_hf_processor(inputs, timing_ctx)
        company = key_of(made.hashes["audio"])
        made.hashes["audio"] = [f"{own}-{company:x}" for own in made.hashes["audio"]]
        return made


@MULTIMODAL_REGISTRY.register_processor(
    ThinkerProcessor, info=ThinkerInfo, dummy_inputs=upstream.Qwen3OmniMoeThinkerDummyInputsBuilder
)
class Thinker(upstream.Qwen3OmniMoeThinkerForConditionalGeneration):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        # vLLM looks for these in the text config, and transformers does not.
        thinker = vllm_config.model_config.hf_config.thinker_config
        thinker.text_config.tie_word_embeddings = thinker.tie_word_embeddings
        thinker.text_config.rope_parameters["mrope_interleaved"] = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        """Upstream takes a placeholder's first token for the mark before it, which shifts every picture by one."""
        # Sound is numbered as text is.
        pictures = [feature for feature in mm_features if feature.modality != "audio"]
        parts, done, following = [], 0, 0
        for offset, _, grid in self.iter_mm_features(pictures):
            axes = (torch.arange(grid[f"grid_{axis}"]) for axis in "thw")
            places = torch.cartesian_prod(*axes).T
            places[0] *= round(grid["t_factor"])
            start = following + offset - done
            parts += [torch.arange(following, start).expand(3, -1), start + places]
            done, following = offset + places.shape[1], start + int(places.max()) + 1
        parts.append(torch.arange(following, following + len(input_tokens) - done).expand(3, -1))
        return torch.cat(parts, dim=1), following - done

    def _process_audio_input(self, audio_input: Any) -> tuple[Tensor, ...]:
        """The encoder pads its chunks to the longest in the batch, which changes the end of a clip shorter than one.

        So clips are batched by the width that they have in their own prompt, which a blank clip then sets.
        """
        features, chunk = audio_input["input_features"], 2 * self.audio_tower.n_window
        clips = features.split(audio_input["audio_feature_lengths"].tolist(), dim=1)
        widths = [min(len(mask), chunk) for mask in audio_input["feature_attention_mask"]]
        embeddings: dict[int, Tensor] = {}
        for width in set(widths):
            members = [index for index, own in enumerate(widths) if own == width]
            batch = [*(clips[index] for index in members), features.new_zeros(len(features), width)]
            lengths = torch.tensor([clip.shape[1] for clip in batch])
            inputs = {"input_features": torch.cat(batch, dim=1), "audio_feature_lengths": lengths}
            embeddings |= zip(members, super()._process_audio_input(inputs), strict=False)
        return tuple(embeddings[index] for index in range(len(clips)))
