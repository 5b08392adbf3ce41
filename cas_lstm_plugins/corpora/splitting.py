"""Cutting a line that is too long for a model."""

import re

from cas_lstm_plugins.corpora.subwords import Subwords

_SENTENCE_END = re.compile(r"""[.!?\u2026]+["'\u2019\u201c\u201d\u00ab\u00bb)\]]* |[\u3002\uff01\uff1f]+ ?""")


def _sentences(line: str) -> list[str]:
    # A lower-case word after the stop suggests an abbreviation, unless the whole line is lower-cased.
    cased = line != line.lower()
    ends = [
        end.end() for end in _SENTENCE_END.finditer(line) if not (cased and line[end.end() : end.end() + 1].islower())
    ]
    parts = (line[start:end].strip() for start, end in zip([0, *ends], [*ends, len(line)], strict=True))
    return [part for part in parts if part]


def split_line(line: str, subwords: Subwords, limit: int) -> list[list[int]]:
    """A tidy line as encoded parts of at most `limit` pieces: its sentences, cut further at spaces where need be."""
    parts = []
    for pieces in subwords.encode(_sentences(line)):
        start = 0
        while (left := len(pieces) - start) > limit:
            # Even shares, so that no part is a stray word or two.
            share = -(-left // -(-left // limit))
            cuts = range(start + share, start, -1)
            end = next((cut for cut in cuts if subwords.starts_word(pieces[cut])), start + share)
            parts.append(pieces[start:end])
            start = end
        parts.append(pieces[start:])
    return parts
