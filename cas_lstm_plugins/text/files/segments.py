"""Running text, one segment a line: from plain lines, from WMT's or IWSLT's markup, or from a table's column."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.lines import chunks
from cas_lstm_plugins.text.files.markup import has_markup, without_markup
from cas_lstm_plugins.text.files.reading import (
    BINARY_TABLES,
    NO_BREAK_SPACES,
    STDIN,
    InMemory,
    composed,
    decode_blocks,
    format_suffix,
    name_of,
    peek_blocks,
    peek_chunks,
)
from cas_lstm_plugins.text.tables.opening import FORMATS_OF_BYTES, format_of, name_counter, open_table, table_kind
from cas_lstm_plugins.text.tables.table import Table, unless_missing

logger = logging.getLogger(__name__)

_NO_BREAK = re.compile(f"[{NO_BREAK_SPACES}]")
_DOCUMENTS = (".md", ".markdown", ".srt", ".vtt")  # running text, even where they begin with a table or a tag


@dataclass(frozen=True)
class TextLayout:
    """Where a file has its running text. By default that is every line, and a table is refused.

    Attributes:
        column: The table's column to read, by name, language code or number from 1.
        plain: Take every line as text, whatever the file looks like.
        reference_column: For pairs, the column of the targets.
        advice: What the refusal of a table tells the user to do.
        keep_entities: Leave `&amp;` and its like in SGML or XML as they are written.
        holds_references: The column has translations, so a missing value such as NA is blank.
    """

    column: str | None = None
    plain: bool = False
    reference_column: str | None = None
    advice: str = "Name its column of text with --text-column"
    keep_entities: bool = False
    holds_references: bool = False

    def __post_init__(self) -> None:
        if self.plain and (self.column or self.reference_column):
            raise UserError("--lines reads no table. Leave out either that, or the column.")

    def for_references(self) -> "TextLayout":
        """The layout of the file that has the targets."""
        advice = self.advice.replace("--text-column", "--reference-column")
        return replace(self, column=self.reference_column, reference_column=None, advice=advice, holds_references=True)


EVERY_LINE = TextLayout()


def one_line(cell: str) -> str:
    """A table's cell as a line of text: its line breaks become spaces."""
    return re.sub(r"[\r\n]+", " ", cell) if "\n" in cell else cell


def note_missing_header(table: Table) -> None:
    """A header with unusual names cannot be told from a row."""
    if not table.header:
        logger.info("%s has no header that is known, so line %d is read as a row.", table.name, table.sample[0].line)


def read_columns(path: Path, layouts: Sequence[TextLayout], encoding: str) -> Iterator[list[str]]:
    """Each row's cell in the column of each layout, as one line. A blank row has blank cells."""
    columns = [str(layout.column) for layout in layouts]
    table = open_table(path, name_counter(columns, parallel=True), encoding, one_column=len(columns) == 1)
    if not table.width:
        return
    chosen = [table.find_column(column) for column in columns]
    note_missing_header(table)
    for _, cells in table.rows(chosen):
        sides = zip(cells or [""] * len(layouts), layouts, strict=True)
        yield [one_line(unless_missing(cell) if layout.holds_references else cell) for cell, layout in sides]


def _is_plain(path: Path, layout: TextLayout) -> bool:
    return layout.plain or isinstance(path, InMemory) or format_suffix(path) in _DOCUMENTS


def refuse_table(head: Sequence[str], path: Path, layout: TextLayout) -> None:
    """Raises if the first lines of a file that is to be running text are those of a table or a TMX."""
    if not _is_plain(path, layout) and (kind := table_kind(head, path)):
        raise _not_running_text(path, kind, layout)


def _not_running_text(path: Path, kind: str, layout: TextLayout) -> UserError:
    otherwise = "" if kind in BINARY_TABLES else ", or pass --lines if every line is a text"
    return UserError(f"{name_of(path)} is {kind}, not running text. {layout.advice}{otherwise}.")


def warn_of_no_break(name: str, line: int) -> None:
    """A no-break space looks like any other, and is not."""
    logger.warning("%s, line %d: a no-break space is kept, and does not part words.", name, line)


def has_no_break(text: str) -> bool:
    """Whether `text` has a no-break space of any width."""
    return bool(_NO_BREAK.search(text))


def _noting_no_breaks(blocks: Iterator[list[str]], name: str) -> Iterator[list[str]]:
    lines_done = 0
    for block in blocks:
        numbers = [number for number, line in enumerate(block, lines_done + 1) if has_no_break(line)]
        if numbers:
            warn_of_no_break(name, numbers[0])
            yield block
            yield from blocks
            return
        lines_done += len(block)
        yield block


