"""The sentences in WMT's SGML, and in IWSLT's XML and tagged lines."""

import html
import logging
import re
from collections.abc import Iterable, Iterator

from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

_SGML_START = re.compile(r"\s*<(\?xml|!doctype\s+mteval|mteval|srcset|refset|tstset)\b", re.IGNORECASE)
_TAGGED_START = re.compile(r"\s*<(url>[^<]*</url>|doc\s+docid=[^>]*>)\s*$", re.IGNORECASE)
_TALK_TAG = re.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b[^>]*>")
_TITLE_TAG = re.compile(r"</?(title|description)>")
_SIDE_TAG = re.compile(r"<(src|ref)[\s>]")
_SEG_TAG = re.compile(r"(</?seg(?:\s[^<>]*)?/?>)", re.IGNORECASE)
# Only with the semicolon: these files hold bare ampersands, as in "R&D", so no XML parser reads them.
_ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")


def _unescape(text: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


class _SegmentParser:
    """Collects the text of `<seg>` elements, which may run over several lines."""

    def __init__(self, name: str, keep_entities: bool) -> None:
        self.name = name
        self.keep_entities = keep_entities
        self.line_number = 0
        self.last_opened = 0  # the line of the latest <seg>
        self.parts: list[str] | None = None  # of the segment that is open
        self.sides: set[str] = set()

    def feed(self, line: str) -> Iterator[str]:
        """The segments that end in the next line."""
        self.line_number += 1
        for position, piece in enumerate(_SEG_TAG.split(line + "\n")):
            is_tag = position % 2 == 1
            if is_tag:
                yield from self._take_tag(piece)
            elif self.parts is not None:
                self.parts.append(piece)
            else:
                self._note_sides(piece)

    def close(self) -> None:
        """Raises if the file ended inside a segment, or had none."""
        if self.parts is not None:
            raise UserError(
                f"{self.name}, line {self.last_opened}: this <seg> is never closed. "
                "The file may be cut short; copy it again."
            )
        if not self.last_opened:
            raise UserError(f"{self.name} is XML or SGML with no <seg> elements. Give plain text, one sentence a line.")

    def _take_tag(self, tag: str) -> Iterator[str]:
        is_closing = tag.startswith("</")
        if is_closing != (self.parts is not None):
            raise UserError(
                f"{self.name}, line {self.line_number}: <seg> and </seg> do not pair up. Mend the tags there."
            )
        if not is_closing:
            self.parts = []
            self.last_opened = self.line_number
        if is_closing or tag.endswith("/>"):
            text = "".join(self.parts or [])
            if not self.keep_entities:
                text = _unescape(text)
            yield text.replace("\n", " ").strip()
            self.parts = None

    def _note_sides(self, markup: str) -> None:
        self.sides.update(_SIDE_TAG.findall(markup))
        if len(self.sides) > 1:
            raise UserError(
                f"{self.name}, line {self.line_number}: holds both languages, as WMT's XML does. Write each to a file "
                "of its own, for example with `wmt-unwrap` from WMT's format tools."
            )


def has_markup(first_line: str) -> bool:
    """Whether a file's first line with text opens one of these formats."""
    return bool(_SGML_START.match(first_line) or _TAGGED_START.match(first_line))


def without_markup(
    blocks: Iterable[list[str]], first_line: str, name: str, titles: bool, keep_entities: bool
) -> Iterator[list[str]]:
    """The segments in blocks of lines for which `has_markup`. With `titles`, those of IWSLT's talks are text too."""
    if _SGML_START.match(first_line):
        parser = _SegmentParser(name, keep_entities)
        for block in blocks:
            yield [segment for line in block for segment in parser.feed(line)]
        parser.close()
        return
    if not titles:
        logger.warning("%s is in IWSLT's format, so its tagged lines are left out.", name)
    for block in blocks:
        lines = [_TITLE_TAG.sub("", line) for line in block] if titles else block
        yield [line for line in lines if not _TALK_TAG.match(line)]
