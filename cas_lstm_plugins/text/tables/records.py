"""Tables that a library reads or that name their own columns: JSON, Parquet, workbooks, TMX and fastText's lines."""

import contextlib
import io
import itertools
import json
import logging
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

from lxml import etree

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import MAX_LINE_BYTES, PARQUET, WORKBOOK, codec_name
from cas_lstm_plugins.text.tables.delimited import NameCounter, find_header, grid_table, with_missing
from cas_lstm_plugins.text.tables.names import LABEL_PREFIX, language_tag
from cas_lstm_plugins.text.tables.table import ABSENT, SEVERAL, Row, Table, peek

logger = logging.getLogger(__name__)

FASTTEXT_LABEL = rf"(?<!\S){LABEL_PREFIX}([^\s,;]+)(?!\S)"  # anywhere in the line, as fastText has it
MAX_WHOLE_BYTES = 1_000_000_000  # of a JSON array, or of an unpacked workbook, whose texts are held in memory
_MOST_SHEET_ROWS = 1 << 20  # Excel's own limit
_SAMPLE_UNITS = 5000  # a memory may be sorted by language, so its columns take more rows to show
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_CODES = {"bpt", "ept", "it", "ph", "ut"}  # a TMX's elements that hold the original document's markup, and no text
_BREAKING_TAG = re.compile(r"</?(br|p|div|li|t[dhr]|h\d)\b", re.IGNORECASE)


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # an escape may give half a character
    if isinstance(value, list | dict | bytes):
        return SEVERAL
    if value is None or value != value:  # NaN
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value).removesuffix(" 00:00:00")


def _row(line: int, values: Iterable[object], name: str) -> Row:
    cells = [ABSENT if value is ABSENT else _cell(value) for value in values]
    if any(len(cell) > MAX_LINE_BYTES for cell in cells):
        raise UserError(f"{name}, line {line}: has a cell of more than 1 MB. Cut it into several rows.")
    return Row(line, cells)


