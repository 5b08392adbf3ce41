"""Sentence pairs from one table."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.reading import composed
from cas_lstm_plugins.text.files.segments import has_no_break, one_line, warn_of_no_break
from cas_lstm_plugins.text.tables import names
from cas_lstm_plugins.text.tables.opening import name_counter, open_table
from cas_lstm_plugins.text.tables.records import TmxTable
from cas_lstm_plugins.text.tables.table import Table, unless_missing

logger = logging.getLogger(__name__)

_ATTRIBUTION = re.compile(r"CC[-0]")  # Tatoeba's third column
_ENOUGH_TO_IDENTIFY = 100  # characters
_SIDE_NAMES = (names.SOURCE_NAMES, names.TARGET_NAMES)
_COLUMN_OPTIONS = "--source-column and --target-column"


@dataclass(frozen=True)
class PairColumns:
    """What the user said of a file of pairs. Each is for (source, target), and None where nothing was said.

    Attributes:
        languages: Language codes, which find the columns that are named for them.
        columns: Columns by name or by number from 1. They override the languages.
        other_languages: Whether the file may lack those languages, as one corpus of a multilingual model may.
    """

    languages: tuple[str | None, str | None] = (None, None)
    columns: tuple[str | None, str | None] = (None, None)
    other_languages: bool = False


def _holds_sentences(table: Table, column: int) -> bool:
    """Ids, scores, licences and a tag that every row repeats are not sentences."""
    values = table.values(column)
    is_tag = not table.header and table.width > 2 and len(values) > 1 and len(set(values)) == 1
    return table.has_words(column) and not is_tag and not all(map(_ATTRIBUTION.match, values))


def _column_for_language(table: Table, code: str) -> int | None:
    found = table.columns_in_language(code)
    if len(found) > 1:  # such as "id" for both row numbers and Indonesian
        found = [column for column in found if table.has_words(column)]
    if len(found) > 1:
        raise UserError(
            f"{table.name} has {len(found)} columns in the language '{code}'. Give {_COLUMN_OPTIONS}, by name or "
            f"number: {table.list_columns()}."
        )
    return found[0] if found else None


def _language_of(table: Table, column: int) -> str | None:
    """A TMX has nothing but languages, whether or not they have a two-letter code."""
    if isinstance(table, TmxTable):
        return table.header[column].partition("-")[0]
    return names.language_of_column(table.header[column]) if table.header else None


def _candidates(table: Table, taken: Sequence[int | None]) -> list[int]:
    """The columns that a side may be, in the file's order. Where enough are named for languages, only those."""
    free = [column for column in range(table.width) if column not in taken and _holds_sentences(table, column)]
    if isinstance(table, TmxTable):  # its languages, and failing those their regions
        regional = [column for column in free if "-" in table.header[column]]
        whole = [column for column in free if column not in regional]
        return whole if len(whole) >= taken.count(None) else regional
    in_a_language = [column for column in free if _language_of(table, column)]
    if len(in_a_language) > taken.count(None):  # "id" is then a row's, and not Indonesian
        in_a_language = [column for column in in_a_language if names.name_key(table.header[column]) != "id"]
    return in_a_language if len(in_a_language) >= taken.count(None) else free


def _choose_columns(table: Table, wanted: PairColumns) -> list[int]:
    """By option, then by language, then by a name such as "source", and last as the only ones that are left."""
    chosen: list[int | None] = [None, None]
    for side in (0, 1):
        if (given := wanted.columns[side]) is not None:
            chosen[side] = table.find_column(given)
        elif code := wanted.languages[side]:
            chosen[side] = _column_for_language(table, code)

    for side in (0, 1):
        named = [column for column, name in enumerate(table.header) if names.name_key(name) in _SIDE_NAMES[side]]
        if chosen[side] is None and len(named) == 1 and named[0] not in chosen:
            chosen[side] = named[0]

    open_sides = [side for side in (0, 1) if chosen[side] is None]
    candidates = _candidates(table, chosen) if open_sides else []
    for side in () if wanted.other_languages else open_sides:
        if wanted.languages[side] and any(_language_of(table, column) for column in candidates):
            raise UserError(
                f"{table.name} has no column in the language '{wanted.languages[side]}'. Correct --source-lang and "
                f"--target-lang, or give {_COLUMN_OPTIONS}: {table.list_columns()}."
            )
    if len(candidates) != len(open_sides):
        raise _unclear_columns(table, candidates)
    remaining = iter(candidates)
    return [next(remaining) if column is None else column for column in chosen]


