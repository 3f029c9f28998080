"""A token request's media."""

from typing import Any

from omni_rollout.api.request import Request
from omni_rollout.base.audio import read_audios
from omni_rollout.base.media import read_images
from omni_rollout.tokens.video import read_videos


def read_media(request: Request) -> dict[str, list[Any]]:
    """The items of each kind that it has."""
    media: dict[str, list[Any]] = {
        "image": read_images(request.image_data),
        "video": read_videos(request.video_data),
        "audio": read_audios(request.audio_data),
    }
    return {kind: items for kind, items in media.items() if items}
