"""One reader for every kind of prompt file."""

import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from omni_rollout.base.errors import InputError
from omni_rollout.files.columns import RowMaker
from omni_rollout.files.json_records import json_records
from omni_rollout.files.rows import PromptFormat, PromptOptions, PromptRow, Record
from omni_rollout.files.tables import find_header, table_records
from omni_rollout.files.text import open_bytes, read_lines

__all__ = ["PromptFormat", "PromptOptions", "PromptRow", "read_prompts"]

_SUFFIXES = {
    ".csv": PromptFormat.CSV,
    ".tsv": PromptFormat.TSV,
    ".tab": PromptFormat.TSV,
    ".json": PromptFormat.JSON,
    ".jsonl": PromptFormat.JSONL,
    ".ndjson": PromptFormat.JSONL,
    ".parquet": PromptFormat.PARQUET,
}
_OFFICE_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf", b"%PDF-")
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([{"]|$))')
_FENCE = re.compile(r"```\w*\s*")
_DEFAULTS = PromptOptions()


def read_prompts(path: str | Path, options: PromptOptions = _DEFAULTS) -> Iterator[PromptRow]:
    """The rows of a file, read as they are asked for. A fault raises `InputError` when its row is reached."""
    path = Path(path)
    folder = Path(options.image_folder or path.parent).expanduser().absolute()
    if options.image_folder and not folder.is_dir():
        raise InputError(f"there is no folder {str(folder)!r}", "--image-folder")
    maker = RowMaker(folder, options)
    count = 0
    try:
        with open_bytes(path) as stream:
            for place, record in _records(stream, path.suffix.lower(), options):
                try:
                    row = maker.make(record)
                except (InputError, RecursionError) as error:
                    raise InputError(f"{place}: {error}") from None
                if row is not None:
                    count += 1
                    yield row
        if not count:
            raise InputError("holds no prompts")
        maker.finish()
    except InputError as error:
        raise InputError(str(error), str(path)) from None


def _records(stream: io.BufferedReader, suffix: str, options: PromptOptions) -> Iterator[Record]:
    if options.format is not None and options.format not in list(PromptFormat):
        raise InputError(f"--format must be one of {', '.join(PromptFormat)}, not {options.format!r}")
    kind = options.format or _SUFFIXES.get(suffix)
    if kind == PromptFormat.PARQUET or (options.format is None and stream.peek(5).startswith(b"PAR1\x15")):
        return _parquet_records(stream)
    if stream.peek(5).startswith(_OFFICE_SIGNATURES):
        raise InputError("is a spreadsheet, a document or an archive; save it as plain text or CSV")
    remedy = "name its encoding, such as --encoding cp1252 (Western Windows), gb18030 or shift_jis, or save it as UTF-8"
    lines = _without_fence(read_lines(stream, options.encoding or "utf-8", remedy))
    if kind is None:
        head = list(itertools.islice(lines, 20))
        kind, lines = _guess_format(head, suffix, options), itertools.chain(head, lines)
    if kind == PromptFormat.TEXT:
        return ((f"line {number}", line.strip()) for number, line in enumerate(lines, 1))
    if kind in (PromptFormat.JSON, PromptFormat.JSONL):
        return json_records(lines, options)
    return table_records(lines, options, "\t" if kind == PromptFormat.TSV else ",")


def _without_fence(lines: Iterator[str]) -> Iterator[str]:
    """Prompts that were copied from a chat come inside a Markdown fence."""
    is_inside = False
    for number, line in enumerate(lines, 1):
        if (number == 1 or is_inside) and _FENCE.fullmatch(line):
            is_inside = not is_inside
            yield "\n"
        else:
            yield line


def _guess_format(head: list[str], suffix: str, options: PromptOptions) -> PromptFormat:
    """The format of a file whose name does not give it. A .txt is not taken for anything else on a hunch."""
    first = next((line for line in head if line.strip()), "")
    if _JSON_START.match(first):
        guess = PromptFormat.JSON
    elif options.column or options.delimiter or not options.header:
        return PromptFormat.CSV
    elif header := find_header([first], options):
        if header[1] == "\t":
            return PromptFormat.TSV  # Spreadsheets save tab-separated tables as .txt.
        guess = PromptFormat.CSV
    else:
        return PromptFormat.TEXT
    if suffix == ".txt":
        raise InputError(f"starts like {guess.name} ({first.strip()!r:.60}); pass --format {guess} or --format text")
    return guess


def _parquet_records(stream: io.BufferedReader) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Small batches and buffered reads, since rows may embed images.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        rows = (row for batch in file.iter_batches(batch_size=64, use_threads=False) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"is not a readable Parquet file: {error}") from None
