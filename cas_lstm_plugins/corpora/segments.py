"""The sentences of a translation corpus: plain lines, WMT's SGML, or IWSLT's XML and tagged lines."""

import html
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from cas_lstm_plugins.corpora.text import NO_BREAK_SPACES, STDIN, name_of, read_blocks
from cas_lstm_plugins.errors import UserError

logger = logging.getLogger(__name__)

_SGML_START = re.compile(r"\s*<(\?xml|!doctype\s+mteval|mteval|srcset|refset|tstset)\b", re.IGNORECASE)
_TAGGED_START = re.compile(r"\s*<(url>[^<]*</url>|doc\s+docid=[^>]*>)\s*$", re.IGNORECASE)
_TALK_TAG = re.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b[^>]*>")
_TITLE_TAG = re.compile(r"</?(title|description)>")
_NO_BREAK = re.compile(f"[{NO_BREAK_SPACES}]")
_SIDE_TAG = re.compile(r"<(src|ref)[\s>]")
_SEG_TAG = re.compile(r"(</?seg(?:\s[^<>]*)?/?>)", re.IGNORECASE)
# Only with the semicolon: these files hold bare ampersands, as in "R&D", so no XML parser reads them.
_ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")


def _unescape(text: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text).replace("\n", " ").strip()


def _sgml_blocks(name: str, blocks: Iterable[list[str]]) -> Iterator[list[str]]:
    text: list[str] | None = None
    sides: set[str] = set()
    number = opened = 0
    for block in blocks:
        segments = []
        for line in block:
            number += 1
            for n, part in enumerate(_SEG_TAG.split(line + "\n")):
                if n % 2 == 0:
                    if text is not None:
                        text.append(part)
                    elif len(sides := sides | set(_SIDE_TAG.findall(part))) > 1:
                        raise UserError(
                            f"{name}, line {number}: holds both languages. Write each to a file of its own."
                        )
                elif part.startswith("</") == (text is None):
                    raise UserError(f"{name}, line {number}: <seg> and </seg> do not pair up. Mend the tags there.")
                elif text is None and not part.endswith("/>"):
                    text, opened = [], number
                else:
                    segments.append(_unescape("".join(text or [])))
                    text, opened = None, number
        yield segments
    if text is not None:
        raise UserError(f"{name}, line {opened}: this <seg> is never closed. The file may be cut short; copy it again.")
    if not opened:
        raise UserError(f"{name} is XML or SGML with no <seg> elements. Give plain text, one sentence a line.")


def _noting_no_breaks(name: str, blocks: Iterator[list[str]]) -> Iterator[list[str]]:
    done = 0
    for block in blocks:
        if number := next((n for n, line in enumerate(block, done + 1) if _NO_BREAK.search(line)), 0):
            logger.warning("%s, line %d: a no-break space is kept, and does not part words.", name, number)
            yield from itertools.chain([block], blocks)
            return
        done += len(block)
        yield block


def read_segment_blocks(
    path: Path, encoding: str = "utf-8", titles: bool = False, note_no_breaks: bool = False
) -> Iterator[list[str]]:
    """`read_blocks`, with the markup taken out if the first line that has text shows any.

    With `titles`, the titles and descriptions of IWSLT's talks are text. With `note_no_breaks`, the first no-break
    space draws a warning: it looks like any other, and is not.
    """
    blocks, head, first = read_blocks(path, encoding), [], ""
    for block in blocks:
        head.append(block)
        if first := next((line for line in block if line.strip()), ""):
            break
    everything: Iterator[list[str]] = itertools.chain(head, blocks)
    if note_no_breaks:
        everything = _noting_no_breaks(name_of(path), everything)
    if _SGML_START.match(first):
        yield from _sgml_blocks(name_of(path), everything)
    elif _TAGGED_START.match(first):
        if titles:
            everything = ([_TITLE_TAG.sub("", line) for line in block] for block in everything)
        else:
            logger.warning("%s is in IWSLT's format, so its tagged lines are left out.", name_of(path))
        yield from ([line for line in block if not _TALK_TAG.match(line)] for block in everything)
    else:
        yield from everything


def read_segments(
    path: Path, encoding: str = "utf-8", titles: bool = False, note_no_breaks: bool = False
) -> Iterator[str]:
    """`read_segment_blocks`, a segment at a time."""
    return itertools.chain.from_iterable(read_segment_blocks(path, encoding, titles, note_no_breaks))


def read_pairs(
    source: Path,
    target: Path,
    encoding: str = "utf-8",
    allow_empty: bool = False,
    titles: bool = False,
    note_no_breaks: bool = False,
) -> Iterator[tuple[str, str]]:
    """The segments of two files side by side. Raises if they are empty, or once it is clear that the counts differ."""
    if source == target == STDIN:
        raise UserError("Only one side can come from standard input. Name a file for the other.")
    sides = [read_segments(path, encoding, titles, note_no_breaks) for path in (source, target)]
    count = 0
    for left, right in itertools.zip_longest(*sides):
        if left is None or right is None:
            surplus = Counter(bool(line.strip()) for line in itertools.chain([left or right or ""], *sides))
            if count and not surplus[True]:
                longer = name_of(target if left is None else source)
                logger.warning("%s goes on after the other side ends, with blank lines, which are left out.", longer)
                return
            lefts, rights = (count + surplus.total() * (line is not None) for line in (left, right))
            raise UserError(
                f"{name_of(source)} has {lefts} lines but {name_of(target)} has {rights}. "
                "Line N of one must go with line N of the other; look for a missing, split or extra line."
            )
        count += 1
        yield left, right
    if not count and not allow_empty:
        raise UserError(f"{name_of(source)} and {name_of(target)} are empty. Give one sentence on each line.")
