"""The flags of every command that reads a prompt file, one for each field of `PromptOptions`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_rollout.files.rows import PromptFormat, PromptOptions

FILE_HELP = "A text, CSV, TSV, JSON, JSON Lines or Parquet file."
FLAGS = {
    "column": (str | None, "--column", "The column or key that holds the prompt."),
    "negative_column": (str | None, "--negative-column", "The column of negative prompts, or '' for none."),
    "image_column": (str | None, "--image-column", "The column of input images, or '' for none."),
    "audio_column": (str | None, "--audio-column", "The column of sound files, or '' for none."),
    "video_column": (str | None, "--video-column", "The column of video files, or '' for none."),
    "image_folder": (Path | None, "--image-folder", "Where media paths start from, if not beside the file."),
    "format": (PromptFormat | None, "--format", "The file's format, where its name misleads."),
    "encoding": (str | None, "--encoding", "The encoding, where it is not UTF-8, such as cp1252."),
    "delimiter": (str | None, "--delimiter", "The character between a table's cells, or 'tab'."),
    "header": (bool, "--header/--no-header", "Without a header row, columns are named 1, 2, ..."),
    "quotes": (bool, "--quotes/--no-quotes", "With --no-quotes, quotes in a table are part of the text."),
    "skip_empty": (bool, "--skip-empty", "Leave out rows that have other values but no prompt."),
}


def with_prompt_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer these flags in the place of the command's `options` parameter."""

    def run(**given: Any) -> None:
        options = PromptOptions(**{name: given.pop(name) for name in FLAGS})
        command(**given, options=options)

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    parameters = [*own, *map(_parameter, FLAGS)]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run


def _parameter(name: str) -> inspect.Parameter:
    kind, flags, help = FLAGS[name]
    option = typer.Option(flags, help=help, rich_help_panel="Reading the prompt file", show_default=False)
    default = getattr(PromptOptions, name)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
