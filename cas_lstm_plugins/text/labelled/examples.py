"""Reading examples from a table, from sentiment trees or from a folder for each class, and text to be classified."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files import reading
from cas_lstm_plugins.text.files.reading import composed
from cas_lstm_plugins.text.labelled.columns import ColumnSpec, choose_columns
from cas_lstm_plugins.text.labelled.labels import Example, Labelled, clean_label
from cas_lstm_plugins.text.tables import opening
from cas_lstm_plugins.text.tables.delimited import DELIMITERS, EXCEL_HINT
from cas_lstm_plugins.text.tables.names import name_key
from cas_lstm_plugins.text.tables.table import Row, Table, unless_missing
from cas_lstm_plugins.text.trees import leaves_and_nodes, trees_in, unescaped

logger = logging.getLogger(__name__)

# The Stanford Sentiment Treebank's trees, in which every phrase has a label from 0 to 4.

BINARY_LABELS = {"0": "negative", "1": "negative", "3": "positive", "4": "positive"}
_TREE_START = re.compile(r"\s*\([0-4] (\([0-4] .*|[^ ()]+\)\s*)")
_TREE_LABELS = set("01234")
_MAX_CHARACTERS = 100_000  # each word is stored again for every bracket round it


def _is_tree(line: str) -> bool:
    """Whether a line begins as such a tree does."""
    return bool(_TREE_START.fullmatch(line))


def phrases(line: str, place: str) -> list[tuple[str, str]]:
    """Each node's text and label, the whole sentence last. `place` is for messages."""
    trees = trees_in(line, place)
    if len(line) > _MAX_CHARACTERS:
        raise UserError(f"{place}: has more than {_MAX_CHARACTERS:,} characters. Put one sentence's tree on each line.")
    words, nodes = leaves_and_nodes(trees[0]) if len(trees) == 1 else ([], [])
    if not nodes or not all(node.label in _TREE_LABELS and node.tree for node in nodes):
        raise UserError(f"{place}: not a tree such as (3 (2 It) (4 shines)). Put one whole tree on each line.")
    words = list(map(unescaped, words))
    return [(" ".join(words[node.start : node.end]), node.label) for node in nodes]


def _from_trees(lines: Iterable[str], name: str, binary: bool) -> Labelled:
    """An example for each tree. With `binary`, a label becomes negative, positive, or none if it is neutral."""
    examples = []
    rows = []
    for number, line in enumerate(lines, 1):
        rows.append(number)
        if not line.strip():
            continue
        nodes = phrases(line, f"{name}, line {number}")
        if binary:
            nodes = [(text, BINARY_LABELS.get(label, "")) for text, label in nodes]
        sentence, label = nodes.pop()
        examples.append(Example(line=number, texts=(sentence,), label=label, parts=nodes))
    return Labelled(examples, columns=[], rows=rows)


# Folders and tables, and telling the forms apart.

_SYSTEM_FILES = ("Thumbs.db", "desktop.ini", "__MACOSX")
_UNLABELLED = "unsup"  # IMDb's reviews that have no label
_LAYOUT = "Name a folder that holds a folder for each class, with a text file for each example in it."


def _entries(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}. Check the folder.") from None
    return [path for path in paths if not path.name.startswith(".") and path.name not in _SYSTEM_FILES]


def _from_folders(folder: Path, encoding: str) -> Labelled:
    """An example for each file, labelled with its folder's name. Hidden files and loose files are left out."""
    entries = _entries(folder)
    classes = [path for path in entries if path.is_dir()]
    if not classes:
        raise UserError(f"{folder} has no folders in it. {_LAYOUT}")
    if loose := [path.name for path in entries if not path.is_dir()]:
        logger.warning("%s: %d files are in no class's folder and are left out: %s.", folder, len(loose), loose[0])
    examples: list[Example] = []
    for class_folder in classes:
        if class_folder.name == _UNLABELLED:
            logger.warning("%s is taken to have no labels, and is left out. Rename it if it is a class.", class_folder)
            continue
        label = clean_label(composed(class_folder.name.encode(errors="surrogateescape").decode(errors="replace")))
        for path in _entries(class_folder):
            if path.is_dir():
                raise UserError(f"{class_folder} holds the folder {path.name}, so it is not one class. {_LAYOUT}")
            own = "\n".join(reading.read_lines(path, encoding)).strip()
            examples.append(Example(line=len(examples) + 1, texts=(own,), label=label, file=str(path)))
    return Labelled(examples, columns=[])


