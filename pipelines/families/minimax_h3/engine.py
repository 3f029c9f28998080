"""vllm-omni's MiniMax-H3 transformer, called and loaded as diffusers' is, for a batch of rows of one layout."""

import contextlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm_omni.diffusion.models.minimax_h3 import minimax_h3_transformer as upstream

from omni_rollout.base.upstream import patch, patched

QKV = ("q", "k", "v")


class EngineTransformer(upstream.MiniMaxH3DiTModel):
    def __init__(self, od_config: Any, diffusers_config: dict[str, Any]) -> None:
        # Upstream has the widths of the published model as defaults.
        width, count = diffusers_config["hidden_size"], diffusers_config["rope_freq_dim"]
        config = diffusers_config | {"adaln_out_features": 18 * width, "final_adaln_out_features": 2 * width}
        with _in_dtype(od_config.dtype):
            super().__init__(types.SimpleNamespace(tf_model_config=config, parallel_config=od_config.parallel_config))
        self._own_dtype = od_config.dtype
        exponents = torch.arange(count, dtype=torch.float32) / count
        self.rope.inv_freq.copy_(1 / diffusers_config["rope_theta"] ** exponents)
        # This cache reads each pass's timesteps on the host, and does not know of a LoRA.
        patch(self, "adaln_cache", None)
        for module in list(self.modules()):
            if isinstance(module, upstream.MiniMaxH3AdalnProj):
                patch(module, "_adaln_cache", None)
            elif isinstance(module, upstream.MiniMaxH3MLP):
                patch(module, "act_fn", _GateLast())
            elif isinstance(module, upstream.MiniMaxH3Attention):
                patch(module, "attention", _ByRow(module.attention))
                patch(module, "_run_packed_attention", types.MethodType(_attend, module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _in_dtype(self._own_dtype):
            return super().__call__(*args, **kwargs)

    @staticmethod
    def place_of(name: str) -> tuple[str, int | None]:
        """The name here of one of diffusers' tensors, and its place in a fused layer."""
        module, _, kind = name.rpartition(".")
        target, layout, _ = upstream._resolve_native_target(module) or (module, None, None)
        return f"{target}.{kind}", QKV.index(layout) if layout in QKV else None

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Upstream's takes a layer's q, k and v only together, and an update's buckets may part them."""
        loaded = set()
        for name, tensor in weights:
            target, place = self.place_of(name)
            parameter = self.get_parameter(target)
            load = getattr(parameter, "weight_loader", default_weight_loader)
            load(parameter, tensor, *([] if place is None else [QKV[place]]))
            loaded.add(target)
        return loaded

    def forward(
        self, video: Tensor, audio: Tensor, text: Tensor, times: Tensor, *, return_dict: bool, **layout: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row has its own `times`, which `timestep_indices` picks from."""
        rows, length = len(video), len(layout["token_tags"])
        each = torch.arange(rows, device=video.device)[:, None]
        places = {kind: (each * length + layout[f"{kind}_indices"]).flatten() for kind in ("video", "audio", "text")}

        def placed(values: Tensor, kind: str) -> Tensor:
            empty = values.new_zeros(rows * length, values.shape[2])
            return empty.index_copy_(0, places[kind], values.flatten(0, 1))[None]

        def bounds(size: int) -> dict[str, Any]:
            return {"cu_seqlens_q": each, "max_seqlen_q": size, "num_requests": rows}

        velocities = super().forward(
            x=placed(video, "video"),
            audio_x=placed(audio, "audio"),
            prompt_embeds=text.flatten(0, 1),
            img_position_ids=layout["position_ids"].repeat(rows, 1)[None],
            unique_timesteps=times,
            inverse_indices=each * times.shape[1] + layout["timestep_indices"],
            token_tags=layout["token_tags"].repeat(rows),
            img_pos_info={"position_ids": places["video"]},
            img_pos_for_infer_output_info={"position_ids": places["video"]},
            audio_pos_info={"position_ids": places["audio"]},
            text_pos_info={"position_ids": places["text"]},
            packed_seq_params=bounds(length),
            refiner_packed_seq_params=bounds(text.shape[1]),
            update_mask=(),
            skip_mask_out_condition=True,
        )
        return velocities[0].view(video.shape), velocities[1].view(audio.shape)


@contextlib.contextmanager
def _in_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Upstream has bfloat16 as a constant of its module."""
    with patched(upstream, "_BF16_DTYPE", dtype), patched(upstream._norm, "__kwdefaults__", {"dtype": dtype}):
        yield


class _GateLast(nn.Module):
    """diffusers' order of the two halves, so that its weights and adapters need no swapping."""

    def forward(self, both: Tensor) -> Tensor:
        values, gate = both.chunk(2, dim=-1)
        return values * F.silu(gate)


class _ByRow(nn.Module):
    """Rows of one length are a plain batch. Upstream packs them, which only FlashAttention can keep apart."""

    def __init__(self, usual: nn.Module) -> None:
        super().__init__()
        self.usual = usual

    def forward(self, query: Tensor, key: Tensor, value: Tensor, _: None = None, *, rows: int) -> Tensor:
        return self.usual(*(x[0].unflatten(0, (rows, -1)) for x in (query, key, value))).flatten(0, 1)[None]


def _attend(layer: Any, *heads: Tensor, num_requests: int, **_: Any) -> Tensor:
    return layer.attention(*(x[None] for x in heads), rows=num_requests)[0]
