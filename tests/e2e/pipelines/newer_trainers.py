"""What verl-omni 0.3's trainers compute from an output's fields, in float64 and with no code of the product's."""

import math

import torch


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

    def streams(joint):
        video, audio = joint[0].tensor_split([rows * 96])
        return video.view(rows, 96), audio.view(int(fields["h3_audio_rows"]), 32)

    for index, step in enumerate(fields["h3_step_indices"].tolist()):
        (video, audio), ends = streams(fields["all_latents"][index]), streams(fields["all_next_latents"][index])
        times = fields["all_timesteps"][index].repeat(length)
        times[fields["h3_audio_indices"]] = fields["h3_audio_timesteps"][index]
        times[fields["h3_video_indices"][~is_sampled]] = 0.999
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
        yield (seen + cps_log_prob(audio, -of_audio, ends[1], *sigmas[1], level)) / 2
