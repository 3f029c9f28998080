"""Bytes to text, however the file was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from omni_rollout.base.errors import InputError

MAX_RECORD_CHARS = 64_000_000
_PIECE_CHARS = 1 << 16
# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OFFICE_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf", b"%PDF-")
_FENCE = re.compile(r"```\w*\s*")
_UNDECODED = re.compile("[\udc80-\udcff]")


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None


def read_pieces(stream: io.BufferedReader, encoding: str | None, remedy: str) -> Iterator[str]:
    """The text line by line, with every line end as a newline. A very long line comes in several pieces."""
    head = stream.peek(1024)[:1024]
    if head.startswith(_OFFICE_SIGNATURES):
        raise InputError("is a spreadsheet, a document or an archive; save it as plain text or CSV")
    encoding = _choose_encoding(head, encoding)
    try:
        # Undecodable bytes are let through and found below, where their line is known.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a known text encoding") from None
    line, fenced = 1, False
    with text:
        try:
            while piece := text.readline(_PIECE_CHARS):
                if _UNDECODED.search(piece):
                    raise InputError(f"line {line} is not valid {encoding}; {remedy}")
                if "\0" in piece:
                    raise InputError(f"line {line} holds a NUL character, so this is not {encoding} text; {remedy}")
                # Joined files have a byte-order mark at each seam, and DOS tools end a file with Ctrl-Z.
                piece = piece.lstrip("\ufeff").removesuffix("\x1a")
                # Text copied from a chat comes inside a Markdown fence.
                if (line == 1 or fenced) and _FENCE.fullmatch(piece):
                    piece, fenced = "\n", not fenced
                line += piece.endswith("\n")
                yield piece
        except UnicodeError:
            raise InputError(f"is not valid {encoding}; {remedy}") from None


def whole_lines(pieces: Iterator[str], limit: int) -> Iterator[str]:
    line, number = "", 1
    for piece in pieces:
        line += piece
        if len(line) > limit:
            raise InputError(f"line {number} passes the limit of {limit:,} characters")
        if line.endswith("\n"):
            yield line
            line, number = "", number + 1
    if line:
        yield line


def _choose_encoding(head: bytes, given: str | None) -> str:
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if marked or given:
        return marked or str(given)
    # Without a mark, UTF-16 shows in the zero bytes of its ASCII characters.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
