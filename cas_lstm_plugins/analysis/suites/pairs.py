"""Suites of minimal pairs: BLiMP, Marvin and Linzen, Zorro, and a user's table."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.corpora.benchmarks import BLIMP, MARVIN_LINZEN, TABLES, ZORRO, Item
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import name_of
from cas_lstm_plugins.text.files.segments import note_missing_header, one_line
from cas_lstm_plugins.text.tables.names import name_key
from cas_lstm_plugins.text.tables.opening import name_counter, open_table, table_from_lines
from cas_lstm_plugins.text.tables.table import Table

logger = logging.getLogger(__name__)

# Each is a `name_key`, and earlier ones are preferred.
_GOOD_NAMES = ("sentencegood", "goodsentence", "good", "grammatical", "gram", "acceptable", "correct")
_BAD_NAMES = ("sentencebad", "badsentence", "bad", "ungrammatical", "ungram", "unacceptable", "incorrect", "wrong")
_SUITE_NAMES = ("suite", "paradigm")
_PHENOMENON_NAMES = ("linguisticsterm", "phenomenon")
_TOP_LINES = 5  # a header, and any titles above it
_JUDGEMENT = re.compile(r"[*?#]+\s*")  # a linguist's mark before a bad sentence
_BLIMP_KEYS = {"sentence_good", "sentence_bad", "UID", "linguistics_term"}
_BLIMP_TERMS = {"s-selection": "argument_structure"}  # as the paper has it
_ZORRO_PHENOMENON = re.compile(r"filler-gap|island-effects|[^-]+")


@dataclass(frozen=True, kw_only=True)
class MinimalPair(Item):
    """Is right if the good sentence is the likelier."""

    good: str
    bad: str


class NotASuiteError(UserError):
    """The file is something else, and not a faulty suite."""


@dataclass(frozen=True, kw_only=True)
class PairColumns:
    """The columns of a user's table, by name or by number from 1. None stands for the usual names."""

    good: str | None = None
    bad: str | None = None

    def __post_init__(self) -> None:
        if (self.good is None) != (self.bad is None):
            raise UserError("Give both --good-column and --bad-column, or neither.")


def _named_column(table: Table, names: Sequence[str]) -> int | None:
    keys = list(map(name_key, table.header))
    return next((keys.index(name) for name in names if name in keys), None)


def _sentence_columns(table: Table, columns: PairColumns) -> tuple[int, int]:
    if columns.good and columns.bad:
        try:
            good, bad = table.find_column(columns.good), table.find_column(columns.bad)
        except UserError as error:
            raise NotASuiteError(str(error)) from None
        if good == bad:
            raise UserError(f"--good-column and --bad-column are both {table.column_title(good)}. Give two columns.")
        return good, bad
    usual_good = _named_column(table, _GOOD_NAMES)
    usual_bad = _named_column(table, _BAD_NAMES)
    if usual_good is None or usual_bad is None:
        raise NotASuiteError(
            f"{table.name} is none of the known suites, and does not say which sentence is the good one. Give it the "
            f"columns 'good' and 'bad', or choose --good-column and --bad-column from these: {table.list_columns()}."
        )
    return usual_good, usual_bad


def _warn_of_bare_words(table: Table, column: int) -> None:
    """Some tables give a shared start in one column, and only the words that differ in the other two."""
    if table.width > 2 and table.sample and not any(" " in cell for cell in table.values(column)):
        logger.warning("%s has single words for sentences, and they get no context. Give whole sentences.", table.name)


def open_pairs(path: Path, lines: Sequence[str] | None, columns: PairColumns) -> Table:
    """The table in a file, whose `lines` have been read if it is text."""
    count_names = name_counter(
        (*_GOOD_NAMES, *_BAD_NAMES, *_SUITE_NAMES, *_PHENOMENON_NAMES, columns.good, columns.bad)
    )
    if lines is None:
        return open_table(path, count_names)
    try:
        return table_from_lines(lines, name_of(path), count_names)
    except UserError as error:
        # Prose or a log need not be a good table. A file whose top names the sentences' columns must be.
        top = name_key(" ".join(lines[:_TOP_LINES]))
        wanted = [[columns.good], [columns.bad]] if columns.good and columns.bad else [_GOOD_NAMES, _BAD_NAMES]
        if all(any(name.isdecimal() or name_key(name) in top for name in names) for names in wanted):
            raise
        raise NotASuiteError(str(error)) from None


