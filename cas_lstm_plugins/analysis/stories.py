"""Stimuli from a table: a sentence, a phrase or a word in each row, perhaps in stories, with columns to carry along."""

# ruff: noqa: RUF001 (quotation marks are the subject here)

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import regex

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.files.segments import note_missing_header, one_line
from cas_lstm_plugins.text.scripts import UNSPACED_LETTER
from cas_lstm_plugins.text.sentences.splitting import split_sentences
from cas_lstm_plugins.text.tables.names import TEXT_NAMES, name_key
from cas_lstm_plugins.text.tables.opening import name_counter, open_table
from cas_lstm_plugins.text.tables.table import Table
from cas_lstm_plugins.text.vocabularies.subwords import split_words, tidy

logger = logging.getLogger(__name__)

_TEXT_NAMES = (*TEXT_NAMES, "word")
_FEWEST_ROWS_TO_WARN = 10
_NEARLY_ALL = 0.9
_FINAL_MARK = regex.compile(r"[\p{Sentence_Terminal}\u2026]\p{Sentence_Break=Close}*$")

# The kinds of joint between two rows, where ordinary text has no space. Each mark in _SOMETIMES_SPACED is a kind too.
PUNCTUATION = "punctuation"
_SCRIPT = "words of a script without spaces"
_SOMETIMES_SPACED = "?!:;%«»"  # as in French
_OPENING = regex.compile(r"[\p{Ps}¿¡$£]+")
_CLOSING = regex.compile(r"(?:(?![\p{Ps}\p{Pd}¿¡&@#*/\\§•_])\p{P})+")
_CLITIC = regex.compile(  # two words with a space between them, of which one leans on the other
    r"""
    \S+[ ] (?i: n['’]t | ['’](?:s|re|ve|ll|d|m) ) \p{P}*  # English
    | \S+[ ] (?:-t)? -(?:je|tu|ils?|elles?|on|[nv]ous|ce|moi|toi|l[aeà]|les|lui|leur|ci|y|en) \p{P}*  # French
    | \p{P}* (?i: [cdjlmnst] | \w*qu | un | (?:a|da|de|ne|su|que)ll ) ['’][ ] (?i:[aeiouyhàâéèêîôœ])\S*  # and Italian
    | [\p{Lu}\d]\w*[ ] ['’] (?: n?[dt][ae]n? | y?[aeıiuü] | n?[ıiuü]n | y?l[ae] ) \p{P}*  # Turkish, after a name
    """,
    regex.VERBOSE,
)
_UNSPACED = regex.compile(rf"{UNSPACED_LETTER}|[\u3001-\u303f\uff01-\uff65]")  # with their punctuation
_QUOTE = regex.compile(r"""``|''|["“”„«»‹›'‘’‚`]""")
_QUOTE_FAMILIES = (('"', "“", "”", "„", "``", "''"), ("«", "»"), ("‹", "›"), ("'", "‘", "’", "‚", "`"))


@dataclass(frozen=True, kw_only=True)
class Stimulus:
    """A row of a table, or a line of plain text."""

    number: int  # from 1; a table's header does not count
    line: int  # in its file, for messages
    text: str
    story: tuple[str, ...] = ()
    kept: Sequence[str] = ()  # the cells to carry along
    sentence: int | None = None  # in its story, from 1
    joint: str | None = None  # of what kind, if ordinary text has no space between it and the row before


Passage = list[Stimulus]  # what a model reads as one line


def _text_column(table: Table, given: str | None) -> int:
    if given:
        return table.find_column(given)
    usual = [column for column, name in enumerate(table.header) if name_key(name) in _TEXT_NAMES]
    if len(usual) != 1:
        raise UserError(f"Which column of {table.name} has the text? Give --text-column: {table.list_columns()}.")
    return usual[0]


def joined_words(passage: Passage, is_joined: Callable[[str], bool]) -> list[list[str]]:
    """What stands between the spaces of a passage, in parts: one for each row that it comes from.

    Example:
        The rows "It", "is", "n't" and "." give `[["It"], ["is", "n't", "."]]`, if every kind of joint `is_joined`.
    """
    words: list[list[str]] = []
    for row in passage:
        own = [[word] for word in split_words(row.text)]
        if words and own and row.joint and is_joined(row.joint):
            words[-1] += own.pop(0)
        words += own
    return words


