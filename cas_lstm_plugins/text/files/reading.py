"""The one reader of text files. Every command gets its lines here."""

import bz2
import codecs
import contextlib
import gzip
import itertools
import logging
import lzma
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PosixPath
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
PARQUET = "a Parquet table"
WORKBOOK = "an Excel workbook"
BINARY_TABLES = {PARQUET: rb"PAR1\x15", WORKBOOK: rb"(?s)PK\x03\x04.*?xl/(work|_rels|theme|shared|styles)"}
_CONTAINERS = {  # by their first bytes
    **{
        magic: f"{kind}, which has no lines. Read it as a table, by its columns"
        for kind, magic in BINARY_TABLES.items()
    },
    rb"PK\x03\x04": "a zip archive or an office document. Extract it, or save it as .xlsx or plain text",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive. Extract it with `tar -xf`, and name a file from it",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive. Extract it, and name a file from it",
    rb"Rar!\x1a\x07": "a RAR archive. Extract it, and name a file from it",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it with `unzstd`",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted office document. Save it as .xlsx, CSV or plain text",
}
_BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


class InMemory(PosixPath):
    """A caller's text, which goes wherever a path does. Like a pipe, it exists and is no file. See `in_memory`.

    Attributes:
        lines: The text in UTF-8, unless it has several columns.
        table: The same as JSON lines, if it has columns.
    """

    lines: bytes | None
    table: bytes | None

    @classmethod
    def holding(cls, name: str, lines: bytes | None, table: bytes | None = None) -> "InMemory":
        """Messages call it `<name>`."""
        path = cls(f"<{name}>")
        path.lines = lines
        path.table = table
        return path

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return True

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return False

    def chunks(self, tables: bool) -> Iterator[bytes]:
        """They begin with a byte-order mark, so that the encoding of the caller's files does not apply."""
        contents = self.table if tables and self.table is not None else self.lines
        if contents is None:
            raise UserError(f"{self} is a table, not running text. Give one column, or name it with --text-column.")
        yield codecs.BOM_UTF8 + contents[:_CHUNK]
        yield from (contents[start : start + _CHUNK] for start in range(_CHUNK, len(contents), _CHUNK))


def name_of(path: Path) -> str:
    """What messages call a path: "-" is standard input."""
    return "standard input" if path == STDIN else str(path)


def format_suffix(path: Path) -> str:
    """The ending that names a file's format, in lower case: ".csv" for "Reviews.CSV.gz"."""
    return Path(re.sub(r"\.(gz|xz|bz2)$", "", path.name.lower())).suffix


def composed(text: str) -> str:
    """`text` in NFC, in which an accented letter is one character however it was typed."""
    return unicodedata.normalize("NFC", text)


def _decompressed(file: Any) -> Any:
    head = file.peek(16) if hasattr(file, "peek") else b""
    for magic, open_compressed in _COMPRESSIONS.items():
        if re.match(magic, head):
            return open_compressed(file)
    return file


def _refuse_container(head: bytes, name: str) -> None:
    for magic, description in _CONTAINERS.items():
        if re.match(magic, head):
            raise UserError(f"{name} is {description}.")


def read_chunks(path: Path, tables: bool = False) -> Iterator[bytes]:
    """The bytes of a file, or of standard input for "-", as they become available.

    gzip, xz and bzip2 are undone. Containers are refused by name, apart from `BINARY_TABLES` if `tables`.
    """
    if isinstance(path, InMemory):
        yield from path.chunks(tables)
        return
    name = name_of(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            stream = _decompressed(file)
            chunk = stream.read1(_CHUNK)
            if not (tables and any(re.match(magic, chunk) for magic in BINARY_TABLES.values())):
                _refuse_container(chunk, name)
            while chunk:
                yield chunk
                chunk = stream.read1(_CHUNK)
    except FileNotFoundError:
        raise UserError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise UserError(f"{name} is a folder. Name a text file.") from None
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
        raise UserError(f"{name} is a compressed file that is damaged or cut short. Copy it again.") from None
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror or error}. Check the file.") from None


def peek_chunks(path: Path, tables: bool = False) -> tuple[bytes, Iterator[bytes]]:
    """A file's first chunk, and all of its chunks, that one included. A pipe cannot be opened twice."""
    chunks = read_chunks(path, tables)
    head = next(chunks, b"")
    return head, itertools.chain([head], chunks)


def codec_name(encoding: str) -> str:
    """Python's own name for the encoding that a user gave."""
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


def _check_encoding(head: bytes, encoding: str, name: str) -> None:
    if not encoding.startswith(("utf-16", "utf-32")) and head.count(0) > len(head) / 10:
        raise UserError(
            f"{name} is full of zero bytes, so it is not {encoding} text. "
            "If it is UTF-16 with no byte-order mark, pass --encoding utf-16-le."
        )
    if not encoding.startswith("utf") and _is_multibyte_utf8(head):
        logger.warning("%s looks like UTF-8, but is read as %s: accents may come out wrong.", name, encoding)