def _line_blocks(
    path: Path, encoding: str, layout: TextLayout, titles: bool, note_no_breaks: bool
) -> Iterator[list[str]]:
    name = name_of(path)
    plain = _is_plain(path, layout)
    first_bytes, contents = peek_chunks(path, tables=not plain)
    if not plain and (kind := format_of(first_bytes, name)) in FORMATS_OF_BYTES:
        raise _not_running_text(path, kind, layout)
    head, blocks = peek_blocks(decode_blocks(contents, name, encoding))
    if note_no_breaks:
        blocks = _noting_no_breaks(blocks, name)
    first_line = next(filter(str.strip, head), "")
    if not plain and has_markup(first_line):
        return without_markup(blocks, first_line, name, titles, layout.keep_entities)
    refuse_table(head, path, layout)
    return blocks


def read_segment_blocks(
    path: Path,
    encoding: str = "utf-8",
    titles: bool = False,
    note_no_breaks: bool = False,
    *,
    layout: TextLayout = EVERY_LINE,
    compose: bool = True,
) -> Iterator[list[str]]:
    """The segments of a file, or of standard input for "-", in blocks of those that could be had without waiting.

    Args:
        path: Plain lines, WMT's or IWSLT's markup, or a table if `layout` names a column.
        encoding: The file's encoding, unless it has a byte-order mark.
        titles: Whether the titles and descriptions of IWSLT's talks are text.
        note_no_breaks: Whether the first no-break space in a file of lines draws a warning.
        layout: Where the text is. A table's blank row gives a blank segment, so that results keep their places.
        compose: Whether to put the segments in NFC.
    """
    if layout.column is None:
        blocks = _line_blocks(path, encoding, layout, titles, note_no_breaks)
    else:
        blocks = chunks(text for [text] in read_columns(path, [layout], encoding))
    for block in blocks:
        yield list(map(composed, block)) if compose else block


def read_segments(
    path: Path,
    encoding: str = "utf-8",
    titles: bool = False,
    note_no_breaks: bool = False,
    *,
    layout: TextLayout = EVERY_LINE,
    compose: bool = True,
) -> Iterator[str]:
    """`read_segment_blocks`, a segment at a time."""
    blocks = read_segment_blocks(path, encoding, titles, note_no_breaks, layout=layout, compose=compose)
    return itertools.chain.from_iterable(blocks)


def _side_by_side(sources: Iterable[str], targets: Iterable[str], names: Sequence[str]) -> Iterator[tuple[str, str]]:
    count = 0
    pairs = itertools.zip_longest(sources, targets)
    for source, target in pairs:
        if source is not None and target is not None:
            count += 1
            yield source, target
            continue
        longer = 1 if source is None else 0
        surplus = [bool(pair[longer].strip()) for pair in itertools.chain([(source, target)], pairs)]
        if count and not any(surplus):
            logger.warning("%s goes on after the other side ends, with blank lines, which are left out.", names[longer])
            return
        counts = [count, count]
        counts[longer] += len(surplus)
        raise UserError(
            f"{names[0]} has {counts[0]} lines but {names[1]} has {counts[1]}. "
            "Line N of one must go with line N of the other; look for a missing, split or extra line."
        )


def read_pairs(
    source: Path,
    target: Path,
    encoding: str = "utf-8",
    allow_empty: bool = False,
    titles: bool = False,
    note_no_breaks: bool = False,
    *,
    layout: TextLayout = EVERY_LINE,
    compose: bool = True,
) -> Iterator[tuple[str, str]]:
    """The segments of two files side by side, or two columns of one table.

    Raises once it is clear that the counts differ, or if there is no pair and not `allow_empty`. Without `compose`, the
    targets stay as they were typed, as BLEU needs them; sources are always in NFC. The other arguments are those of
    `read_segment_blocks`.
    """
    names = [name_of(source), name_of(target)]
    pairs: Iterable[Sequence[str]]
    if source == target and layout.column and layout.reference_column:
        pairs = read_columns(source, [layout, layout.for_references()], encoding)
    elif source == target == STDIN:
        raise UserError("Only one side can come from standard input. Name a file for the other.")
    else:
        sources = read_segments(source, encoding, titles, note_no_breaks, layout=layout, compose=False)
        targets = read_segments(target, encoding, titles, note_no_breaks, layout=layout.for_references(), compose=False)
        pairs = _side_by_side(sources, targets, names)
    is_empty = True
    for source_text, target_text in pairs:
        is_empty = False
        yield composed(source_text), composed(target_text) if compose else target_text
    if is_empty and not allow_empty:
        raise UserError(f"{names[0]} and {names[1]} are empty. Give one sentence on each line.")


def checked_pairs(source: Path, target: Path, encoding: str, layout: TextLayout) -> Iterator[tuple[str, str]]:
    """`read_pairs`, for pairs that are answered as they are read. Files that do not pair up are refused at once."""
    if source.is_file() and target.is_file():
        for _ in read_pairs(source, target, encoding, allow_empty=True, layout=layout):
            pass
    return read_pairs(source, target, encoding, allow_empty=True, layout=layout)
