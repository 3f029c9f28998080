"""A text file's lines."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from omni_rollout.base.errors import InputError

_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
_UNDECODED = re.compile("[\udc80-\udcff]")
_STRAYS = {"\0": "a NUL character", "\x1a": "a Ctrl-Z character"}


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None


def read_lines(stream: io.BufferedReader, encoding: str, remedy: str) -> Iterator[str]:
    """Each ends in a newline, whatever ended it in the file. A byte-order mark says the encoding, if there is one."""
    marked = json.detect_encoding(stream.peek(4))
    encoding = marked if marked in _MARKED_ENCODINGS else encoding
    try:
        # Bad bytes are let through, so that the error can name their line.
        for number, line in enumerate(io.TextIOWrapper(stream, encoding, "surrogateescape"), 1):
            if _UNDECODED.search(line):
                raise InputError(f"line {number} is not valid {encoding}; {remedy}")
            for character, name in _STRAYS.items():
                if character in line:
                    raise InputError(f"line {number} holds {name}, so this is not {encoding} text; {remedy}")
            if line.startswith("\ufeff"):
                raise InputError(f"line {number} begins with a byte-order mark, as where files were joined; remove it")
            yield line.removesuffix("\n") + "\n"
    except UnicodeDecodeError:
        raise InputError(f"is not valid {encoding}; {remedy}") from None
    except (LookupError, UnicodeError) as error:
        raise InputError(f"cannot be read with --encoding {encoding}: {error}") from None
