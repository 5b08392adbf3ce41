"""Finding a file's format from its contents, opening it as a table, and telling a table from prose."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import regex

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files import reading
from cas_lstm_plugins.text.files.reading import PARQUET, WORKBOOK
from cas_lstm_plugins.text.tables import delimited, names, records
from cas_lstm_plugins.text.tables.delimited import NameCounter
from cas_lstm_plugins.text.tables.table import SAMPLE_ROWS, Row, Table

TMX = "a TMX translation memory"
JSON_ARRAY = "JSON"
JSON_LINES = "JSON lines"
FASTTEXT = "labelled text in fastText's form"
XML = "XML or SGML"
FORMATS_OF_BYTES = (PARQUET, WORKBOOK, TMX, JSON_ARRAY)  # these may have no lines, or one of any length
TABLE_SUFFIXES = (".csv", ".tsv")

_ROOT = r"(?s:<[?!].{0,8000}?)?<"  # what comes before the name of an XML document's root
_STARTS = {  # how each format begins
    TMX: rf"{_ROOT}tmx[\s>/]",
    "XLIFF": rf"{_ROOT}xliff[\s>/]",
    "WMT's XML": rf"{_ROOT}dataset\s[^>]*>\s*<(collection|doc)\b(?s:.*?)<ref\s",
    XML: r"<(\?xml|mteval|srcset|refset|tstset)\b",
    "CoNLL-U": r"(#.*[\r\n]+)*+1(-\d+)?(?=.*\t_\s)(\t[^\t\n]+){5}\t(\d+|_)(\t[^\t\n]+){3}$",
    "CoNLL-2003": r"-DOCSTART-|(\S+[ \t](\S+[ \t]){0,2}(O|[BI]-\w+)\r?\n){3,}+\r?\n(?<=\s[BI]-\w+\s(?s:.*))",
    "a gettext catalogue": r'(#.*[\r\n]+)*+msg(id|ctxt) "',
    JSON_ARRAY: r'\[\s*(\{\s*"|\[\s*"|"([^"\\\n]|\\.)*+"\s*,\s*")',
    JSON_LINES: r'((```|#|//).*\s+)?\{\s*"([^"\\\n]|\\.)*+"\s*:',
    FASTTEXT: rf".*?{records.FASTTEXT_LABEL}",
}
_REMEDIES = {  # for the formats that are not read
    "XLIFF": "Export its segments as TMX",
    "WMT's XML": "Write each language to a file of its own, for example with `wmt-unwrap` from WMT's format tools",
    "CoNLL-U": "Take its sentences out with `sed -n 's/^# text = //p'`, or else join the words of column 2",
    "CoNLL-2003": "Put the words of each sentence, which are in its first column, on one line",
    "a gettext catalogue": "Convert it to TMX, for example with `po2tmx` from the Translate Toolkit",
}
_UNSPACED = "[\u0e00-\u1fff\u3040-\ud7ff]"  # in these scripts, prose has no space after a comma
_USUAL_NAMES = {*names.TEXT_NAMES, *names.LABEL_NAMES, *names.ID_NAMES, *itertools.chain(*names.TEXT_PAIR_NAMES)}
_SIDE_NAMES = {*names.SOURCE_NAMES, *names.TARGET_NAMES}


def rough_text(head: bytes) -> str:
    """A file's first bytes as text, well enough to tell its format in any encoding."""
    return head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \r\n").decode(errors="replace")


def format_of(head: bytes, name: str) -> str | None:
    """The format that a file's first bytes show. None for CSV, TSV and prose.

    A format that no command reads is refused under its own name.
    """
    binary = (kind for kind, magic in reading.BINARY_TABLES.items() if re.match(magic, head))
    start = rough_text(head).lstrip()
    textual = (kind for kind, pattern in _STARTS.items() if regex.match(pattern, start, regex.MULTILINE))
    kind = next(itertools.chain(binary, textual), None)
    if kind in _REMEDIES:
        raise UserError(f"{name} is {kind}, which cannot be read as it is. {_REMEDIES[kind]}.")
    return kind


def name_counter(given: Iterable[str | None] = (), parallel: bool = False) -> NameCounter:
    """A function that counts the names of columns among some cells, by which a header is told from an example.

    Args:
        given: The columns and languages that the user named. Numbers and None are passed over.
        parallel: Whether the table may hold translations, so that languages, "source" and "target" are names too.
    """
    given_names = [name for name in given if name and not name.isdecimal()]
    known_keys = (_USUAL_NAMES | set(map(names.name_key, given_names))) - {""}

    def count_names(cells: Sequence[str]) -> int:
        found = {key for key in map(names.name_key, cells) if key in known_keys}
        if not parallel:
            return len(found)
        others = [cell.strip() for cell in cells if names.name_key(cell) not in found]
        sides = {names.name_key(cell) for cell in others} & _SIDE_NAMES
        # "Hi" and "No" are words, and "hi" and "NO" may be codes.
        candidates = [cell for cell in others if not (len(cell) <= 3 and cell.istitle())]
        languages = {names.language_tag(cell) for cell in candidates if names.language_of_column(cell)}
        count = len(found) + len(sides) + len(languages)
        # A word list may well begin with "cat" or "English", so one such name alone proves nothing.
        if count == 1 and not found and not any(names.language_tag(name) in languages for name in given_names):
            return 0
        return count

    return count_names


