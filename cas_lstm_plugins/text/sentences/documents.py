"""The shape of a document: which lines are prose, which marks begin them, and which lines belong together.

Plain text, Markdown, SRT and WebVTT are read a line at a time, so a pipe is answered as it arrives.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

logger = logging.getLogger(__name__)

SHAPES = ("text", "markdown", "lines")
_FILLER = "\u2060"  # an invisible character, for a line that must not be blank

_QUOTING = r"[\s\ufeff>]*+"
_COUNTER = r"(?:\d{1,3}(?:\.\d{1,3})*|[A-Za-z]|[ivx]{2,5}|[IVX]{2,5})"
_ITEM = (
    rf"(?:[-*+\u2022\u25e6\u2023\u25aa\u00b7\u2013\u2014]|\(?{_COUNTER}\)|(?:\d{{1,3}}\.)+"
    rf"|(?:{_COUNTER}\.|\d(?:\.\d\d?)+)(?=\s+\p{{Lu}}[^.]))"  # before a capital that is no initial
)
_CHINESE_ITEM = (
    r"(?:[\d\u4e00\u4e8c\u4e09\u56db\u4e94\u516d\u4e03\u516b\u4e5d\u5341]{1,3}[\u3001\uff0e](?!\d)|[\u2460-\u2473])"
)
_LINE_MARKS = regex.compile(
    rf"{_QUOTING}(?P<marks>(?:(?:{_ITEM}|#{{1,6}}|\[[ xX]\]|\[\^\w+\]:)\s[\s>]*+)*+"
    rf"(?:{_CHINESE_ITEM}|[IVX]{{2,5}}\s*$)?)"
)
_LETTER = regex.compile(r"\p{L}")
_TIMES = regex.compile(r"\s*[\d:]+[.,]\d+\s*-->\s*[\d:]+[.,]\d+")
_WEBVTT = regex.compile(r"\ufeff?WEBVTT(?:\s|$)")
_SPEAKER = regex.compile(r"\s*(?:\p{Pd}\s*)?\p{Lu}[\p{Lu} .]{1,30}:\s+")
_NEW_TURN = regex.compile(r"\s*(?:<(?!v[ .])[^<>]{1,80}>\s*)*(?:[\p{Pd}\p{So}\p{Ps}]|<v[ .])")
_ENDS_TURN = regex.compile(r"(?r)[\p{So}\p{Pe}](?:\s|</\w+>)*")  # a song, or a sound in brackets
_FIRST_KEY = regex.compile(r"(?:[a-z_][\w-]*|Title)(?::(?:\s|$)| = )")  # of front matter, unlike what follows a rule
_MORE_YAML = regex.compile(r"[\w-]+(?::(?:\s|$)| = )|[ \t\[]|- |#|$")
_LINK_DEFINITION = regex.compile(r"""\s{0,3}\[[^\]^]+\]:\s*(?=\S*[./#]\w)\S+(?:\s+["'(].*["')])?\s*$""")
_CALLOUT = regex.compile(r"\s*(?::::|!!! )")
_BACKTICKS = regex.compile(r"(`{3,}+|~{3,}+(?=\s*\w+\s*$))[^`]*$")
_OTHER_FENCE = regex.compile(r"(~{3,}+|\$\$(?=\s*$))")  # outside Markdown, a row of tildes is a rule
_RAW_HTML = regex.compile(r"<!--|<(script|style|pre)[\s>]", regex.IGNORECASE)
_STANDS_ALONE = regex.compile(r"\s*(?:#|\||>\s*\[!|</?(?:h\d|p|div|li|t[dhr])\b)|.*(?:  |\\|\|)$")


class Stretch(NamedTuple):
    text: str
    is_prose: bool  # otherwise it is copied


@dataclass
class Passage:
    """A line, or the lines of a subtitle or of a Markdown paragraph, which a sentence may run across."""

    number: int  # of its first line, from 1
    stretches: list[Stretch] = field(default_factory=list)
    line_count: int = 1

    @property
    def text(self) -> str:
        return "".join(stretch.text for stretch in self.stretches)

    def lines(self, translation: str) -> list[str]:
        """A translation that has the passage's line breaks, as its lines. A blank one would end a subtitle."""
        if self.line_count == 1:
            return [translation]
        return [line if line.strip() else line + _FILLER for line in translation.split("\n")]


def _marks(line: str) -> regex.Match[str]:
    marks = _LINE_MARKS.match(line)
    assert marks  # they may be empty
    return marks


class _Reader:
    """Follows a document's state from line to line."""

    def __init__(self, markdown: bool) -> None:
        self._markdown = markdown
        self._number = 0
        self._filled_lines = 0
        self._previous = ""
        self._subtitles: str | None = None  # "srt" or "webvtt"
        self._in_cue = False
        self._in_front_matter = False
        self._list_indent = 0  # of the text of the last item
        self._in_indented_code = False
        self._block_end: regex.Pattern[str] | None = None  # of the code that is being copied
        self.block_start = 0  # the line of that code's opening fence
        self.is_open = False  # whether the next line may go on with the last one's sentence

    def read(self, line: str) -> tuple[int, bool]:
        """Where the next line's prose begins, and whether it goes on with the line before it."""
        self._number += 1
        self._filled_lines += bool(line.strip())
        if self._filled_lines == 1 and _WEBVTT.match(line):
            self._subtitles = "webvtt"
        elif self._filled_lines <= 2 and _TIMES.match(line):
            self._subtitles = self._subtitles or "srt"

        marks = _marks(line)
        if self._subtitles:
            is_prose = self._is_subtitle(line)
            may_wrap = not _ENDS_TURN.match(line)
            starts_afresh = bool(_NEW_TURN.match(line) or _SPEAKER.match(line))
        else:
            is_prose = not self._is_code(line, marks)
            may_wrap = self._markdown and not _STANDS_ALONE.match(line)
            starts_afresh = bool(marks["marks"]) or line.lstrip().startswith(("|", "<"))
            starts_afresh |= line.lstrip().startswith(">") and not self._previous.lstrip().startswith(">")
        speaker = _SPEAKER.match(line) if self._subtitles else None
        start = (speaker or marks).end() if is_prose else len(line)
        has_words = bool(_LETTER.search(line, start))
        goes_on = self.is_open and has_words and not starts_afresh
        self.is_open = has_words and may_wrap
        self._previous = line
        return start, goes_on

    def _is_subtitle(self, line: str) -> bool:
        if _TIMES.match(line):
            self._in_cue = True
            return False
        self._in_cue = self._in_cue and bool(line.strip())
        return self._in_cue or self._subtitles == "srt"  # WebVTT also has notes, styles and the cues' names

    def _is_code(self, line: str, marks: regex.Match[str]) -> bool:
        content = line[marks.end() :]
        if self._block_end:
            if self._block_end.search(line):
                self._block_end, self.block_start = None, 0
            return True
        begins_front_matter = self._number == 2 and self._previous.rstrip() in ("---", "+++") and _FIRST_KEY.match(line)
        self._in_front_matter = bool(begins_front_matter or (self._in_front_matter and _MORE_YAML.match(line)))
        if self._in_front_matter:
            return True
        if fence := _BACKTICKS.match(content) or (self._markdown and _OTHER_FENCE.match(content)):
            self._block_end = regex.compile(rf"^{_QUOTING}{regex.escape(fence[1][0])}{{{min(len(fence[1]), 99)},}}\s*$")
        elif html := _RAW_HTML.match(content):
            end = regex.compile(f"</{html[1]}>" if html[1] else "-->", regex.IGNORECASE)
            if end.search(content):
                return html[1] is not None
            self._block_end = end
        if self._block_end:
            self.block_start = self._number
            return True
        if self._markdown and _CALLOUT.match(line):
            return True
        return self._is_indented_code(line, marks) or bool(_LINK_DEFINITION.match(line))

    def _is_indented_code(self, line: str, marks: regex.Match[str]) -> bool:
        if not self._markdown or not line.strip():
            return False
        indent = len(line.expandtabs(4)) - len(line.expandtabs(4).lstrip())
        may_be_code = self._in_indented_code or not self._previous.strip()
        self._in_indented_code = may_be_code and indent >= self._list_indent + 4
        if not self._in_indented_code and (marks["marks"] or not indent):
            self._list_indent = marks.end() if marks["marks"] and not line.startswith("#") else 0
        return self._in_indented_code


def _whole_document(text: str) -> list[Stretch]:
    """A string with line breaks in it is a document of its own."""
    stretches = []
    for block in read_passages([text.split("\n")], "markdown"):
        for passage in block:
            stretches += [*passage.stretches, Stretch("\n", is_prose=False)]
    return stretches[:-1]


def read_passages(blocks: Iterable[Sequence[str]], shape: str, join_lines: bool = True) -> Iterator[list[Passage]]:
    """Blocks of a document's lines, as blocks of passages.

    Args:
        blocks: Lines with no line ends.
        shape: With "text", subtitles and fenced code are recognised. "markdown" also has wrapped paragraphs and
            indented code. With "lines", no line has any bearing on another.
        join_lines: Whether a passage may have several lines.
    """
    reader = _Reader(markdown=shape == "markdown")
    passages: list[Passage] = []
    wrapped: list[list[str]] = []  # for each passage, the lines that go on with its first
    number = 0

    def finished(count: int) -> list[Passage]:
        done = passages[:count]
        for passage, lines in zip(done, wrapped, strict=False):
            if lines:
                passage.stretches[-1] = Stretch("\n".join([passage.stretches[-1].text, *lines]), is_prose=True)
                passage.line_count += len(lines)
        del passages[:count], wrapped[:count]
        return done

    for block in blocks:
        for line in block:
            number += 1
            start, goes_on = (
                (_marks(line).end(), False) if shape == "lines" else reader.read("" if "\n" in line else line)
            )
            if goes_on and join_lines:
                wrapped[-1].append(line)
                continue
            if "\n" in line:
                stretches = _whole_document(line)
            else:
                stretches = [Stretch(line[:start], is_prose=False), Stretch(line[start:], is_prose=True)]
            passages.append(Passage(number, stretches))
            wrapped.append([])
        if done := finished(len(passages) - (reader.is_open and join_lines)):
            yield done
    if passages:
        yield finished(len(passages))
    if reader.block_start:
        logger.warning("Line %d opens a block of code that never ends, so the rest was copied.", reader.block_start)