def _flattened(record: Mapping[str, object]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in record.items():
        flat |= {f"{key}.{inner}": cell for inner, cell in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def _record_table(records: Iterable[object], name: str) -> Table:
    """The columns are the keys of the first records. `{"translation": {"en": ...}}` gives "translation.en"."""

    def flat_records() -> Iterator[dict[str, object]]:
        for line, record in enumerate(records, 1):
            if not isinstance(record, dict):
                raise UserError(
                    f"{name}, line {line}: not a JSON object. Give one whole object on each line, or one array of them."
                )
            yield _flattened(record)

    first, flat = peek(flat_records(), bool)
    keys = list(dict.fromkeys(key for record in first for key in record))
    values = ([record.get(key, ABSENT) for key in keys] if record else [] for record in flat)
    return Table(name, list(map(_cell, keys)), (_row(line, own, name) for line, own in enumerate(values, 1)))


def json_lines_table(lines: Iterable[str], name: str) -> Table:
    """An object on each line."""

    def record(line: str) -> object:
        try:
            return json.loads(line, strict=False) if line.strip() else {}
        except (ValueError, RecursionError):
            return None

    return _record_table(map(record, lines), name)


def fasttext_table(lines: Iterable[str], name: str) -> Table:
    """Lines such as `__label__positive a fine film`, as the columns "text" and "label"."""

    def record(line: str) -> dict[str, object]:
        parts = re.split(FASTTEXT_LABEL, line)
        return {"text": "".join(parts[::2]).strip(), "label": list(set(parts[1::2]))} if line.strip() else {}

    return _record_table(map(record, lines), name)


@contextlib.contextmanager
def _read_by_library(name: str, kind: str) -> Iterator[None]:
    """For a damaged file, the libraries raise errors of any class."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise UserError(f"{name} cannot be read as {kind}: {cause}. Mend it, or save it again.") from None


def _refuse_size(size: int, name: str) -> None:
    if size > MAX_WHOLE_BYTES:
        raise UserError(f"{name} holds more than 1 GB. Save it as Parquet, CSV or JSON lines, which have no limit.")


def _whole(chunks: Iterable[bytes], name: str) -> bytes:
    contents = io.BytesIO()
    for chunk in chunks:
        contents.write(chunk)
        _refuse_size(contents.tell(), name)
    return contents.getvalue()


def json_array_table(chunks: Iterable[bytes], name: str, encoding: str, count_names: NameCounter) -> Table:
    """One array of objects, of rows, or of texts, which are the column "text"."""
    contents = _whole(chunks, name)
    with _read_by_library(name, "a JSON array"):
        items = json.loads(contents if codec_name(encoding) == "utf-8" else contents.decode(encoding), strict=False)
    if all(isinstance(item, list) for item in items):
        return grid_table((_row(line, item, name) for line, item in enumerate(items, 1)), name, count_names, True)
    return _record_table((item if isinstance(item, dict) else {"text": item} for item in items), name)


def parquet_table(chunks: Iterable[bytes], name: str) -> Table:
    """Read as a stream, from a copy: the index is at the file's end, and a pipe cannot go back."""
    from pyarrow import parquet

    def records() -> Iterator[object]:
        with tempfile.TemporaryFile() as copy, _read_by_library(name, PARQUET):
            copy.writelines(chunks)
            for batch in parquet.ParquetFile(copy).iter_batches(batch_size=1000, use_threads=False):
                yield from batch.to_pylist()

    return _record_table(records(), name)


def _sheet_rows(values: Iterable[Iterable[object]], name: str) -> Iterator[Row]:
    """A sheet's rows, down to the last that is not blank. Formatting often goes on below that."""
    from openpyxl.utils.escape import unescape

    last = 0
    with _read_by_library(name, WORKBOOK):
        for line, own in enumerate(values, 1):
            row = _row(line, (unescape(value) if isinstance(value, str) else value for value in own), name)
            if row.filled:
                yield from (Row(blank, []) for blank in range(last + 1, line))
                yield row
                last = line


def workbook_table(chunks: Iterable[bytes], name: str, count_names: NameCounter, one_column: bool) -> Table:
    """The visible sheet whose header has the most known names. A formula gives the value that was saved with it."""
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it does not know
    file = io.BytesIO(_whole(chunks, name))
    tables = []
    with _read_by_library(name, WORKBOOK):
        _refuse_size(sum(member.file_size for member in zipfile.ZipFile(file).infolist()), name)
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs state them wrongly
            values = sheet.iter_rows(max_row=_MOST_SHEET_ROWS, values_only=True)
            sample, rows = peek(_sheet_rows(values, name), lambda row: row.filled)
            if sample and sheet.sheet_state == "visible":
                header = find_header(sample, count_names)
                tables.append((count_names(header.cells) if header else 0, sheet.title, sample, rows))
    (names, title, sample, rows), *others = sorted(tables, key=lambda own: -own[0]) or [(0, "", [], iter([]))]
    if others and others[0][0] == names:
        raise UserError(f"{name} has tables in the sheets '{title}' and '{others[0][1]}'. Save each as its own file.")
    if others:
        logger.info("%s: the table is in the sheet '%s', and the other sheets are left out.", name, title)
    width = max((count for row in sample for count, cell in enumerate(row.cells, 1) if cell), default=0)
    padded = (Row(line, with_missing((cells + [""] * width)[:width])) for line, cells in rows)
    return grid_table(padded, name, count_names, one_column)


def _xml_elements(chunks: Iterable[bytes], name: str, encoding: str) -> Iterator[etree._Element]:
    """A TMX's header and units. No DTD is loaded, no entity is expanded, and the network is never used."""
    with _read_by_library(name, "well-formed XML"):
        given = None if codec_name(encoding) == "utf-8" else encoding
        tags = ("{*}header", "{*}tu")
        parser = etree.XMLPullParser(tag=tags, encoding=given, resolve_entities=False, remove_comments=True)
        for chunk in chunks:
            parser.feed(chunk)
            for _, element in cast(Iterable[tuple[str, etree._Element]], parser.read_events()):
                yield element
                element.clear()  # or the parser would keep the whole tree
                while (parent := element.getparent()) is not None and element.getprevious() is not None:
                    del parent[0]
        parser.close()


def _segment_text(element: etree._Element, place: str) -> str:
    """With NUL for a code that takes up room, such as a line break. Bold type may begin inside a word."""
    parts = [element.text or ""]
    for child in element:
        if isinstance(child, etree._Entity):
            raise UserError(f"{place}: the entity {child.text} is not expanded. Write its text in its place.")
        tag = str(child.tag).rpartition("}")[2]
        if tag in ("ph", "ut") or (tag in _CODES and _BREAKING_TAG.search(child.text or "")):
            parts.append("\0")
        elif tag not in _CODES and isinstance(child.tag, str):
            parts.append(_segment_text(child, place))
        parts.append(child.tail or "")
    return "".join(parts)


def _unit_texts(unit: etree._Element, name: str) -> dict[str, str]:
    """A unit's texts by language. That of "en-GB" is there as "en" too."""
    texts: dict[str, str] = {}
    for variant in unit.iterfind("{*}tuv"):
        place = f"{name}, line {variant.sourceline}"
        tag = language_tag(variant.get(_XML_LANG) or variant.get("lang") or "")  # the second is TMX 1.1's
        if not tag:
            raise UserError(f"{place}: this <tuv> has no xml:lang. Add it.")
        marked = " ".join(_segment_text(segment, place) for segment in variant.iterfind("{*}seg"))
        text = re.sub(r"(?<=[\w.,:;!?])\0+(?=\w)| \0+ ", " ", marked).replace("\0", "").strip()
        for code in (tag[0], "-".join(tag)):
            texts[code] = texts.get(code) or text
    return texts


class TmxTable(Table):
    """A translation memory, as a stream: a row for each unit, and a column for each language and for each region."""

    def __init__(self, chunks: Iterable[bytes], name: str, encoding: str) -> None:
        elements = _xml_elements(chunks, name, encoding)
        every = ((cast(int, own.sourceline), _unit_texts(own, name), own.get("srclang", "")) for own in elements)
        first = list(itertools.islice(every, _SAMPLE_UNITS))
        source = language_tag(first[0][2] if first else "")
        codes = list(dict.fromkeys(code for _, texts, _ in first for code in texts))
        codes.sort(key=lambda code: ("-" in code, language_tag(code) not in (source, source[:1])))
        units = (unit for unit in itertools.chain(first, every) if unit[1])
        rows = (Row(line, [texts.get(code, "") for code in codes]) for line, texts, _ in units)
        super().__init__(name, codes, rows, sample_size=_SAMPLE_UNITS)
