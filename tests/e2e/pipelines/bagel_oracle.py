"""BAGEL with none of our code: transformers' Qwen3 over one packed sequence, and vllm-omni's guidance and VAE."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file
from torch import nn


class ByToken(nn.Module):
    """Each of the image's tokens takes the second of two layers."""

    def __init__(self, layer, oracle):
        super().__init__()
        self.text, self.image, self.oracle = layer, copy.deepcopy(layer), oracle

    def forward(self, x):
        return torch.where(self.oracle.is_image.view(1, -1, *[1] * (x.ndim - 2)), self.image(x), self.text(x))


def attend_in_bfloat16(module, query, key, value, attention_mask, **_):
    heads = (x.bfloat16() for x in (query, key, value))
    attended = nn.functional.scaled_dot_product_attention(*heads, attention_mask, enable_gqa=True)
    return attended.transpose(1, 2).to(value.dtype), None


transformers.AttentionInterface.register("in_bfloat16", attend_in_bfloat16)


class BagelOracle:
    def __init__(self, folder, dtype=torch.float32):
        from vllm_omni.diffusion.models.bagel.autoencoder import AutoEncoder, AutoEncoderParams
        from vllm_omni.diffusion.models.bagel.bagel_transformer import Bagel, TimestepEmbedder

        self.config, self.weights = (
            json.loads((folder / "config.json").read_text()),
            load_file(folder / "ema.safetensors"),
        )
        self.tokenizer, self.combine = transformers.Qwen2Tokenizer.from_pretrained(folder), Bagel._combine_cfg
        sizes = self.config["llm_config"]
        width = sizes["hidden_size"] // sizes["num_attention_heads"]
        self.model = transformers.Qwen3Model(transformers.Qwen3Config(**sizes, head_dim=width, attention_bias=True))
        self.model.config._attn_implementation = "in_bfloat16"
        self.model.embed_tokens.load_state_dict(self.under("language_model.model.embed_tokens"))
        for name, layer in list(self.model.named_modules()):
            if name.endswith(("mlp", "norm")) or (".self_attn." in name and name.endswith("proj")):
                if name.endswith("o_proj"):
                    layer.bias = None
                self.model.set_submodule(name, both := ByToken(layer, self))
                both.text.load_state_dict(self.under(f"language_model.model.{name}"))
                both.image.load_state_dict(self.under(f"language_model.model.{name}_moe_gen"))
        self.clock = TimestepEmbedder(sizes["hidden_size"])
        self.clock.load_state_dict(self.under("time_embedder"))
        self.vae = AutoEncoder(AutoEncoderParams(256, 3, 8, 32, 3, [1, 2, 4, 4], 2, 16, 0.3611, 0.1159))
        self.vae.load_state_dict(load_file(folder / "ae.safetensors"))
        # The rotary table stays in float32, and FSDP casts the rest with the inputs.
        for parameter in (*self.model.parameters(), *self.clock.parameters()):
            parameter.data = parameter.data.to(dtype)
        self.clock.mlp.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        self.weights, self.dtype = {name: x.to(dtype) for name, x in self.weights.items()}, dtype

    def under(self, prefix):
        return {name[len(prefix) + 1 :]: x for name, x in self.weights.items() if name.startswith(f"{prefix}.")}

    def velocity(self, x, sigma, text, columns):
        ids = self.tokenizer.encode(f"<|im_start|>{text}<|im_end|>", add_special_tokens=False) if text else []
        marks = self.config["start_of_image_id"], self.config["end_of_image_id"]
        places = [i // columns * self.config["max_latent_size"] + i % columns for i in range(len(x))]
        time = self.clock(torch.tensor([sigma]).to(self.dtype))
        image = nn.functional.linear(x.to(self.dtype), **self.under("vae2llm")) + time
        image = image + self.weights["latent_pos_embed.pos_embed"][places]
        words = self.model.embed_tokens(torch.tensor([*ids, *marks]))
        packed = torch.cat([words[:-1], image, words[-1:]])
        index = torch.arange(len(packed))
        self.is_image, positions = (index > len(ids)) & (index < len(packed) - 1), index.clamp(max=len(ids))
        mask = {"full_attention": (positions[None] <= positions[:, None])[None, None]}
        states = self.model(
            inputs_embeds=packed[None], position_ids=positions[None], attention_mask=mask, use_cache=False
        )
        return nn.functional.linear(states.last_hidden_state[0, self.is_image], **self.under("llm2vae"))

    @torch.no_grad()
    def step(self, x, index, settings, prompt, negative):
        even = torch.linspace(1, 0, settings["num_inference_steps"])
        self.sigmas = 3 * even / (1 + 2 * even)
        self.timesteps, (sigma, next_sigma) = self.sigmas[:-1], self.sigmas[index : index + 2].tolist()
        velocity, (low, high) = self.velocity(x, sigma, prompt, settings["width"] // 16), settings["cfg_interval"]
        if low < sigma <= high:
            scales = (settings[f"cfg_{key}"] for key in ("text_scale", "img_scale", "renorm_type", "renorm_min"))
            velocity = self.combine(
                velocity, self.velocity(x, sigma, negative, settings["width"] // 16), velocity, *scales
            )
        return x - (sigma - next_sigma) * velocity

    @torch.no_grad()
    def run(self, settings, prompt, negative, images, x):
        for index in range(settings["num_inference_steps"] - 1):
            x = self.step(x, index, settings, prompt, negative)
        rows, columns = settings["height"] // 16, settings["width"] // 16
        grid = torch.einsum("hwpqc->chpwq", x.view(rows, columns, 2, 2, 16)).reshape(1, 16, 2 * rows, 2 * columns)
        return (self.vae.decode(grid) / 2 + 0.5).clamp(0, 1), None

    def follow(self, settings, prompt, negative, images, latents):
        ends = [self.step(x, index, settings, prompt, negative) for index, x in enumerate(latents[:-1])]
        return self.sigmas.tolist(), torch.stack(ends)