class _Quotes:
    """Follows a story's quotation marks, since most can open or close: „so“ and “so”, «so» and »so«, "so"."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, ...], str] = {}  # the mark that opened, by its family

    def opens(self, word: str, before: str) -> bool:
        """Whether `word` is a quotation mark that opens. Every word must be shown, in order."""
        has_letter = any(map(str.isalnum, word))
        opens = False
        for found in _QUOTE.finditer(word):
            mark = found[0]
            family = next(family for family in _QUOTE_FAMILIES if mark in family)
            is_after_letter = any(map(str.isalnum, word[: found.start()]))
            is_before_letter = any(map(str.isalnum, word[found.end() :]))
            if has_letter:
                if is_before_letter and (is_after_letter or _CLITIC.fullmatch(f"{before} {word}")):
                    continue  # an apostrophe
                opens = is_before_letter
            elif family in self._open:  # a quotation that runs over paragraphs opens again in each
                opens = mark == self._open[family] and mark not in "\"”'’"
            else:
                is_possessive = mark == "’" or (mark == "'" and before.endswith("s"))
                opens = mark != "''" and not is_possessive
            if opens:
                self._open[family] = mark
            else:
                self._open.pop(family, None)
        return opens and not has_letter


def _with_joints(rows: Iterable[Stimulus]) -> Iterator[Stimulus]:
    """A story's rows, of which some may be tokens: a mark or a clitic that ordinary text attaches to a word."""
    quotes = _Quotes()
    last = ""
    last_opens = False
    for row in rows:
        words = split_words(row.text)
        if not words:
            continue
        opening = [
            quotes.opens(word, before) or bool(_OPENING.fullmatch(word))
            for before, word in itertools.pairwise([last, *words])
        ]
        first = words[0]
        joint: str | None
        if last_opens:
            joint = last if last in _SOMETIMES_SPACED else PUNCTUATION
        elif _CLOSING.fullmatch(first) and not opening[0]:
            joint = first if first in _SOMETIMES_SPACED else PUNCTUATION
        elif _CLITIC.fullmatch(f"{last} {first}"):
            joint = PUNCTUATION
        else:
            joint = _SCRIPT if _UNSPACED.match(last[-1:]) and _UNSPACED.match(first) else None
        yield dataclasses.replace(row, joint=joint if last else None)
        last, last_opens = words[-1], opening[-1]


def _letters(text: str) -> int:
    return len("".join(tidy(text).split()))


def _sentences(story: Iterable[Stimulus]) -> Iterator[Passage]:
    """A story's rows, cut where a sentence ends between two of them, and never before a mark that belongs to it."""
    rows = list(_with_joints(story))
    text = " ".join(map("".join, joined_words(rows, lambda joint: True)))
    sentence_ends = set(itertools.accumulate(map(_letters, split_sentences(tidy(text)))))
    row_ends = itertools.accumulate(_letters(row.text) for row in rows)
    passage: Passage = []
    has_ended = False
    for row, end in zip(rows, row_ends, strict=True):
        if has_ended and row.joint in (None, _SCRIPT):
            yield passage
            passage = []
            has_ended = False
        passage.append(row)
        has_ended = has_ended or end in sentence_ends
    if passage:
        yield passage


def _numbered(passages: Iterable[Passage]) -> Iterator[Passage]:
    for _, story in itertools.groupby(passages, key=lambda passage: passage[0].story):
        for number, passage in enumerate(story, 1):
            yield [dataclasses.replace(row, sentence=number) for row in passage]


