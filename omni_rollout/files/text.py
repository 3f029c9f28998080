"""A text file's lines."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from omni_rollout.base.errors import InputError

_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_FENCE = re.compile(r"```\w*\s*")


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None


def read_lines(stream: io.BufferedReader, encoding: str, remedy: str) -> Iterator[str]:
    """Each ends in a newline, whatever ended it in the file. A byte-order mark says the encoding, if there is one."""
    encoding = next((name for marks, name in _MARKS.items() if stream.peek(4).startswith(marks)), encoding)
    fenced = False
    try:
        # Bad bytes are let through, so that the error can name their line.
        for number, line in enumerate(io.TextIOWrapper(stream, encoding, "surrogateescape"), 1):
            if _UNDECODED.search(line):
                raise InputError(f"line {number} is not valid {encoding}; {remedy}")
            if "\0" in line:
                raise InputError(f"line {number} holds a NUL character, so this is not {encoding} text; {remedy}")
            # Joined files have a byte-order mark at each seam, and DOS tools end a file with Ctrl-Z.
            line = line.removesuffix("\n").lstrip("\ufeff").removesuffix("\x1a")
            # Text copied from a chat comes inside a Markdown fence.
            if (number == 1 or fenced) and _FENCE.fullmatch(line):
                line, fenced = "", not fenced
            yield line + "\n"
    except UnicodeDecodeError:
        raise InputError(f"is not valid {encoding}; {remedy}") from None
    except (LookupError, UnicodeError) as error:
        raise InputError(f"cannot be read with --encoding {encoding}: {error}") from None