def _from_table(table: Table, spec: ColumnSpec) -> Labelled:
    if not table.width:
        return Labelled([], columns=[])
    rows = [] if table.header else list(table.rows(range(table.width)))  # with no names, all the values count
    filled = [cells for _, cells in rows if cells]
    # Quora's question pairs as BiMPM has them: a label, two questions and an id.
    is_bimpm = filled and all(len(own) == 4 and own[0] in ("0", "1") and own[3].strip().isdecimal() for own in filled)
    if is_bimpm and not (spec.texts or spec.label) and spec.sides != 1:
        spec = dataclasses.replace(spec, texts=("2", "3"), label="1")
        rows = [Row(line, list(map(unescaped, cells))) for line, cells in rows]
    if rows:
        table = Table(table.name, [], rows)
    text_columns, label, kept = choose_columns(table, spec, filled)
    label_name = table.header[label[0]] if table.header and label else ""
    no_label = "-" if name_key(label_name) == "goldlabel" else ""  # SNLI's annotators did not agree
    sides = len(text_columns)
    examples = []
    lines = []
    for line, cells in table.rows([*text_columns, *kept, *label], optional=[*kept, *label]):
        lines.append(line)
        if cells:
            own = clean_label(composed(unless_missing(cells.pop()))) if label else ""
            texts = tuple(map(composed, cells[:sides]))
            examples.append(Example(line, texts, "" if own == no_label else own, kept=tuple(cells[sides:])))
    names = [*(table.header[column] for column in text_columns), label_name] if table.header else []
    return Labelled(examples, columns=names, rows=lines)


def _refuse_columns(spec: ColumnSpec, description: str) -> None:
    if spec.sides == 2 or spec.texts or spec.label or spec.kept:
        raise UserError(f"{description}, which have no columns and no pairs. Give a table instead.")


def _first_lines(head: bytes) -> list[str]:
    return re.split(r"[\r\n]+", opening.rough_text(head))


def _from_chunks(
    head: bytes, chunks: Iterator[bytes], name: str, spec: ColumnSpec, encoding: str, binary: bool = False
) -> Labelled:
    if _is_tree(_first_lines(head)[0]):
        _refuse_columns(spec, f"{name} holds trees")
        lines = itertools.chain.from_iterable(reading.decode_blocks(chunks, name, encoding))
        return _from_trees(map(composed, lines), name, binary)
    count_names = opening.name_counter(spec.names)
    return _from_table(opening.table_from_chunks(head, chunks, name, count_names, encoding, not spec.needs_label), spec)


def read_labelled(path: Path, spec: ColumnSpec, encoding: str = "utf-8", binary: bool = False) -> Labelled:
    """The examples in a table, in sentiment trees, or in a folder that has a folder for each class.

    With `binary`, a tree's label becomes negative, positive, or none if it is neutral.

    Example:
        examples = read_labelled(Path("reviews.csv"), ColumnSpec(texts=["body"], label="stars")).examples
    """
    if path != reading.STDIN and path.is_dir():
        _refuse_columns(spec, f"{path} holds folders of files")
        return _from_folders(path, encoding)
    return _from_chunks(*reading.peek_chunks(path, tables=True), reading.name_of(path), spec, encoding, binary)


def _is_lines(head: bytes, path: Path, spec: ColumnSpec) -> bool:
    """Whether each line of a file to classify is a text. No line of standard input or a .txt is taken for a header."""
    if spec.texts or spec.kept or reading.format_suffix(path) in opening.TABLE_SUFFIXES:
        return False
    lines = _first_lines(head)
    if opening.format_of(head, reading.name_of(path)) or _is_tree(lines[0]) or EXCEL_HINT.fullmatch(lines[0]):
        return False
    tabs = lines[0].count("\t")
    has_names = opening.name_counter(spec.names)(re.split(f"[{DELIMITERS}]", lines[0]))
    looks_like_table = opening.table_kind(lines, path)
    if spec.sides == 2 and tabs != 1:  # such lines cannot be pairs
        return not (has_names or tabs)
    if looks_like_table and has_names and path != reading.STDIN and reading.format_suffix(path) != ".txt":
        return False
    if looks_like_table and (has_names or spec.sides != 2):
        logger.warning("%s may be a table, but each line is taken as a text. See --text-column.", reading.name_of(path))
    return True


def _plain_example(number: int, line: str, sides: int | None, name: str) -> Example | None:
    if not line.strip():
        return None
    texts = tuple(composed(line).split("\t")) if sides == 2 else (composed(line),)
    if len(texts) != sides:
        raise UserError(
            f"{name}, line {number}: this model takes pairs. Give two texts with one tab between them, or a "
            "table and --text-column twice."
        )
    return Example(line=number, texts=texts, label="")


def read_rows(path: Path, spec: ColumnSpec, plain: bool, encoding: str = "utf-8") -> Iterator[list[Example | None]]:
    """Blocks of rows to classify, with None for a blank one. Plain lines come as they arrive, and a table at once.

    Args:
        path: The file, or "-" for standard input.
        spec: What is known of the columns, and the number of texts that the model takes.
        plain: Take every line as a text, whatever the file looks like.
        encoding: The file's encoding, unless it has a byte-order mark.
    """
    name = reading.name_of(path)
    head, chunks = reading.peek_chunks(path, tables=not plain)
    if not (plain or _is_lines(head, path, spec)):
        found = _from_chunks(head, chunks, name, spec, encoding)
        by_line = {example.line: example for example in found.examples}
        yield [by_line.get(line) for line in found.rows]
        return
    numbers = itertools.count(1)
    for block in reading.decode_blocks(chunks, name, encoding):
        yield [_plain_example(next(numbers), line, spec.sides, name) for line in block]
