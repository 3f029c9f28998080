"""The flags of every command that reads a prompt file, one for each field of `PromptOptions`.

Give a parameter the field's name and default: None, but True for `header` and `quotes` and False for `skip_empty`.
"""

from typing import Annotated, Any

import typer

from omni_rollout.files.rows import PromptFormat


def _option(flags: str, help: str) -> Any:
    return typer.Option(flags, help=help, rich_help_panel="Reading the prompt file", show_default=False)


Column = Annotated[str | None, _option("--column", "The column or key that holds the prompt.")]
NegativeColumn = Annotated[str | None, _option("--negative-column", "The column of negative prompts, or '' for none.")]
ImageColumn = Annotated[str | None, _option("--image-column", "The column of input images, or '' for none.")]
Format = Annotated[PromptFormat | None, _option("--format", "The file's format, where its name misleads.")]
Encoding = Annotated[str | None, _option("--encoding", "The encoding, where it is not Unicode, such as cp1252.")]
Delimiter = Annotated[str | None, _option("--delimiter", "The character between a table's cells, or 'tab'.")]
Header = Annotated[bool, _option("--header/--no-header", "Without a header row, columns are named 1, 2, ...")]
Quotes = Annotated[bool, _option("--quotes/--no-quotes", "With --no-quotes, quotes in a table are part of the text.")]
SkipEmpty = Annotated[bool, _option("--skip-empty", "Leave out rows that have other values but no prompt.")]