def _decode(chunks: Iterator[bytes], name: str, encoding: str) -> Iterator[str]:
    """Decoded chunks. At a bad byte, yields the text before it and then raises `UnicodeDecodeError`."""
    encoding = codec_name(encoding)
    head = b""
    for chunk in chunks:
        head += chunk
        if not any(mark.startswith(head) for mark in _BYTE_ORDER_MARKS):
            break
    mark = next((mark for mark in _BYTE_ORDER_MARKS if head.startswith(mark)), b"")
    encoding = _BYTE_ORDER_MARKS.get(mark, encoding)
    _check_encoding(head, encoding, name)
    try:
        yield from codecs.iterdecode(itertools.chain([head.removeprefix(mark)], chunks), encoding)
    except UnicodeDecodeError as error:
        yield error.object[: error.start].decode(encoding, errors="replace")
        error.encoding = encoding
        raise


def _line_too_long(name: str, number: int) -> UserError:
    return UserError(f"{name}, line {number}: longer than 1 MB. Put one sentence on each line.")


class _LineSplitter:
    """Cuts text into lines at LF. Until one appears, the file may yet turn out to end its lines with CR."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lines_done = 0
        self.unfinished = ""  # the text since the last line end
        self.line_end = ""  # empty until it is known

    def feed(self, text: str, final: bool = False) -> list[str]:
        """The lines that `text` completes."""
        self.unfinished += text
        self._find_line_end(text, final)
        *lines, self.unfinished = self.unfinished.split(self.line_end or "\n")
        for number, line in enumerate([*lines, self.unfinished], self.lines_done + 1):
            if len(line) > MAX_LINE_BYTES / 4 and self._is_too_long(line):  # a character has at most 4 bytes
                raise _line_too_long(self.name, number)
        if final and self.unfinished.strip(" "):  # spaces after the last line end are no line
            lines.append(self.unfinished)
        self.lines_done += len(lines)
        return [line.rstrip("\r") for line in lines]

    def current_line(self) -> int:
        """The number of the line that is being read."""
        lines_by_cr = 0 if self.line_end else self.unfinished.count("\r")
        return self.lines_done + lines_by_cr + 1

    def _find_line_end(self, text: str, final: bool) -> None:
        if self.line_end == "\r" and "\n" in text:
            raise UserError(
                f"{self.name} ends its first lines with CR and later ones with LF. Use one kind throughout."
            )
        if self.line_end:
            return
        if "\n" in text:
            self.line_end = "\n"
        elif "\r" in self.unfinished and (final or len(self.unfinished) > MAX_LINE_BYTES):
            self.line_end = "\r"

    def _is_too_long(self, line: str) -> bool:
        may_be_several = not self.line_end and "\r" in line
        return not may_be_several and len(line.encode()) > MAX_LINE_BYTES


def decode_blocks(chunks: Iterator[bytes], name: str, encoding: str = "utf-8") -> Iterator[list[str]]:
    """The lines in `chunks` with no line ends, in blocks of those that could be had without waiting.

    A byte-order mark overrides `encoding`. Accents stay as they were typed. `name` is for messages.
    """
    splitter = _LineSplitter(name)
    try:
        for text in _decode(chunks, name, encoding):
            if lines := splitter.feed(text):
                yield lines
    except UnicodeError as error:
        raise UserError(
            f"{name}, line {splitter.current_line()}: not valid {getattr(error, 'encoding', encoding)}. "
            "Name the file's encoding with --encoding; Windows often writes cp1252."
        ) from None
    if lines := splitter.feed("", final=True):
        yield lines


def read_blocks(path: Path, encoding: str = "utf-8", compose: bool = True) -> Iterator[list[str]]:
    """The lines of a file, or of standard input for "-", in blocks of those that could be had without waiting.

    Args:
        path: The file, which may be compressed.
        encoding: Its encoding, unless it has a byte-order mark.
        compose: Whether to put the lines in NFC.
    """
    for block in decode_blocks(read_chunks(path), name_of(path), encoding):
        yield list(map(composed, block)) if compose else block


def read_lines(path: Path, encoding: str = "utf-8", compose: bool = True) -> Iterator[str]:
    """`read_blocks`, a line at a time."""
    return itertools.chain.from_iterable(read_blocks(path, encoding, compose))


def peek_blocks(blocks: Iterable[list[str]]) -> tuple[list[str], Iterator[list[str]]]:
    """The lines up to the end of the first block that has any text, and all the blocks, those included."""
    blocks = iter(blocks)
    head: list[str] = []
    for block in blocks:
        head += block
        if any(map(str.strip, block)):
            break
    return head, itertools.chain([head] if head else [], blocks)


def read_byte_blocks(path: Path) -> Iterator[list[str]]:
    """`read_blocks` with every byte but LF kept as it is. Those that are not UTF-8 become surrogate escapes."""
    lines_done = 0
    unfinished = b""
    head, chunks = peek_chunks(path)
    if isinstance(path, InMemory):
        chunks = itertools.chain([head.removeprefix(codecs.BOM_UTF8)], itertools.islice(chunks, 1, None))
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        if len(lines[0] if lines else unfinished) > MAX_LINE_BYTES:
            raise _line_too_long(name_of(path), lines_done + 1)
        lines_done += len(lines)
        if lines:
            yield [line.decode(errors="surrogateescape") for line in lines]
    if unfinished:
        yield [unfinished.decode(errors="surrogateescape")]
