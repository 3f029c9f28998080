"""`omni-rollout prompts`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_rollout.cli import prompt_options as flags
from omni_rollout.files.prompts import PromptOptions, PromptRow, read_prompts


def prompts(
    file: Annotated[Path, typer.Argument(help="A text, CSV, TSV, JSON, JSON Lines or Parquet file.")],
    column: flags.Column = None,
    negative_column: flags.NegativeColumn = None,
    image_column: flags.ImageColumn = None,
    format: flags.Format = None,
    encoding: flags.Encoding = None,
    delimiter: flags.Delimiter = None,
    header: flags.Header = True,
    quotes: flags.Quotes = True,
    skip_empty: flags.SkipEmpty = False,
) -> None:
    """Print what is read from a prompt file, as JSON Lines."""
    options = PromptOptions(
        column, negative_column, image_column, format, encoding, delimiter, header, quotes, skip_empty
    )
    for row in read_prompts(file, options):
        # JSON Lines is UTF-8 whatever the locale.
        line = json.dumps(_printable(row), ensure_ascii=False) + "\n"
        sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def _printable(row: PromptRow) -> dict[str, Any]:
    images = [str(image) if isinstance(image, Path) else f"<{len(image)} bytes>" for image in row.images]
    return {name: value for name, value in (vars(row) | {"images": images}).items() if value not in (None, [], {})}
