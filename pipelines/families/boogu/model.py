"""Boogu-Image's transformer, with the checkpoint's names. diffusers has none, and its makers' package pins torch.

The text, the input image and the latent are each refined alone. They then meet in blocks of two streams, and last in
blocks of one.
"""

from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.loaders import PeftAdapterMixin
from diffusers.models.attention import LuminaFeedForward
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional as F

ROTARY_BASE, TIME_FREQUENCIES, MOST_TIME_WIDTH, IMAGE_SLOTS = 10_000, 256, 1024, 5
HEAD_EPS = 1e-5


class _ScaledNorm(nn.Module):
    """Gives the normed tokens, scaled by the time, and three more vectors of the time."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(min(width, MOST_TIME_WIDTH), 4 * width), nn.RMSNorm(width, eps)

    def forward(self, x: Tensor, time: Tensor) -> tuple[Tensor, ...]:
        scale, *others = self.linear(F.silu(time))[:, None].chunk(4, dim=2)
        return self.norm(x) * (1 + scale), *others


def _projections(width: int, key_width: int, prefix: str = "") -> dict[str, nn.Module]:
    widths = {"q": width, "k": key_width, "v": key_width}
    return {f"{prefix}to_{name}": nn.Linear(width, own, bias=False) for name, own in widths.items()}


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.norm_q, self.norm_k = (nn.RMSNorm(self.head_width, HEAD_EPS) for _ in range(2))
        self.to_out = nn.ModuleList([nn.Linear(width, width, bias=False)])

    def attend(self, projected: list[Tensor], rotation: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = (x.unflatten(2, (-1, self.head_width)) for x in projected)
        query, key = _rotated(self.norm_q(query), rotation), _rotated(self.norm_k(key), rotation)
        # Repeated, since not every fused kernel takes fewer key heads.
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


class _SelfAttention(_Attention):
    def __init__(self, width: int, heads: int, key_heads: int) -> None:
        super().__init__(width, heads)
        self.to_q, self.to_k, self.to_v = _projections(width, key_heads * self.head_width).values()

    def forward(self, x: Tensor, rotation: Tensor, mask: Tensor | None) -> Tensor:
        return self.to_out[0](self.attend([self.to_q(x), self.to_k(x), self.to_v(x)], rotation, mask))


class _JointAttention(_Attention):
    def __init__(self, width: int, heads: int, key_heads: int) -> None:
        super().__init__(width, heads)
        self.processor = nn.ModuleDict()
        for stream in ("instruct_", "img_"):
            self.processor.update(_projections(width, key_heads * self.head_width, stream))
            self.processor[f"{stream}out"] = nn.Linear(width, width, bias=False)

    def forward(self, text: Tensor, image: Tensor, rotation: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        layers, sizes = self.processor, [text.shape[1], image.shape[1]]
        joined = [torch.cat([layers[f"instruct_to_{x}"](text), layers[f"img_to_{x}"](image)], dim=1) for x in "qkv"]
        text, image = self.attend(joined, rotation, mask).split(sizes, dim=1)
        return self.to_out[0](torch.cat([layers["instruct_out"](text), layers["img_out"](image)], 1)).split(sizes, 1)


class _Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.attn = _SelfAttention(width, config.num_attention_heads, config.num_kv_heads)
        self.feed_forward = _feed_forward(config)
        self.norm2, self.ffn_norm1, self.ffn_norm2 = (nn.RMSNorm(width, config.norm_eps) for _ in range(3))


class BooguTextBlock(_Block):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.norm1 = nn.RMSNorm(config.hidden_size, config.norm_eps)

    def forward(self, x: Tensor, rotation: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.norm2(self.attn(self.norm1(x), rotation, mask))
        return x + self.ffn_norm2(self.feed_forward(self.ffn_norm1(x)))


class BooguBlock(_Block):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.norm1 = _ScaledNorm(config.hidden_size, config.norm_eps)

    def forward(self, x: Tensor, time: Tensor, rotation: Tensor, mask: Tensor | None) -> Tensor:
        normed, attention_gate, scale, gate = self.norm1(x, time)
        x = x + attention_gate.tanh() * self.norm2(self.attn(normed, rotation, mask))
        return x + gate.tanh() * self.ffn_norm2(self.feed_forward(self.ffn_norm1(x) * (1 + scale)))


class BooguDoubleBlock(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, eps, heads = config.hidden_size, config.norm_eps, (config.num_attention_heads, config.num_kv_heads)
        self.img_instruct_attn, self.img_self_attn = _JointAttention(width, *heads), _SelfAttention(width, *heads)
        self.img_norm3, self.img_self_attn_norm = _ScaledNorm(width, eps), nn.RMSNorm(width, eps)
        self.instruct_attn_norm, self.img_attn_norm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        for stream in ("instruct_", "img_"):
            self.add_module(f"{stream}feed_forward", _feed_forward(config))
            for name in ("norm1", "norm2"):
                self.add_module(stream + name, _ScaledNorm(width, eps))
            for name in ("ffn_norm1", "ffn_norm2"):
                self.add_module(stream + name, nn.RMSNorm(width, eps))

    def forward(
        self, text: Tensor, image: Tensor, time: Tensor, rotation: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Both attentions and the feed-forward layers read the block's input, and none reads another's output."""
        normed_text, text_gate, text_update = self._before_attention("instruct_", text, time)
        normed_image, image_gate, image_update = self._before_attention("img_", image, time)
        for_text, for_image = self.img_instruct_attn(normed_text, normed_image, rotation, mask)
        normed_again, own_gate, _, _ = self.img_norm3(image, time)
        own = self.img_self_attn(normed_again, rotation[:, text.shape[1] :], None)
        text = text + text_gate * self.instruct_attn_norm(for_text)
        image = image + image_gate * self.img_attn_norm(for_image)
        image = image + own_gate.tanh() * self.img_self_attn_norm(own)
        return text + text_update, image + image_update

    def _before_attention(self, stream: str, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The attention's input and its gate, and what the feed-forward layer adds."""
        names = "norm1", "norm2", "ffn_norm1", "feed_forward", "ffn_norm2"
        norm1, norm2, ffn_norm1, feed_forward, ffn_norm2 = (getattr(self, stream + name) for name in names)
        normed, attention_gate, scale, gate = norm1(x, time)
        normed_again, shift, _, _ = norm2(x, time)
        update = ffn_norm2(feed_forward(ffn_norm1((1 + scale) * normed_again + shift)))
        return normed, attention_gate.tanh(), gate.tanh() * update


class BooguTransformer(ModelMixin, ConfigMixin, PeftAdapterMixin):
    _repeated_blocks = ("BooguBlock", "BooguDoubleBlock")

    @register_to_config
    def __init__(
        self,
        patch_size: int = 2,
        in_channels: int = 16,
        out_channels: int | None = None,
        hidden_size: int = 2304,
        num_layers: int = 26,
        num_double_stream_layers: int = 2,
        num_refiner_layers: int = 2,
        num_attention_heads: int = 24,
        num_kv_heads: int = 8,
        multiple_of: int = 256,
        ffn_dim_multiplier: float | None = None,
        norm_eps: float = 1e-5,
        axes_dim_rope: tuple[int, ...] = (40, 40, 40),
        axes_lens: tuple[int, ...] = (2048, 1664, 1664),
        instruction_feature_configs: dict[str, Any] | None = None,
        prompt_tuning_configs: dict[str, Any] | None = None,
        timestep_scale: float = 1.0,
    ) -> None:
        super().__init__()
        config, time_width = self.config, min(hidden_size, MOST_TIME_WIDTH)
        text_width = (instruction_feature_configs or {}).get("instruction_feat_dim", 1024)
        self.x_embedder = nn.Linear(patch_size**2 * in_channels, hidden_size)
        self.ref_image_patch_embedder = nn.Linear(patch_size**2 * in_channels, hidden_size)
        self.image_index_embedding = nn.Parameter(torch.randn(IMAGE_SLOTS, hidden_size))
        self.time_caption_embed = nn.ModuleDict(
            {
                "timestep_embedder": TimestepEmbedding(TIME_FREQUENCIES, time_width),
                "caption_embedder": nn.Sequential(nn.RMSNorm(text_width, norm_eps), nn.Linear(text_width, hidden_size)),
            }
        )
        self.context_refiner = nn.ModuleList(BooguTextBlock(config) for _ in range(num_refiner_layers))
        self.noise_refiner = nn.ModuleList(BooguBlock(config) for _ in range(num_refiner_layers))
        self.ref_image_refiner = nn.ModuleList(BooguBlock(config) for _ in range(num_refiner_layers))
        self.double_stream_layers = nn.ModuleList(BooguDoubleBlock(config) for _ in range(num_double_stream_layers))
        single_layers = num_layers - num_double_stream_layers
        self.single_stream_layers = nn.ModuleList(BooguBlock(config) for _ in range(single_layers))
        patch_width = patch_size**2 * (out_channels or in_channels)
        self.norm_out = nn.ModuleDict(
            {"linear_1": nn.Linear(time_width, hidden_size), "linear_2": nn.Linear(hidden_size, patch_width)}
        )

    def forward(
        self, latents: Tensor, times: Tensor, text: Tensor, is_text: Tensor | None, given: Tensor | None = None
    ) -> Tensor:
        """Times run from 0 at noise to 1. `is_text` is for a padded text, and `given` is an input image's latent."""
        phases = get_timestep_embedding(times, TIME_FREQUENCIES, True, 0, self.config.timestep_scale)
        time = self.time_caption_embed["timestep_embedder"](phases.to(latents.dtype))
        text = self.time_caption_embed["caption_embedder"](text)
        rotations = self._rotations(text, is_text, [latents] if given is None else [given, latents])
        for block in self.context_refiner:
            text = block(text, rotations[0], None if is_text is None else is_text[:, None, None])
        image = self.x_embedder(self._patches(latents))
        for block in self.noise_refiner:
            image = block(image, time, rotations[-1], None)
        count = image.shape[1]
        if given is not None:
            shown = self.ref_image_patch_embedder(self._patches(given)) + self.image_index_embedding[0]
            for block in self.ref_image_refiner:
                shown = block(shown, time, rotations[1], None)
            image = torch.cat([shown, image], dim=1)

        rotation = torch.cat(rotations, dim=1)
        mask = None if is_text is None else F.pad(is_text, (0, image.shape[1]), value=True)[:, None, None]
        for block in self.double_stream_layers:
            text, image = block(text, image, time, rotation, mask)
        x = torch.cat([text, image], dim=1)
        for block in self.single_stream_layers:
            x = block(x, time, rotation, mask)
        scale = self.norm_out["linear_1"](F.silu(time))[:, None]
        patches = self.norm_out["linear_2"](F.layer_norm(x[:, -count:], x.shape[2:], eps=1e-6) * (1 + scale))
        side = self.config.patch_size
        grid = patches.view(len(x), latents.shape[2] // side, latents.shape[3] // side, side, side, -1)
        return grid.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)

    def _patches(self, latents: Tensor) -> Tensor:
        """A patch's channels come last."""
        side = self.config.patch_size
        grid = latents.unflatten(3, (-1, side)).unflatten(2, (-1, side))
        return grid.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)

    def _rotations(self, text: Tensor, is_text: Tensor | None, images: list[Tensor]) -> list[Tensor]:
        """Of the text and of each image. A token's place has three axes: its turn in the sequence, row and column."""
        rows, length, device = len(text), text.shape[1], text.device
        places = [torch.arange(length, device=device)[None, :, None].expand(rows, -1, 3)]
        turn = torch.full((rows,), length, device=device) if is_text is None else is_text.sum(1)
        for image in images:
            sides = [side // self.config.patch_size for side in image.shape[2:]]
            grid = torch.cartesian_prod(*(torch.arange(side, device=device) for side in (1, *sides)))
            places.append(grid + F.pad(turn[:, None, None], (0, 2)))
            turn = turn + max(sides)
        return [self._rotation(own) for own in places]

    def _rotation(self, places: Tensor) -> Tensor:
        angles = []
        for axis, width in enumerate(self.config.axes_dim_rope):
            exponents = torch.arange(0, width, 2, dtype=torch.float64, device=places.device) / width
            angles.append(places[..., axis, None] / ROTARY_BASE**exponents)
        joined = torch.cat(angles, dim=2)
        return torch.stack([joined.cos(), joined.sin()], dim=3).float()[:, :, None]


def _feed_forward(config: Any) -> nn.Module:
    return LuminaFeedForward(config.hidden_size, 4 * config.hidden_size, config.multiple_of, config.ffn_dim_multiplier)


def _rotated(heads: Tensor, rotation: Tensor) -> Tensor:
    (first, second), (cos, sin) = heads.float().unflatten(3, (-1, 2)).unbind(4), rotation.unbind(4)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], dim=4).flatten(3).to(heads.dtype)
