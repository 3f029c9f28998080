"""`omni-rollout prompts`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_rollout.cli.prompt_options import FILE_HELP, with_prompt_flags
from omni_rollout.files.prompts import PromptOptions, PromptRow, read_prompts


@with_prompt_flags
def prompts(
    file: Annotated[Path, typer.Argument(help=FILE_HELP)],
    *,
    options: PromptOptions,
) -> None:
    """Print what is read from a prompt file, as JSON Lines."""
    for row in read_prompts(file, options):
        # JSON Lines is UTF-8 whatever the locale.
        line = json.dumps(_printable(row), ensure_ascii=False) + "\n"
        sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def _printable(row: PromptRow) -> dict[str, Any]:
    files = {name: [_named(file) for file in getattr(row, name)] for name in ("images", "audios", "videos")}
    return {name: value for name, value in (vars(row) | files).items() if value not in (None, [], {})}


def _named(file: Path | bytes) -> str:
    return str(file) if isinstance(file, Path) else f"<{len(file)} bytes>"
