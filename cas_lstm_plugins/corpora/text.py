"""The one reader of text files. Every command gets its lines here."""

import bz2
import codecs
import contextlib
import gzip
import logging
import lzma
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

STDIN = Path("-")
NO_BREAK_SPACES = "\u00a0\u2007\u202f"  # they belong to their word
MAX_LINE_BYTES = 1_000_000
_CHUNK = 1 << 16
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
}
_BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def read_chunks(path: Path) -> Iterator[bytes]:
    """The file's bytes, uncompressed, as they become available."""
    name = name_of(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            stream: Any = file
            head = stream.peek(16) if hasattr(stream, "peek") else b""
            if head.startswith(b"PK\x03\x04"):
                raise UserError(f"{name} is a zip archive or an office document. Extract it, or save it as plain text.")
            for magic, decompress in _COMPRESSIONS.items():
                if re.match(magic, head):
                    stream = decompress(stream)
            while chunk := stream.read1(_CHUNK):
                yield chunk
    except FileNotFoundError:
        raise UserError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise UserError(f"{name} is a folder. Name a text file.") from None
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
        raise UserError(f"{name} is a compressed file that is damaged or cut short. Copy it again.") from None
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror or error}. Check the file.") from None


def _codec(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, UnicodeError):
        raise UserError(f"Unknown encoding '{encoding}'. Common ones: utf-8, cp1252, latin-1, utf-16-le.") from None
    return codecs.lookup(encoding).name


def _is_multibyte_utf8(data: bytes) -> bool:
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(data).isascii()
    except UnicodeDecodeError:
        return False


def _texts(path: Path, encoding: str) -> Iterator[str]:
    """Decoded chunks. At a bad byte, yields the text before it and then raises `UnicodeDecodeError`."""
    encoding, chunks, chunk = _codec(encoding), read_chunks(path), b""
    for more in chunks:
        chunk += more
        if not any(mark.startswith(chunk) for mark in _BYTE_ORDER_MARKS):
            break
    mark = next((mark for mark in _BYTE_ORDER_MARKS if chunk.startswith(mark)), b"")
    encoding = _BYTE_ORDER_MARKS.get(mark, encoding)
    if not encoding.startswith(("utf-16", "utf-32")) and chunk.count(0) > len(chunk) / 10:
        raise UserError(
            f"{name_of(path)} is full of zero bytes, so it is not {encoding} text. "
            "If it is UTF-16 with no byte-order mark, pass --encoding utf-16-le."
        )
    if not encoding.startswith("utf") and _is_multibyte_utf8(chunk):
        logger.warning("%s looks like UTF-8, but is read as %s: accents may come out wrong.", name_of(path), encoding)
    decoder, chunk = codecs.getincrementaldecoder(encoding)(), chunk[len(mark) :]
    while True:
        try:
            yield decoder.decode(chunk)
            if not (chunk := next(chunks, b"")):
                yield decoder.decode(b"", final=True)
                return
        except UnicodeDecodeError as error:
            yield error.object[: error.start].decode(encoding, errors="replace")
            error.encoding = encoding
            raise


class _Splitter:
    """Cuts text into lines at LF. Until one appears, the file may yet turn out to end its lines with CR."""

    def __init__(self, name: str) -> None:
        self.name, self.count, self.rest, self.ending = name, 0, "", ""

    def feed(self, text: str, final: bool = False) -> list[str]:
        self.rest += text
        if not self.ending and "\n" in self.rest:
            self.ending = "\n"
        elif not self.ending and "\r" in self.rest and (final or len(self.rest) > MAX_LINE_BYTES):
            self.ending = "\r"
        elif self.ending == "\r" and "\n" in text:
            raise UserError(
                f"{self.name} ends its first lines with CR and later ones with LF. Use one kind throughout."
            )
        *lines, self.rest = self.rest.split(self.ending or "\n")
        for number, line in enumerate([*lines, self.rest], self.count + 1):
            undecided = not self.ending and "\r" in line
            if len(line) > MAX_LINE_BYTES / 4 and not undecided and len(line.encode()) > MAX_LINE_BYTES:
                raise UserError(f"{self.name}, line {number}: longer than 1 MB. Put one sentence on each line.")
        if final and self.rest.strip(" "):  # spaces after the last line end are no line
            lines.append(self.rest)
        self.count += len(lines)
        return [unicodedata.normalize("NFC", line.rstrip("\r")) for line in lines]

    def current_line(self) -> int:
        return self.count + 1 + (0 if self.ending else self.rest.count("\r"))


def read_blocks(path: Path, encoding: str = "utf-8") -> Iterator[list[str]]:
    """The lines of a file, or of standard input for "-", in blocks of those that could be had without waiting.

    Lines are in NFC and have no line end. Compression is detected, and a byte-order mark overrides `encoding`.
    """
    splitter = _Splitter(name_of(path))
    try:
        for text in _texts(path, encoding):
            if lines := splitter.feed(text):
                yield lines
    except UnicodeError as error:
        raise UserError(
            f"{splitter.name}, line {splitter.current_line()}: not valid {getattr(error, 'encoding', encoding)}. "
            "Name the file's encoding with --encoding; Windows often writes cp1252."
        ) from None
    if lines := splitter.feed("", final=True):
        yield lines


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """`read_blocks`, a line at a time."""
    for block in read_blocks(path, encoding):
        yield from block


def read_byte_blocks(path: Path) -> Iterator[list[str]]:
    """`read_blocks` with every byte but LF kept as it is. Those that are not UTF-8 become surrogate escapes."""
    count, rest = 0, b""
    for chunk in read_chunks(path):
        *lines, rest = (rest + chunk).split(b"\n")
        if len(lines[0] if lines else rest) > MAX_LINE_BYTES:
            raise UserError(f"{name_of(path)}, line {count + 1}: longer than 1 MB. Put one sentence on each line.")
        count += len(lines)
        if lines:
            yield [line.decode(errors="surrogateescape") for line in lines]
    if rest:
        yield [rest.decode(errors="surrogateescape")]