def _unclear_columns(table: Table, candidates: Sequence[int]) -> UserError:
    if table.width == 1:
        return UserError(
            f"{table.name} has one column, and a file of pairs has two. Put a tab between the source and the target, "
            "or give a file for each language, as in --train SRC TGT."
        )
    has_languages = any(_language_of(table, column) for column in candidates)
    options = f"--source-lang and --target-lang, or {_COLUMN_OPTIONS}" if has_languages else _COLUMN_OPTIONS
    return UserError(
        f"{table.name}: it is not clear which two columns hold the pairs. Give {options}, by name or number: "
        f"{table.list_columns()}."
    )


def misplaced_languages(sides: Sequence[Iterable[str]], languages: Sequence[str | None]) -> int:
    """How many of the two languages are found in a sample of the other side's lines, and not in their own."""
    texts = [" ".join(lines)[:5000] for lines in sides]
    if not any(languages) or min(map(len, texts)) < _ENOUGH_TO_IDENTIFY:
        return 0
    import py3langid

    found = [(py3langid.classify(text)[0],) for text in texts]
    wanted = [names.language_tag(code or "")[:1] for code in languages]
    return sum(found[1 - side] == wanted[side] != found[side] for side in (0, 1))


class PairFile:
    """A file of sentence pairs, opened far enough to choose its two columns. The choice is logged.

    Attributes:
        languages: The codes of the source and the target, where the columns' names show them.

    Example:
        pairs = PairFile(Path("memory.tmx"), PairColumns(languages=("en", "de")))
        for english, german in pairs.read():
            print(english, german)
    """

    def __init__(self, path: Path, wanted: PairColumns = PairColumns(), encoding: str = "utf-8") -> None:
        table = open_table(path, name_counter([*wanted.columns, *wanted.languages], parallel=True), encoding)
        if not table.sample:
            raise UserError(f"{table.name} has no pairs. Check the file.")
        self._table = table
        self._columns = _choose_columns(table, wanted)
        source, target = self._columns
        if source == target:
            raise UserError(
                f"{table.name}: column {table.column_title(source)} would be both source and target, and the task "
                f"would be to copy. Give two columns with {_COLUMN_OPTIONS}: {table.list_columns()}."
            )
        self.languages = (_language_of(table, source), _language_of(table, target))
        is_guess = not any((*wanted.columns, *self.languages, wanted.other_languages))
        if is_guess and misplaced_languages(list(map(table.values, self._columns)), wanted.languages):
            raise UserError(
                f"{table.name}: to judge by their words, the columns are in the opposite order to the languages. "
                f"If so, give --source-column {target + 1} --target-column {source + 1}, and if not, the reverse."
            )
        self._log_choice()

    def read(self, compose: bool = True, note_no_breaks: bool = False) -> Iterator[tuple[str, str]]:
        """The (source, target) pairs, as a stream. Call it once. The arguments are those of `segments.read_pairs`.

        Blank rows are left out, as are the units of a TMX that lack one of the languages. A missing value is blank.
        """
        table = self._table
        incomplete = 0
        for line, cells in table.rows(self._columns):
            if not cells:
                continue
            source, target = (one_line(unless_missing(cell)).strip(" ") for cell in cells)
            if isinstance(table, TmxTable) and not (source and target):
                incomplete += 1
                continue
            if note_no_breaks and has_no_break(source + target):
                warn_of_no_break(table.name, line)
                note_no_breaks = False
            yield composed(source), composed(target) if compose else target
        if incomplete:
            logger.warning("%s: %d units lack one of the two languages, and are left out.", table.name, incomplete)

    def _log_choice(self) -> None:
        table = self._table
        source, target = map(table.column_title, self._columns)
        choice = f"{table.name}: the source is column {source} and the target is column {target}."
        if table.header:
            logger.info("%s", choice)
            return
        first_row = table.sample[0]
        first_pair = " and ".join(f"'{one_line(first_row.cells[column]):.40}'" for column in self._columns)
        logger.info(
            "%s There is no header that is known, so line %d is a pair: %s. To choose otherwise, give %s.",
            *(choice, first_row.line, first_pair, _COLUMN_OPTIONS),
        )
