"""`report.html`: a rollout folder as one page that needs nothing else."""

import base64
import io
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from omni_rollout.files.codec import Unpacker
from omni_rollout.files.folder import group_path, load_rollouts
from omni_rollout.files.group import open_group

REPORT = "report.html"
SAMPLES_PER_PAGE = 96
# (up to this many samples, a thumbnail's longer side, a video thumbnail's frames): these bound the page's size.
_THUMBNAILS = ((256, 384, 32), (2000, 224, 8), (math.inf, 128, 1))
_STEPS_SHOWN = 64
MOVIE_BYTES = 2**26
"""Each sample has an equal share of this for its movie or its prompt's clips. A larger one is played from its file."""


@dataclass
class _Totals:
    kinds: Counter[str] = field(default_factory=Counter)
    versions: set[int] = field(default_factory=set)
    gap: float | None = None
    gap_index: int | None = None
    checked: int = 0
    causes: Counter[str] = field(default_factory=Counter)


def write_report(path: str | Path) -> Path:
    """Holds one group at a time, and of its tensors only the log-probs and timesteps."""
    rollouts = load_rollouts(path)
    folders = [group_path(rollouts.path, index) for index in rollouts.indices]
    totals = _count(folders)
    side, frames = next((side, frames) for most, side, frames in _THUMBNAILS if totals.kinds.total() <= most)
    return write_page(
        "report.html.jinja",
        rollouts.path / REPORT,
        run=dict(_flatten(rollouts.run)),
        model=_model_name(rollouts.run),
        totals=totals,
        group_count=len(folders),
        samples_per_page=SAMPLES_PER_PAGE,
        groups=(_group_view(folder, side, frames, MOVIE_BYTES // totals.kinds.total()) for folder in folders),
    )


def write_page(template: str, path: Path, **values: Any) -> Path:
    """Whole or not at all."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["gap"] = lambda gap: "0" if gap == 0 else f"{gap:.1e}"
    page = environment.get_template(template).stream(**values)
    unfinished = path.with_name(f".{path.name}.part")
    try:
        with unfinished.open("wb") as file:
            page.dump(file, "utf-8", errors="backslashreplace")
        return unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _count(folders: Iterable[Path]) -> _Totals:
    totals = _Totals()
    for folder in folders:
        with open_group(folder) as (record, unpacker):
            totals.kinds.update(sample["kind"] for sample in record["samples"])
            versions = (sample["extra_fields"].get("policy_version") for sample in record["samples"])
            totals.versions.update(version for version in versions if version is not None)
            checks = unpacker.decode(record.get("checks")) or []
            totals.checked += len(checks)
            totals.causes.update(check["cause"] for check in checks if check["cause"])
            gap = _largest(gap for gaps in unpacker.decode(record["gaps"]) or [] for gap in gaps)
            if gap is not None and (totals.gap is None or gap > totals.gap):
                totals.gap, totals.gap_index = gap, record["index"]
    return totals


def _group_view(folder: Path, side: int, frames: int, movie_bytes: int) -> dict[str, Any]:
    with open_group(folder) as (record, unpacker):

        def href(name: str) -> str:
            return f"{folder.parent.name}/{folder.name}/{name}"

        def picture(name: str, most_frames: int = frames) -> dict[str, Any]:
            return {"href": href(name), **thumbnail(unpacker.image(name), side, most_frames)}

        def playable(name: str, kind: str, room: int = movie_bytes) -> str:
            data = unpacker.file(name)
            return href(name) if len(data) > room else f"data:{kind};base64,{base64.b64encode(data).decode()}"

        gaps = unpacker.decode(record["gaps"]) or [[] for _ in record["samples"]]
        samples = [_sample_view(*pair, unpacker) for pair in zip(record["samples"], gaps, strict=True)]
        first = samples[0]["settings"]
        shared = {key: first[key] for key in first if all(view["settings"].get(key) == first[key] for view in samples)}
        checks = unpacker.decode(record.get("checks")) or [None] * len(samples)
        for view, sample, check in zip(samples, record["samples"], checks, strict=True):
            view["check"] = check
            view["movie"] = sample.get("movie") and playable(sample["movie"], "video/mp4")
            view["picture"] = sample["picture"] and picture(sample["picture"], 1 if view["movie"] else frames)
            view["settings"] = {key: text for key, text in view["settings"].items() if key not in shared}
        row, clips = record["row"], [name for name in record["sha256"] if name.startswith("clip-")]
        return {
            "index": record["index"],
            "prompt": row["prompt"],
            "negative_prompt": row["negative_prompt"],
            "messages": unpacker.decode(row["messages"]),
            "extra": dict(_flatten(unpacker.decode(row["extra"]))),
            "inputs": [picture(name) for name in record["sha256"] if name.startswith("input-")],
            "clips": [playable(name, "audio/flac", movie_bytes * len(samples) // len(clips)) for name in clips],
            "settings": shared,
            "samples": samples,
            "gap": _largest(gap for own in gaps for gap in own),
        }


def _sample_view(sample: Mapping[str, Any], gaps: list[float], unpacker: Unpacker) -> dict[str, Any]:
    fields = sample["extra_fields"]
    log_probs = _numbers(unpacker.decode(sample["log_probs"]))
    tokens = sample["output"] if sample["kind"] == "tokens" else None
    labels = tokens or _numbers(unpacker.decode(fields.get("all_timesteps")))
    columns: list[list[Any]] = [[f"{label:.{0 if tokens else 1}f}" for label in labels[:_STEPS_SHOWN]], log_probs, gaps]
    count = max(len(log_probs), len(gaps))
    return {
        "kind": sample["kind"],
        "text": fields.get("text", " ".join(map(str, tokens))) if tokens is not None else None,
        "token_count": None if tokens is None else len(tokens),
        "version": fields.get("policy_version"),
        "settings": dict(_flatten(unpacker.decode(sample["settings"]))),
        "log_prob": sum(log_probs) / len(log_probs) if log_probs else None,
        "gap": _largest(gaps),
        "steps": [
            [column[step] if step < len(column) else None for column in columns]
            for step in range(min(count, _STEPS_SHOWN))
        ],
        "step_count": count,
    }


def thumbnail(image: Image.Image, side: int, most_frames: int) -> dict[str, Any]:
    count = getattr(image, "n_frames", 1)
    stride = math.ceil(count / most_frames)
    frames, durations = [], []
    for number in range(0, count, stride):
        image.seek(number)
        frame = image.convert("RGB")
        frame.thumbnail((side, side))
        frames.append(frame)
        durations.append(image.info.get("duration", 0) * stride)
    data = io.BytesIO()
    animation = {"save_all": True, "append_images": frames[1:], "duration": durations} if len(frames) > 1 else {}
    frames[0].save(data, "webp", quality=80, method=2, **animation)
    source = "data:image/webp;base64," + base64.b64encode(data.getvalue()).decode()
    return {"src": source, "width": image.width, "height": image.height}


def _numbers(values: Any) -> list[float]:
    return values.flatten().tolist() if hasattr(values, "flatten") else values or []


def _largest(gaps: Iterable[float]) -> float | None:
    """NaN is the worst of gaps, and `max` would hide it."""
    return max((math.inf if math.isnan(gap) else abs(gap) for gap in gaps), default=None)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted keys, and values as text: a browser would round a 64-bit seed that came as a number."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            yield f"{prefix}{key}", text


def _model_name(run: Mapping[str, Any]) -> str | None:
    model = run.get("model")
    return model.get("path") if isinstance(model, Mapping) else model
