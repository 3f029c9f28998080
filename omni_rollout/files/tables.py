"""Records from CSV and TSV."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal, NoReturn

from omni_rollout.base.errors import InputError
from omni_rollout.files.columns import fold, is_blank, no_prompt_column, prompt_names
from omni_rollout.files.rows import PromptOptions, Record

HEADER_SEARCH_LINES = 50
MAX_CELL_CHARS = 64_000_000
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"

# The limit is the process's, and a cell may embed an image.
csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))


def table_records(lines: Iterator[str], options: PromptOptions, usual_delimiter: str) -> Iterator[Record]:
    if not options.header:
        yield from _numbered_columns(_rows(lines, 0, _given_delimiter(options) or usual_delimiter, options), options)
        return
    head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if all(map(is_blank, head)) and all(map(is_blank, lines)):
        return
    start, delimiter = find_header(head, options) or _refuse_header(head, options)
    rows = _rows(itertools.chain(head[start:], lines), start, delimiter, options)
    header = [cell.strip() for cell in next(rows)[1]]
    names = _distinct(header, options)
    for place, cells in rows:
        if [cell.strip() for cell in cells] == header and sum(map(bool, header)) > 1:
            continue  # Joined exports repeat their header. A lone cell is a prompt, whatever it says.
        if delimiter == "|" and not "".join(cells).strip(":- "):
            continue  # The rule under a Markdown table's header.
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{place} has {len(cells)} cells and the header has {len(names)}; "
                f"put quotes around a cell that holds {delimiter!r}, or name the right --delimiter"
            )
        cells += [""] * (len(names) - len(cells))
        cut = zip(names, header, cells, strict=False)
        yield place, {name: cell.strip() or cell or None for name, title, cell in cut if title or cell.strip()}


def find_header(head: list[str], options: PromptOptions) -> tuple[int, str] | None:
    """The first line that names the prompt column, and the delimiter under which it does."""
    wanted, title = prompt_names(options), None
    for number, line in enumerate(head):
        splits = {each: [*map(fold, _split(line, each))] for each in _given_delimiter(options) or _DELIMITERS}
        if not (fitting := [each for each, cells in splits.items() if {*cells} & {*wanted}]):
            continue
        delimiter = max(fitting, key=lambda candidate: len(splits[candidate]))
        names = [*filter(None, splits[delimiter])]
        if wanted[0] not in names and _follows_a_row(head[:number], len(names), delimiter):
            continue
        if title and len(names) == 1 and not all(map(is_blank, head[title[0] + 1 : number])):
            break
        # Under a lone heading, a comma can only be part of the prompt.
        found = number, delimiter if len(splits[delimiter]) > 1 else _NO_DELIMITER
        if title or names != ["prompts"]:
            return found
        title = found  # "Prompts" alone is the header only if no other follows.
    return title


def _follows_a_row(above: list[str], width: int, delimiter: str) -> bool:
    """Below a row, a cell such as "text" is data. A title is narrower than its table, or set apart from it."""
    widths = [sum(not is_blank(cell) for cell in _split(line, delimiter)) for line in above]
    if width == 1 and above and widths[-1] and not above[-1].startswith(("#", "sep=")):
        return True
    return max(widths, default=0) >= max(width, 2)


def _given_delimiter(options: PromptOptions) -> str | None:
    delimiter = "\t" if options.delimiter in ("tab", "\\t") else options.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n '):
        raise InputError(f"--delimiter must be 'tab' or one character such as ';', not {delimiter!r}")
    return delimiter


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _refuse_header(head: list[str], options: PromptOptions) -> NoReturn:
    first = next((line for line in head if not is_blank(line)), "")
    widest = max((_split(first, delimiter) for delimiter in _given_delimiter(options) or _DELIMITERS), key=len)
    error = no_prompt_column(widest, options.column)
    raise InputError(f"{error} (without a header row pass --no-header, or --format text for one prompt a line)")


def _rows(
    lines: Iterable[str], skipped: int, delimiter: str, options: PromptOptions
) -> Iterator[tuple[str, list[str]]]:
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    # A lenient reader would drop stray quotes, or swallow the following rows, without a word.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting)
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error:
            raise InputError(
                f"{place} has a cell that opens with a quote and does not end with one; "
                "pass --no-quotes if quotes are part of the text"
            ) from None
        if cells is None:
            return
        if not all(is_blank(cell) for cell in cells):
            yield place, cells


def _distinct(header: list[str], options: PromptOptions) -> list[str]:
    names: list[str] = []
    for number, title in enumerate(header, 1):
        if title in names and fold(title) in prompt_names(options):
            raise InputError(f"has two columns named {title!r}; rename one")
        names.append(title if title and title not in names else f"{title or 'column'}_{number}")
    return names


def _numbered_columns(rows: Iterator[tuple[str, list[str]]], options: PromptOptions) -> Iterator[Record]:
    for place, cells in rows:
        if options.column is None and len(cells) > 1:
            raise InputError(f"{place} has {len(cells)} cells; give the prompt's number with --column, counting from 1")
        record = {str(number): cell.strip() or None for number, cell in enumerate(cells, 1)}
        yield place, record if options.column else cells[0]