def read_table(table: Table, default_suite: str, columns: PairColumns) -> Iterator[MinimalPair]:
    """The pairs in a table, BLiMP's included. Further columns may name the suite and phenomenon."""
    name = table.name
    if not table.width:
        return
    is_blimp = set(table.header) >= _BLIMP_KEYS
    sentence_columns = _sentence_columns(table, PairColumns() if is_blimp else columns)
    note_missing_header(table)
    _warn_of_bare_words(table, sentence_columns[0])
    found = {
        "suite": _named_column(table, ["uid"] if is_blimp else _SUITE_NAMES),
        "phenomenon": _named_column(table, _PHENOMENON_NAMES),
    }
    label_columns = {label: column for label, column in found.items() if column is not None}
    for line, cells in table.rows([*sentence_columns, *label_columns.values()], optional=label_columns.values()):
        if not cells:
            continue
        good, bad, *label_cells = (one_line(cell).strip() for cell in cells)
        if (mark := _JUDGEMENT.match(bad)) and not _JUDGEMENT.match(good):
            bad = bad[mark.end() :]
        if not (good and bad):
            raise UserError(f"{name}, line {line}: the {'bad' if good else 'good'} sentence is missing. Add it.")
        labels = dict(zip(label_columns, label_cells, strict=True))
        suite = labels.get("suite") or default_suite
        phenomenon = labels.get("phenomenon") or suite
        yield MinimalPair(
            benchmark=BLIMP if is_blimp else TABLES,
            suite=suite,
            phenomenon=_BLIMP_TERMS.get(phenomenon, phenomenon),
            place=f"{name}, line {line}",
            good=good,
            bad=bad,
        )


def _filled(lines: Sequence[str]) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_marvin_linzen(lines: Sequence[str], name: str, suite: str) -> Iterator[MinimalPair]:
    """Rows of a subcase and its sentences, from best to worst. Animate and inanimate files make one suite."""
    grades = ("grammatical", "intrusive", "ungrammatical") if "npi" in suite else ("good", "bad")
    for number, line in _filled(lines):
        _, *sentences = line.split("\t")
        if len(sentences) != len(grades) or not all(map(str.strip, sentences)):
            raise UserError(f"{name}, line {number}: give a subcase and then {', '.join(grades)}, with tabs between.")
        for (better, good), (worse, bad) in itertools.combinations(zip(grades, sentences, strict=True), 2):
            if "npi" in suite:
                phenomenon = f"npi_{better}_over_{worse}"
            else:
                phenomenon = "reflexives" if "reflexive" in suite else "subject_verb_agreement"
            yield MinimalPair(
                benchmark=MARVIN_LINZEN,
                suite=re.sub(r"_(in)?anim$", "", suite),
                phenomenon=phenomenon,
                place=f"{name}, line {number}",
                good=good,
                bad=bad,
            )


def read_zorro(lines: Sequence[str], name: str, suite: str) -> Iterator[MinimalPair]:
    """Each pair is two lines, with the bad sentence first."""
    filled = _filled(lines)
    if len(filled) % 2:
        raise UserError(f"{name} has {len(filled)} sentences, but Zorro's come in pairs. Look for a missing line.")
    phenomenon = _ZORRO_PHENOMENON.findall(suite)[0]
    for (number, bad), (_, good) in zip(filled[::2], filled[1::2], strict=True):
        place = f"{name}, line {number}"
        yield MinimalPair(benchmark=ZORRO, suite=suite, phenomenon=phenomenon, place=place, good=good, bad=bad)
