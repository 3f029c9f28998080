"""A text file's lines."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

import webencodings

from omni_rollout.base.errors import InputError

_LINE_END = re.compile(r"\r\n|\n|\r(?!$)")
_FENCE = re.compile(r"```\w*\s*")


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None


def read_lines(stream: io.BufferedReader, encoding: str, remedy: str) -> Iterator[str]:
    """Each ends in a newline, whatever ended it in the file."""
    number, fenced = 0, False
    try:
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
        for number, line in enumerate(_split(webencodings.iter_decode(stream, codec, "strict")[0]), 1):
            if "\0" in line:
                raise InputError(f"line {number} holds a NUL character, so this is not {encoding} text; {remedy}")
            # Joined files have a byte-order mark at each seam, and DOS tools end a file with Ctrl-Z.
            line = line.lstrip("\ufeff").removesuffix("\x1a")
            # Text copied from a chat comes inside a Markdown fence.
            if (number == 1 or fenced) and _FENCE.fullmatch(line):
                line, fenced = "", not fenced
            yield line + "\n"
    except UnicodeDecodeError as error:
        raise InputError(f"line {number + 1} is not valid {error.encoding}; {remedy}") from None
    except (LookupError, UnicodeError) as error:
        raise InputError(f"cannot be read with --encoding {encoding}: {error}") from None


def _split(pieces: Iterator[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *lines, rest = _LINE_END.split(rest + piece)
        yield from lines
    yield rest.removesuffix("\r")
