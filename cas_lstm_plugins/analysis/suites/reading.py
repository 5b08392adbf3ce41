"""Finding the suites in files and folders, and telling their kinds apart."""

import dataclasses
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from cas_lstm_plugins.analysis.suites import pairs
from cas_lstm_plugins.analysis.suites.pairs import NotASuiteError, PairColumns
from cas_lstm_plugins.analysis.suites.syntaxgym import read_syntaxgym
from cas_lstm_plugins.corpora.benchmarks import MARVIN_LINZEN_SUITES, ZORRO_SUITES, Item
from cas_lstm_plugins.corpora.downloads import record
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import format_suffix, name_of, read_lines

logger = logging.getLogger(__name__)

_ENDING = re.compile(r"\.(jsonl?|[ct]sv|txt|md|parquet|xlsx)(\.(gz|xz|bz2))?$", re.IGNORECASE)
_BINARY_TABLES = (".parquet", ".xlsx")
_PROSE = re.compile(r"(readme|licen[cs]e|copying|changelog|citation)\b", re.IGNORECASE)
_HIDDEN = (".", "~$", "__MACOSX")  # how the names start that systems and editors make
_SYNTAXGYM_KEY = re.compile(r'"(predictions|region_meta|condition_name)"\s*:')
_MARVIN_LINZEN_ROW = re.compile(r"((sing|plur)_[A-Z]{2}\w*|past|future)(\t[^\t]+){2,3}")
_MARVIN_LINZEN_CELLS = (3, 4)


def _stem(path: Path) -> str:
    return _ENDING.sub("", path.name)


def _is_marvin_linzen(first_line: str, suite: str) -> bool:
    """By its subcases. With other subcases, only by its name, and if it has no header."""
    if _MARVIN_LINZEN_ROW.fullmatch(first_line):
        return True
    _, *sentences = cells = first_line.split("\t")
    has_sentences = len(cells) in _MARVIN_LINZEN_CELLS and all(" " in sentence for sentence in sentences)
    return suite in MARVIN_LINZEN_SUITES and has_sentences


def _items(path: Path, encoding: str, columns: PairColumns) -> Iterable[Item]:
    name = name_of(path)
    suite = _stem(Path(name))
    if format_suffix(path) in _BINARY_TABLES:
        return pairs.read_table(pairs.open_pairs(path, None, columns), suite, columns)
    lines = list(read_lines(path, encoding))
    text = "\n".join(lines)
    first_line = text.lstrip().partition("\n")[0].strip()
    if first_line.startswith("{") and _SYNTAXGYM_KEY.search(text):
        return read_syntaxgym(text, name, suite)
    if suite in ZORRO_SUITES and "\t" not in first_line:
        return pairs.read_zorro(lines, name, suite)
    if not columns.good and _is_marvin_linzen(first_line, suite):
        return pairs.read_marvin_linzen(lines, name, suite)
    return pairs.read_table(pairs.open_pairs(path, lines, columns), suite, columns)


def _read_file(path: Path, encoding: str, columns: PairColumns) -> list[Item]:
    if not (items := list(_items(path, encoding, columns))):
        raise NotASuiteError(
            f"{name_of(path)} has no items. Give a suite, or a table with the columns 'good' and 'bad'."
        )
    return items


def _files_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The user's files at any depth. `seen` has the folders so far, since a link may lead back to one."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(_HIDDEN) or path.name == record.FILE_NAME:
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _files_in(path, seen)


def _read_folder(folder: Path, encoding: str, columns: PairColumns) -> dict[Path, list[Item]]:
    """Every suite in or below a folder. Each other file is named in a warning."""
    by_file = {}
    refusals = []
    others = []
    for path in _files_in(folder, seen=set()):
        if not _ENDING.search(path.name) or _PROSE.match(path.name):
            others.append(str(path))
            continue
        try:
            by_file[path] = _read_file(path, encoding, columns)
        except NotASuiteError as refusal:
            refusals.append(refusal)
    if not by_file and refusals:
        raise refusals[0]
    if not by_file:
        raise UserError(
            f"{folder} has no suite that ends in .jsonl, .json, .tsv, .csv, .txt, .md, .parquet or .xlsx. "
            "Name the suites' files."
        )
    for skipped in refusals:
        logger.warning("Left out: %s", skipped)
    if others:
        logger.warning("Left out by their names: %s. To have one read, name it.", ", ".join(others))
    return by_file


def _suite_names(paths: Iterable[Path]) -> Iterator[tuple[Path, str]]:
    """For files that share a name: as much of their folders, and then their endings, as keeps their suites apart."""
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[_stem(path)].append(path)
    for stem, namesakes in by_stem.items():
        if len(namesakes) > 1:
            root = os.path.commonpath(namesakes)
            share_a_folder = len({path.parent for path in namesakes}) < len(namesakes)
            for path in namesakes:
                yield path, path.relative_to(root).with_name(path.name if share_a_folder else stem).as_posix()


def _renamed(item: Item, old: str, new: str) -> Item:
    return dataclasses.replace(item, **{key: new for key in ("suite", "phenomenon") if getattr(item, key) == old})


def read_suites(
    paths: Sequence[Path], encoding: str = "utf-8", columns: PairColumns | None = None
) -> dict[Path, list[Item]]:
    """The items of each file that `paths` name, or that their folders hold. A file that is named twice counts once."""
    if not paths:
        raise UserError("Name at least one suite: a file, or a folder of them.")
    columns = columns or PairColumns()
    by_file: dict[Path, list[Item]] = {}
    for path in paths:
        found = _read_folder(path, encoding, columns) if path.is_dir() else {path: _read_file(path, encoding, columns)}
        by_file |= {file.resolve(): items for file, items in found.items()}
    for path, name in list(_suite_names(by_file)):
        by_file[path] = [_renamed(item, _stem(path), name) for item in by_file[path]]
    return by_file


def all_items(by_file: Mapping[Path, Sequence[Item]]) -> list[Item]:
    return [item for items in by_file.values() for item in items]