class StimulusTable:
    """A table of stimuli. Columns are given by name, or by number from 1.

    Args:
        path: The file.
        text_column: By default the one with a usual name, such as "sentence" or "word".
        story_columns: Neighbouring rows that agree in all of these make a story. They are carried along too.
        keep_columns: Those to carry along.
        encoding: The file's.

    Attributes:
        kept_names: The names of the columns that are carried along.
    """

    def __init__(
        self,
        path: Path,
        text_column: str | None,
        story_columns: Sequence[str],
        keep_columns: Sequence[str],
        encoding: str,
    ) -> None:
        kept = [*story_columns, *keep_columns]
        table = open_table(path, name_counter([text_column, *kept, "word"]), encoding, one_column=not kept)
        if not table.width:
            raise UserError(f"{table.name} is empty. Give a table with a sentence or a word in each row.")
        self._table = table
        self._text = _text_column(table, text_column)
        self._kept = list(dict.fromkeys(map(table.find_column, kept)))
        self._story_width = len(set(map(table.find_column, story_columns)))  # they are the first of those
        self.kept_names = [table.header[column] if table.header else f"column_{column + 1}" for column in self._kept]
        note_missing_header(table)

    def passages(self, continuous: bool) -> Iterator[Passage]:
        """If there are stories, or the text is `continuous`, rows of words or phrases are joined into sentences."""
        name = self._table.name
        sample = self._table.values(self._text)
        has_word_rows = sum(len(split_words(text)) == 1 for text in sample) >= _NEARLY_ALL * len(sample)
        if self._story_width or continuous:
            ended = sum(bool(_FINAL_MARK.search(text)) for text in sample)
            # With no mark anywhere, only the rows can say where a continuous text's sentences end.
            has_sentence_rows = ended >= _NEARLY_ALL * len(sample) or (continuous and not ended)
            if has_word_rows or not has_sentence_rows:
                logger.info("The rows of %s are read as running text, and cut into sentences at its marks.", name)
                stories = itertools.groupby(self._stimuli(), key=lambda stimulus: stimulus.story)
                return _numbered(sentence for _, rows in stories for sentence in _sentences(rows))
            how = "after those before it" if continuous else "on its own, since there is no --continuous"
            logger.info("Each row of %s is a whole sentence, and is read %s.", name, how)
            return _numbered([stimulus] for stimulus in self._stimuli())
        if has_word_rows and len(sample) >= _FEWEST_ROWS_TO_WARN:
            logger.warning("%s has a word in each row, which is read with no context. See --story-column.", name)
        return ([stimulus] for stimulus in self._stimuli())

    def rows(self, other_column: str | None = None) -> Iterator[tuple[list[str], Sequence[str]]]:
        """Each row's text, with that of any other column, and its kept cells. An empty text is a text too."""
        columns = [self._text, *([self._table.find_column(other_column)] if other_column else [])]
        for _, cells in self._table.rows([*columns, *self._kept], optional=self._kept):
            if cells:
                yield list(map(one_line, cells[: len(columns)])), cells[len(columns) :]

    def _stimuli(self) -> Iterator[Stimulus]:
        current = None
        seen: set[tuple[str, ...]] = set()
        for number, (line, cells) in enumerate(self._table.rows([self._text, *self._kept], optional=self._kept), 1):
            if not cells or not cells[0].strip():
                continue
            text, *kept = cells
            story = tuple(cell.strip() for cell in kept[: self._story_width])
            if story != current:
                self._check_new_story(story, seen, line)
                current = story
                seen.add(story)
            yield Stimulus(number=number, line=line, text=one_line(text), story=story, kept=kept)

    def _check_new_story(self, story: tuple[str, ...], seen: set[tuple[str, ...]], line: int) -> None:
        place = f"{self._table.name}, line {line}"
        if not all(story):
            raise UserError(f"{place}: the story is missing. Give it in every row.")
        if story in seen:
            raise UserError(
                f"{place}: the story '{', '.join(story)}' goes on after another. Sort the rows into reading order, "
                "or add a further --story-column that tells the two apart."
            )


def line_passages(blocks: Iterable[list[str]]) -> Iterator[list[Passage]]:
    """Blocks of plain lines, with each line as a passage."""
    done = 0
    for block in blocks:
        yield [[Stimulus(number=number, line=number, text=line)] for number, line in enumerate(block, done + 1)]
        done += len(block)
