"""What verl-omni 0.3's trainers compute from an output's fields, in float64 and with no code of the product's."""

import json
import math

import torch

STREAMS = {"video": "img", "audio": "audio", "text": "text"}


def shifted(steps, shift):
    even = torch.linspace(1, 0, steps + 1, dtype=torch.float64).float()
    return shift * even / (1 + (shift - 1) * even)


def dance_log_prob(x, velocity, after, sigma, next_sigma, level):
    x, velocity, distance = x.double(), velocity.double(), sigma - next_sigma
    mean = x - distance * (velocity + level**2 / (2 * sigma) * (x + (1 - sigma) * velocity))
    return torch.distributions.Normal(mean, level * distance**0.5).log_prob(after.double()).mean().item()


def cps_log_prob(x, velocity, after, sigma, next_sigma, level):
    x, velocity = x.double(), velocity.double()
    kept = math.sqrt(next_sigma**2 - (next_sigma * math.sin(level * math.pi / 2)) ** 2)
    mean = (1 - next_sigma) * (x - sigma * velocity) + kept * (x + (1 - sigma) * velocity)
    return -(after - mean).square().mean().item()


@torch.no_grad()
def flux(transformer, fields, steps, level):
    """It finds a step by its timestep, in a table of its own."""
    sigmas = shifted(steps, 3.0)
    table = (sigmas * 1000).tolist()
    for x, after, timestep in zip(
        fields["all_latents"], fields["all_next_latents"], fields["all_timesteps"], strict=True
    ):
        [velocity] = transformer(
            hidden_states=x[None],
            timestep=timestep[None] / 1000,
            guidance=torch.ones(1),
            encoder_hidden_states=fields["prompt_embeds"][None],
            pooled_projections=fields["pooled_prompt_embeds"][None],
            txt_ids=fields["text_ids"],
            img_ids=fields["image_ids"],
        )[0]
        step = table.index(timestep.item())
        yield dance_log_prob(x, velocity, after, *sigmas[step : step + 2].tolist(), level)


@torch.no_grad()
def minimax_h3(transformer, fields, steps, level):
    length, rows, is_sampled = int(fields["h3_seq_len"]), int(fields["h3_video_rows"]), fields["h3_video_update_mask"]

    given_sound = len(fields.get("condition_audio_rows", ()))

    def streams(joint):
        video, audio = joint[0].tensor_split([rows * 96])
        return video.view(rows, 96), audio.view(int(fields["h3_audio_rows"]), 32)

    for index, step in enumerate(fields["h3_step_indices"].tolist()):
        (video, audio), ends = streams(fields["all_latents"][index]), streams(fields["all_next_latents"][index])
        times = fields["all_timesteps"][index].repeat(length)
        times[fields["h3_audio_indices"]] = fields["h3_audio_timesteps"][index]
        times[fields["h3_video_indices"][~is_sampled]] = 0.999
        times[fields["h3_audio_indices"][:given_sound]] = 1
        clocks, clock_of = times.unique(return_inverse=True)
        [of_video], [of_audio] = transformer(
            hidden_states=video[None],
            audio_hidden_states=audio[None],
            encoder_hidden_states=fields["prompt_embeds"][None],
            timestep=clocks,
            timestep_indices=clock_of,
            token_tags=fields["h3_token_tags"][:length],
            position_ids=fields["h3_position_ids"][:length],
            video_indices=fields["h3_video_indices"],
            audio_indices=fields["h3_audio_indices"],
            text_indices=fields["h3_text_indices"][: len(fields["prompt_embeds"])],
            return_dict=False,
        )
        sigmas = [shifted(steps, shift)[step : step + 2].tolist() for shift in (12.0, 3.0)]
        seen = cps_log_prob(video[is_sampled], -of_video[is_sampled], ends[0][is_sampled], *sigmas[0], level)
        heard = cps_log_prob(*(x[given_sound:] for x in (audio, -of_audio, ends[1])), *sigmas[1], level)
        yield (seen + heard) / 2


def listed_blocks(blocks):
    """Stands for the trainer's own function, which packs the descriptions of references into a tensor."""
    return torch.tensor(list(json.dumps(blocks).encode())), len(blocks)


def with_references_in_the_layout(fields):
    """The fields that `minimax_h3` reads, from those of Ref2VA, by vllm-omni's own layout."""
    from vllm_omni.diffusion.models.minimax_h3.packed_sequence import minimax_h3_packed_sequence_ref2va_blocks

    rows, audio_rows, *sizes = fields["latent_meta"].tolist()
    text, pictures, sounds = (
        len(fields["prompt_embeds"]),
        fields["condition_video_rows"],
        fields["condition_audio_rows"],
    )
    assert [len(pictures), len(sounds)] == [*fields["condition_video_row_count"], *fields["condition_audio_row_count"]]
    packed = minimax_h3_packed_sequence_ref2va_blocks(
        text_len=text,
        **dict(zip(("latent_t", "latent_h", "latent_w", "audio_t"), sizes, strict=True)),
        ref_blocks=json.loads(bytes(fields["ref_block_meta"].tolist())),
    )

    def joined(latents):
        video, audio = latents.tensor_split([rows * 96], dim=2)
        given = (x.flatten().expand(len(latents), 1, -1) for x in (pictures, sounds))
        return torch.cat([next(given), video, next(given), audio], dim=2)

    return fields | {
        "all_latents": joined(fields["all_latents"]),
        "all_next_latents": joined(fields["all_next_latents"]),
        "h3_seq_len": packed["cu_seqlens"][1],
        "h3_video_rows": len(pictures) + rows,
        "h3_audio_rows": len(sounds) + audio_rows,
        "h3_video_update_mask": torch.arange(len(pictures) + rows) >= len(pictures),
        "h3_token_tags": torch.cat([fields["prompt_token_tags"][:text], packed["token_tags"][text:]]),
        "h3_position_ids": packed["img_position_ids"],
        **{f"h3_{ours}_indices": packed[f"{theirs}_pos"].flatten() for ours, theirs in STREAMS.items()},
    }