def table_from_chunks(
    head: bytes, chunks: Iterator[bytes], name: str, count_names: NameCounter, encoding: str, one_column: bool
) -> Table:
    """`open_table`, for what `peek_chunks` gives."""
    kind = format_of(head, name)
    lines = itertools.chain.from_iterable(reading.decode_blocks(chunks, name, encoding))
    readers = {
        PARQUET: lambda: records.parquet_table(chunks, name),
        WORKBOOK: lambda: records.workbook_table(chunks, name, count_names, one_column),
        TMX: lambda: records.TmxTable(chunks, name, encoding),
        JSON_ARRAY: lambda: records.json_array_table(chunks, name, encoding, count_names),
        JSON_LINES: lambda: records.json_lines_table(lines, name),
        FASTTEXT: lambda: records.fasttext_table(lines, name),
        None: lambda: delimited.delimited_table(lines, name, count_names, one_column),
    }
    if kind not in readers:
        raise UserError(f"{name} is {kind}, and no table. Give CSV, TSV, JSON, Parquet, .xlsx or TMX.")
    return readers[kind]()


def table_from_lines(lines: Iterable[str], name: str, count_names: NameCounter) -> Table:
    """`open_table`, for lines that have been read already."""
    contents = "\n".join(lines).encode()
    return table_from_chunks(contents[:65536], iter([contents]), name, count_names, "utf-8", one_column=False)


def open_table(path: Path, count_names: NameCounter, encoding: str = "utf-8", one_column: bool = False) -> Table:
    """The table in a file of any format. Its cells are as they were typed, and not yet in NFC.

    Args:
        path: The file, or "-" for standard input.
        count_names: How many of a row's cells are names that the caller would expect in a header.
        encoding: The file's, unless it has a byte-order mark.
        one_column: Whether a table of a single column would do.

    Example:
        table = open_table(Path("reviews.csv"), name_counter(["review"]))
        texts = [row.cells[0] for row in table.rows([table.find_column("review")]) if row.cells]
    """
    head, chunks = reading.peek_chunks(path, tables=True)
    return table_from_chunks(head, chunks, reading.name_of(path), count_names, encoding, one_column)


def _are_even(rows: Sequence[Row]) -> bool:
    """Whether there are several rows, which have several cells and nearly all the same number."""
    widths = [len(row.cells) for row in rows]
    if len(rows) < 2 or widths.count(statistics.mode(widths)) < 0.9 * len(rows):
        return False
    return 2 * sum(row.filled > 1 for row in rows) > len(rows)  # a tab that only indents makes no column


def _is_delimited(lines: Sequence[str], path: Path) -> bool:
    if _are_even([Row(number, line.split("\t")) for number, line in enumerate(lines, 1)]):
        return True
    delimiter = delimited.find_delimiter(lines)
    rows = delimited.rough_rows(lines, delimiter)
    if delimited.markdown_header(lines, delimiter):  # in a pipe, it may be the start of a document
        return path != reading.STDIN and _are_even(rows)
    count_names = name_counter(parallel=True)
    is_named = reading.format_suffix(path) in TABLE_SUFFIXES
    if is_named and rows and (re.fullmatch(r"[A-Za-z]\w*", lines[0]) or count_names(rows[0].cells)):
        return True
    if not _are_even(rows[-max(2, len(rows) // 2) :]):  # below any titles
        return False
    # Every line of prose may have one comma, but it stands before a space or inside a number, and &apos; is no cell.
    mark = re.escape(delimiter)
    separator = regex.compile(rf"(?!(?<=\d){mark}\d|(?<={_UNSPACED}){mark}{_UNSPACED}|(?<=&#?\w+);){mark}\S")
    separated = sum(bool(separator.search(line)) for line in lines[1:])
    if is_named or (_are_even(rows) and re.search(rf"{mark}\S", lines[0]) and separated >= 0.9 * len(lines[1:])):
        return True
    header = delimited.find_header(rows, count_names)
    return header is not None and count_names(header.cells) > 1 and _are_even(rows[rows.index(header) :])


def table_kind(head: Sequence[str], path: Path) -> str | None:
    """What a file is, in words for a message, if its first lines show that it is not running text.

    Example:
        table_kind(["id,text", "1,Good"], path) is "a table", and table_kind(["Yes, it is.", "No, Sir."], path) is None.
    """
    lines = list(filter(str.strip, head))[:SAMPLE_ROWS]
    kind = format_of("\n".join(lines).encode(errors="replace")[:65536], reading.name_of(path))
    if kind or not lines:
        return None if kind == XML else kind
    return "a table" if delimited.EXCEL_HINT.fullmatch(lines[0]) or _is_delimited(lines, path) else None
