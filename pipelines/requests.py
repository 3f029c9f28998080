"""A request's prompts as a family will read them. The server and the replay check share this."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omni_rollout.api.request import Request
from omni_rollout.base.audio import open_audios
from omni_rollout.base.errors import InputError
from omni_rollout.base.media import read_images
from omni_rollout.base.token_ids import drop_masked, normalize_token_ids
from omni_rollout.base.video import check_total_pixels, open_videos
from omni_rollout.pipelines.family import MAIN, Family, Prompt
from omni_rollout.pipelines.guidance import GUIDANCE_KEYS
from omni_rollout.sampling.settings import SamplingSettings


def read_prompts(
    family: Family, request: Request, settings: SamplingSettings, stored: Mapping[str, Any] | None = None
) -> tuple[Prompt, Prompt | None]:
    """The prompt, and the negative prompt if guidance is on. `stored` are an earlier output's settings."""
    # Stored samples that lack this key were made without sound tracks, and without an empty negative prompt.
    is_older = stored is not None and "sigmas" not in stored
    request.refuse("mm_processor_kwargs", model=family.checkpoint.architecture)
    media = _read_media(family, request, settings, with_tracks=not is_older)
    ids = _named_ids(request.prompt_ids, request.extra_prompt_ids, "", request.prompt_mask)
    prompt = family.check_prompt(replace(media, ids=ids), settings)
    if family.guidance_scale(settings) <= 1 or not settings.makes_media:
        return prompt, None
    negative_ids = _named_ids(request.negative_prompt_ids, request.negative_extra_prompt_ids, "negative_")
    if not negative_ids and family.has_empty_negative and not is_older:
        empty = family.tokenize_negative("", media.images)
        negative_ids = _named_ids(empty[MAIN], empty.get("extra_prompt_ids"), "negative_")
    if not negative_ids:
        default = family.default_negative()
        return prompt, None if default is None else replace(default, images=media.images)
    return prompt, family.check_prompt(replace(media, ids=negative_ids), settings, "negative_")


def without_guidance(family: Family, settings: SamplingSettings) -> SamplingSettings:
    """The settings that say what is done for a request that has no negative prompt."""
    for key in GUIDANCE_KEYS:
        unguided = settings.model_copy(update={key: 1.0})
        if family.guidance_scale(unguided) <= 1:
            return unguided
    raise InputError(f"is needed for the guidance of {family.checkpoint.architecture}", "negative_prompt_ids")


def tokenize_prompts(
    family: Family, prompt: Any, negative_prompt: Any = None, image_data: Any = None
) -> dict[str, Any]:
    """The prompt arguments of `generate`, from text."""
    images = read_images(image_data)
    arguments: dict[str, Any] = {"image_data": images} if images else {}
    for prefix, text in (("", prompt), ("negative_", negative_prompt)):
        if prefix and text is None:
            continue
        if not isinstance(text, str):
            raise InputError(f"must be text, not {type(text).__name__}", f"{prefix}prompt")
        if not prefix and not text.strip():
            raise InputError("is empty", "prompt")
        tokenize = family.tokenize_negative if prefix else family.tokenize
        arguments |= {prefix + name: ids for name, ids in tokenize(text, images).items()}
    return arguments


def _read_media(family: Family, request: Request, settings: SamplingSettings, with_tracks: bool) -> Prompt:
    """A prompt with no ids yet. No more of a video is decoded than the sample is long."""
    images = read_images(request.image_data)
    if (rates := family.recording_rates()) is None:
        request.refuse("video_data", "audio_data", model=family.checkpoint.architecture)
        return Prompt({}, images)
    videos, clips = open_videos(request.video_data), open_audios(request.audio_data)
    for video in videos:
        video.seconds = min(video.seconds, settings.num_frames / rates[0])
        if not video.is_file and (given := (video.metadata or {}).get("fps", rates[0])) != rates[0]:
            raise InputError(f"has {given} frames a second: give {rates[0]}, or the video's file", video.field)
    check_total_pixels(videos, rates[0])
    tracks = {index: track for index, video in enumerate(videos) if with_tracks and (track := video.sound_track())}
    return Prompt(
        {},
        images,
        videos=[video.read(rates[0]) for video in videos],
        sounds=[clip.read_channels(rates[1]) for clip in clips],
        tracks={index: track.read_channels(rates[1]) for index, track in tracks.items()},
    )


def _named_ids(main: Any, extra: Any, prefix: str, mask: Any = None) -> dict[str, tuple[int, ...]]:
    if extra is not None and not isinstance(extra, Mapping):
        raise InputError(f"must be a mapping, not {type(extra).__name__}", f"{prefix}extra_prompt_ids")
    named = {
        name: normalize_token_ids(ids, f"{prefix}extra_prompt_ids[{name!r}]") for name, ids in (extra or {}).items()
    }
    if main is not None:
        named[MAIN] = drop_masked(normalize_token_ids(main, prefix + MAIN), mask)
    return {name: tuple(ids) for name, ids in named.items()}
