"""Each model's guided velocity in bfloat16, as a trainer computes it: diffusers' module, and none of our code.

FSDP casts every floating input to bfloat16, timesteps too.
"""

from types import SimpleNamespace

import torch
from diffusers import Flux2KleinPipeline

SCALE = 3.0


def plain_cfg(branch):
    conditional, negative = branch(""), branch("negative_")
    return negative + SCALE * (conditional - negative)


def qwen_image(modules, x, t, field):
    images = field("condition_image_latents")
    joined = x.bfloat16() if images is None else torch.cat([x.bfloat16(), images], 1)
    shapes = [[(1, 4, 6), *[(1, 4, 4)] * ((joined.shape[1] - 24) // 16)]] * len(x)

    def branch(side):
        text, mask = field(f"{side}prompt_embeds"), field(f"{side}prompt_embeds_mask").bool()
        return modules["transformer"](joined, text, mask, (t / 1000).bfloat16(), shapes).sample[:, :24]

    conditional, mixed = branch(""), plain_cfg(branch)
    return mixed * (conditional.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True))


def sd3(modules, x, t, field):
    def branch(side):
        texts = field(f"{side}prompt_embeds"), field(f"{side}pooled_prompt_embeds")
        return modules["transformer"](x.bfloat16(), *texts, t.bfloat16()).sample

    return plain_cfg(branch)


def flux(modules, x, t, field):
    def branch(side):
        texts = field(f"{side}prompt_embeds"), field(f"{side}pooled_prompt_embeds")
        ids = field("img_ids")[0].bfloat16(), field("txt_ids")[0].bfloat16()
        distilled = torch.full_like(t, 3.5).bfloat16()
        return modules["transformer"](x.bfloat16(), *texts, (t / 1000).bfloat16(), *ids, distilled).sample

    return plain_cfg(branch)


def flux2_klein(modules, x, t, field):
    own = Flux2KleinPipeline._prepare_latent_ids(torch.empty(1, 1, 4, 6))[0]
    ids = torch.cat([own, Flux2KleinPipeline._prepare_image_ids([torch.empty(1, 1, 3, 4)] * 2)[0]]).to(x.device)
    joined = torch.cat([x.bfloat16(), field("condition_image_latents")], 1)

    def branch(side):
        text_ids = Flux2KleinPipeline._prepare_text_ids(text := field(f"{side}prompt_embeds"))[0].to(x.device)
        return modules["transformer"](joined, text, (t / 1000).bfloat16(), ids, text_ids).sample[:, :24]

    return plain_cfg(branch)


def z_image(modules, x, t, field):
    def branch(side):
        inputs = (
            list(x.bfloat16().unsqueeze(2)),
            (1 - t.double() / 1000).bfloat16(),
            list(field(f"{side}prompt_embeds")),
        )
        return -torch.stack(modules["transformer"](*inputs).sample).squeeze(2)

    conditional, negative = branch(""), branch("negative_")
    return negative + (1 + SCALE) * (conditional - negative)


def wan(modules, x, t, field):
    boundary = 875 if field("condition_image_latents") is None else 900
    module = modules["transformer_2" if "transformer_2" in modules and t[0] < boundary else "transformer"]
    x, given, first = x.bfloat16(), field("condition_image_latents"), 0
    if given is not None and given.shape[1] == x.shape[1]:
        x, first = torch.cat([given.bfloat16(), x], 2), 1
        t = (t[:, None] * (torch.arange(x.shape[2], device=x.device) > 0)).repeat_interleave(2 * 3, dim=1)
    elif given is not None:
        x = torch.cat([x, given], 1)
    clip = None if field("image_embeds") is None else field("image_embeds")[:, 0]
    return plain_cfg(lambda side: module(x, t.bfloat16(), field(f"{side}prompt_embeds"), clip).sample[:, :, first:])


def ltx2(modules, x, t, field):
    given, times = field("condition_image_latents"), {"timestep": t.bfloat16(), "sigma": t.bfloat16()}
    if given is not None:
        x = torch.cat([given, x], 1)
        for_each_token = t[:, None] * (torch.arange(12, device=x.device) >= 6)
        times |= {"timestep": for_each_token.bfloat16(), "audio_timestep": t.bfloat16(), "use_cross_timestep": True}

    def branch(side):
        texts, mask = (field(f"{side}{x}prompt_embeds") for x in ("", "audio_")), field(f"{side}prompt_embeds_mask")
        sizes = {"num_frames": 2, "height": 2, "width": 3, "fps": 24.0, "audio_num_frames": 9, "return_dict": False}
        masks = {"encoder_attention_mask": mask, "audio_encoder_attention_mask": mask}
        streams = x[:, :12].bfloat16().contiguous(), x[:, 12:].bfloat16().contiguous()
        return torch.cat(modules["transformer"](*streams, *texts, **times, **masks, **sizes), 1)

    return plain_cfg(lambda side: branch(side).float())[:, 0 if given is None else 6 :]


def minimax_h3_layout(field, text):
    """diffusers' own, and the rows of any reference images."""
    from diffusers.modular_pipelines.minimax_h3 import before_denoise

    sizes = 7, 4, 6, 37, (1, 2, 2), 2, 2, 0
    if field("reference_shapes") is None:
        tags = torch.ones(len(text), dtype=torch.long)
        return before_denoise.MiniMaxH3PrepareLayoutStep.build_packed_sequence(tags, *sizes, ())[:5], text.new_zeros(
            0, 96
        )
    latents = [torch.empty(1, 24, *shape) for shape in field("reference_shapes")[0].tolist()]
    images = [SimpleNamespace(kind="image", has_audio=False)] * len(latents)
    build = before_denoise.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence
    return build(field("prompt_token_tags")[0].cpu(), images, latents, [], *sizes)[:5], field(
        "condition_image_latents"
    )[0]


def minimax_h3(modules, x, t, field):
    """Our latent holds the sound scaled onto the video's schedule: see docs/reference/video.md."""
    sigma, ratio, velocities = t[0] / 1000, 12 / 3, []
    scale = ratio - (ratio - 1) * sigma
    for row, text in zip(x, field("prompt_embeds"), strict=True):
        video, audio = row[: 42 * 96].view(1, 42, 96), row[42 * 96 :].view(1, 74, 32) / scale
        layout, given = minimax_h3_layout(field, text)
        names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
        named = {name: value.to(x.device) for name, value in zip(names, layout, strict=True)}
        times = torch.stack([1 - sigma, 1 - sigma / scale, sigma.new_tensor(0.999)]).bfloat16()
        clocks = (named["token_tags"] == 2).long()
        clocks[named["video_indices"][: len(given)]] = 2
        inputs = torch.cat([given[None].float(), video], 1).bfloat16(), audio.bfloat16(), text[None], times, clocks
        to_video, to_audio = (each.float() for each in modules["transformer"](*inputs, **named, return_dict=False))
        noise, data = audio - (1 - sigma / scale) * to_audio, audio + sigma / scale * to_audio
        velocities.append(torch.cat([-to_video[:, len(given) :].flatten(), (noise - ratio * data).flatten()]))
    return torch.stack(velocities)
