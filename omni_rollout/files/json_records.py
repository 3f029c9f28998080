"""Records from JSON and JSON Lines.

One scanner reads both, since files are often named for the other. It is built on the standard decoder because
streaming parsers refuse the NaN that Python and pandas write, and give no line numbers.
"""

import json
from collections.abc import Iterator
from typing import Any

from omni_rollout.base.errors import InputError
from omni_rollout.files.columns import PROMPT_NAMES, WrittenFloat, fold, prompt_names
from omni_rollout.files.rows import PromptOptions, Record
from omni_rollout.files.text import MAX_RECORD_CHARS

_LONGEST_TOKEN = 32
"""A value that ends or fails this near the end of the buffer may only have been cut short."""


def json_records(pieces: Iterator[str], options: PromptOptions) -> Iterator[Record]:
    scanner = _Scanner(_without_comments(pieces))
    first = True
    while mark := scanner.peek():
        if mark == "[":
            yield from _array(scanner)
        else:
            place, value = scanner.value()
            if first and isinstance(value, dict) and not scanner.peek():
                yield from _unwrap(place, value, options)
            else:
                yield place, value
        scanner.skip(",")
        first = False


def _without_comments(pieces: Iterator[str]) -> Iterator[str]:
    """Whole-line comments only: no JSON string spans lines, so these are never part of one."""
    line_start = True
    for piece in pieces:
        yield "\n" if line_start and piece.lstrip().startswith(("//", "#")) else piece
        line_start = piece.endswith("\n")


def _array(scanner: "_Scanner") -> Iterator[Record]:
    scanner.skip("[")
    number = 0
    while not scanner.skip("]"):
        number += 1
        place, value = scanner.value()
        yield f"{place} (item {number})", value
        if not scanner.skip(",") and scanner.peek() != "]":
            raise InputError(f"line {scanner.line} is not valid JSON: expected ',' or ']' after item {number}")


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


class _Scanner:
    """JSON values one at a time, holding little more than the current one."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.line = 1
        self._pieces = pieces
        self._buffer = ""
        self._at = 0
        self._decoder = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_refuse_repeats)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while self._at < len(self._buffer) or self._read_more():
            if not self._buffer[self._at].isspace():
                return self._buffer[self._at]
            self._advance(self._at + 1)
        return ""

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Record:
        self.peek()
        place = f"line {self.line}"
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if cut_short and self._read_more():
                    continue
                within = "" if line == self.line else f", in the value that starts on {place}"
                rest = self._buffer[error.pos : error.pos + 20].partition("\n")[0]
                cause = f"{error.msg.removesuffix(' at')} at {repr(rest) if rest else 'its end'}"
                raise InputError(f"line {line} is not valid JSON: {cause}{within}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{place} is not valid JSON: {error}") from None
            if not (self._near_end(end) and self._read_more()):
                self._advance(end)
                return place, value

    def _near_end(self, position: int) -> bool:
        return position > len(self._buffer) - _LONGEST_TOKEN

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least double what is left, so that a long value is parsed only a few times."""
        left = self._buffer[self._at :]
        if len(left) > MAX_RECORD_CHARS:
            raise InputError(
                f"the value on line {self.line} passes the limit of {MAX_RECORD_CHARS:,} characters; use JSON Lines"
            )
        added, size = [], 0
        for piece in self._pieces:
            added.append(piece)
            size += len(piece)
            if size > max(len(left), 1 << 14):
                break
        if size:
            self._buffer, self._at = left + "".join(added), 0
        return size > 0
