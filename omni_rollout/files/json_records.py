"""Records from JSON and JSON Lines, which are read alike, since files are often named for the other.

Streaming parsers refuse the NaN that Python and pandas write, so the standard decoder takes one value at a time.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from omni_rollout.base.errors import InputError
from omni_rollout.files.columns import PROMPT_NAMES, WrittenFloat, fold, prompt_names
from omni_rollout.files.rows import PromptOptions, Record

_NEXT_VALUE = re.compile(r"[^\s,]")


def json_records(lines: Iterator[str], options: PromptOptions) -> Iterator[Record]:
    records = _values(lines)
    head = list(itertools.islice(records, 2))
    if len(head) == 1 and isinstance(head[0][1], dict) and "item" not in head[0][0]:
        return _unwrap(*head[0], options)
    return itertools.chain(head, records)


def _values(lines: Iterator[str]) -> Iterator[Record]:
    """The values at the top of the file, with a list's items in the place of the list."""
    decoder = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_refuse_repeats)
    text, start, end, line, item = "", 0, 0, 1, 0
    while (found := _NEXT_VALUE.search(text, end)) or (more := next(lines, "")):
        if found is None:
            line, text, start, end = line + text.count("\n", start), more, 0, 0
            continue
        line, start = line + text.count("\n", start, found.start()), found.start()
        if found[0] == ("]" if item else "["):
            end, item = start + 1, 0 if item else 1
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # Twice as many lines each time, so that a long value is parsed only a few times.
            if error.pos == len(text) and (more := "".join(itertools.islice(lines, text.count("\n", start)))):
                text, start, end = text[start:] + more, 0, 0
                continue
            line += text.count("\n", start, error.pos)
            cause = f"{error.msg.removesuffix(' at')} at {text[error.pos : error.pos + 20].strip() or 'its end'!r}"
            raise InputError(f"line {line} is not valid JSON: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {line} is not valid JSON: {error}") from None
        yield f"line {line} (item {item})" if item else f"line {line}", value
        item += bool(item)
    if item:
        raise InputError(f"is not valid JSON: it ends after item {item - 1}, without a closing ']'")


def _unwrap(place: str, document: dict[str, Any], options: PromptOptions) -> Iterator[Record]:
    """A file's only object may be one record, or hold the records in a list, by id, or column by column."""
    wanted = prompt_names(options)

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and any(fold(key) in wanted for key in value)

    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    holders = [key for key, items in lists.items() if any(map(is_record, items))]
    named = [document[key] for key in document if fold(key) in wanted]
    if len(holders) > 1 and not named:
        raise InputError(f"has prompts under both {holders[0]!r} and {holders[1]!r}; keep one list in a file")
    if holders and (not named or named == [document[holders[0]]]):
        yield from ((f"item {n} of {holders[0]!r}", item) for n, item in enumerate(lists[holders[0]], 1))
    elif named and isinstance(named[0], list) and all(isinstance(item, str) for item in named[0]):
        columns = {key: items for key, items in lists.items() if len(items) == len(named[0])}
        for n in range(len(named[0])):
            yield f"item {n + 1}", document | {key: items[n] for key, items in columns.items()}
    elif named and all(isinstance(item, dict) and item.keys() == named[0].keys() for item in document.values()):
        yield from ((f"item {n!r}", {key: items[n] for key, items in document.items()}) for n in named[0])
    elif document and all(map(is_record, document.values())):
        yield from ((f"item {key!r}", {"key": key} | item) for key, item in document.items())
    else:
        yield place, document


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if fold(key) in PROMPT_NAMES and record[key] != value:
                raise ValueError(f"the key {key!r} appears twice")
    return record
