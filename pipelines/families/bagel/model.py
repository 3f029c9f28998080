"""BAGEL's mixture of two transformers: text goes through one set of weights, and image tokens through the other.

vllm-omni's class computes only in bfloat16, and its fused kernels pass over an adapter. The names here are the
checkpoint's, which verl-omni's trainer also sends.
"""

import math
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.loaders import PeftAdapterMixin
from torch import Tensor, nn
from torch.nn import functional as F

TEXT, IMAGE = "", "_moe_gen"
"""What follows a layer's name in each set."""
TIME_FREQUENCIES = 128


class _Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


class _GatedMlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class BagelLayer(nn.Module):
    def __init__(self, width: int, inner: int, heads: int, key_heads: int, eps: float) -> None:
        super().__init__()
        self.head_width, self.self_attn = width // heads, nn.ModuleDict()
        for side in (TEXT, IMAGE):
            for name, count in (("q", heads), ("k", key_heads), ("v", key_heads)):
                self.self_attn[f"{name}_proj{side}"] = nn.Linear(width, count * self.head_width)
            self.self_attn[f"o_proj{side}"] = nn.Linear(width, width, bias=False)
            self.self_attn.update({f"{name}_norm{side}": _Norm(self.head_width, eps) for name in "qk"})
            self.add_module(f"input_layernorm{side}", _Norm(width, eps))
            self.add_module(f"post_attention_layernorm{side}", _Norm(width, eps))
            self.add_module(f"mlp{side}", _GatedMlp(width, inner))

    def read_text(self, text: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """Its next states, and its keys and values."""
        query, key, value = self._heads(text, TEXT, angles)
        return self._finish(text, _attend(query, key, value, None, True), TEXT), torch.stack([key, value], dim=2)

    def forward(
        self, marks: Tensor, image: Tensor, cache: Tensor, angles: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`marks` are the two tokens around the image, which are text."""
        both = zip(self._heads(marks, TEXT, angles), self._heads(image, IMAGE, angles), strict=True)
        query, *own = (torch.cat([ends[:, :1], middle, ends[:, 1:]], dim=1) for ends, middle in both)
        key, value = (torch.cat([cache[:, :, index], x], dim=1) for index, x in enumerate(own))
        attended = _attend(query, key, value, mask, False)
        ends = torch.cat([attended[:, :1], attended[:, -1:]], dim=1)
        return self._finish(marks, ends, TEXT), self._finish(image, attended[:, 1:-1], IMAGE)

    def _heads(self, x: Tensor, side: str, angles: Tensor) -> tuple[Tensor, ...]:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return torch.cat(
                [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
            )

        normed, layers = getattr(self, f"input_layernorm{side}")(x), self.self_attn
        query, key, value = (layers[f"{name}_proj{side}"](normed).unflatten(2, (-1, self.head_width)) for name in "qkv")
        query, key = rotated(layers[f"q_norm{side}"](query.float())), rotated(layers[f"k_norm{side}"](key.float()))
        # BAGEL attends in bfloat16 whatever its weights are in, and so do its trainers.
        return query.bfloat16(), key.bfloat16(), value.bfloat16()

    def _finish(self, x: Tensor, attended: Tensor, side: str) -> Tensor:
        x = x + self.self_attn[f"o_proj{side}"](attended.to(x.dtype))
        return x + getattr(self, f"mlp{side}")(getattr(self, f"post_attention_layernorm{side}")(x))


class BagelTransformer(ModelMixin, ConfigMixin, PeftAdapterMixin):
    _repeated_blocks = ("BagelLayer",)

    @register_to_config
    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_hidden_layers: int,
        num_attention_heads: int,
        num_key_value_heads: int,
        vocab_size: int,
        rms_norm_eps: float,
        rope_theta: float,
        in_channels: int,
        max_latent_size: int,
        image_marks: tuple[int, int],
    ) -> None:
        super().__init__()
        sizes = hidden_size, intermediate_size, num_attention_heads, num_key_value_heads, rms_norm_eps
        self.embed_tokens = nn.Embedding(vocab_size, hidden_size)
        self.layers = nn.ModuleList(BagelLayer(*sizes) for _ in range(num_hidden_layers))
        self.norm, self.norm_moe_gen = (_Norm(hidden_size, rms_norm_eps) for _ in range(2))
        steps = nn.Linear(2 * TIME_FREQUENCIES, hidden_size), nn.SiLU(), nn.Linear(hidden_size, hidden_size)
        self.time_embedder = nn.ModuleDict({"mlp": nn.Sequential(*steps)})
        self.vae2llm, self.llm2vae = nn.Linear(in_channels, hidden_size), nn.Linear(hidden_size, in_channels)
        self.latent_pos_embed = nn.ParameterDict({"pos_embed": torch.zeros(max_latent_size**2, hidden_size)})

    def prompt_cache(self, text: Tensor) -> Tensor:
        """The keys and values of embedded text, as (rows, tokens, layers, 2, heads, width)."""
        angles, cached = self._angles(torch.arange(text.shape[1], device=text.device)[None]), []
        layer: Any
        for layer in self.layers:
            text, own = layer.read_text(text, angles)
            cached.append(own)
        return torch.stack(cached, dim=2)

    def forward(
        self,
        latents: Tensor,
        sigmas: Tensor,
        text: Tensor,
        lengths: Tensor,
        columns: int,
        cache: Tensor | None = None,
        is_padded: bool = True,
    ) -> Tensor:
        """`text` is embedded, and padded beyond `lengths`. Its `cache` may be given, where the weights are fixed."""
        places = torch.arange(latents.shape[1], device=latents.device)
        where = self.latent_pos_embed["pos_embed"][places // columns * self.config.max_latent_size + places % columns]
        rates = torch.exp(-math.log(10_000) * torch.arange(TIME_FREQUENCIES, device=places.device) / TIME_FREQUENCIES)
        phases = sigmas[:, None].float() * rates
        when = self.time_embedder["mlp"](torch.cat([phases.cos(), phases.sin()], dim=1).to(latents.dtype))
        image = self.vae2llm(latents) + when[:, None] + where
        marks = self.embed_tokens(lengths.new_tensor(self.config.image_marks).expand(len(latents), 2))
        # A given cache has been cast with the other inputs, but attention is always in bfloat16.
        cache = self.prompt_cache(text) if cache is None else cache.bfloat16()
        is_text = torch.arange(cache.shape[1], device=places.device) < lengths[:, None]
        mask = F.pad(is_text, (0, len(places) + 2), value=True)[:, None, None] if is_padded else None
        # All of an image's tokens have the position that follows the text.
        angles = self._angles(lengths[:, None])
        for index, layer in enumerate(self.layers):
            marks, image = layer(marks, image, cache[:, :, index], angles, mask)
        return self.llm2vae(self.norm_moe_gen(image))

    def _angles(self, positions: Tensor) -> Tensor:
        width = self.config.hidden_size // self.config.num_attention_heads
        rates = 1 / self.config.rope_theta ** (torch.arange(0, width, 2, device=positions.device).float() / width)
        return (positions[..., None].float() * rates)[:, :, None]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    if not query.shape[1]:
        return query.flatten(2)
    # Repeated, since not every fused kernel takes fewer key heads beside a mask.
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal).transpose(1, 2).flatten(2)
