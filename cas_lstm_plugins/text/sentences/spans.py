"""What must come through a translation unchanged: finding it in a sentence, and putting it back.

An address or a placeholder does the work of a word, so the model reads a stand-in for it. Markup is taken out. What the
model does not place itself is placed by the word alignment.
"""

import enum
import html
import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from cas_lstm_plugins.text.scripts import UNSPACED_LETTER

_BLOCK_TAGS = (
    "p|div|br|hr|h[1-6]|[uod]l|li|d[td]|table|t[dhr]|thead|tbody|caption|title|head|body|html|blockquote|summary|"
    "details|option|button|label|section|article|nav|header|footer|main|figure|figcaption|form"
)
# Hosts and files. Those that are also common words, such as "it" and "es", count only before a path.
_ENDINGS = (
    "com|org|net|edu|gov|int|info|biz|io|ai|app|dev|online|site|shop|example|eu|de|uk|fr|nl|ch|pl|cz|ru|ua|cn|jp|kr|"
    "br|mx|ca|au|nz|dk|fi|gr|tr|hu|pt|tv|txt|md|pdf|docx?|xlsx?|pptx?|csv|tsv|json|xml|html?|ya?ml|toml|ini|cfg|log|"
    "py|js|ts|css|sh|cpp|rs|java|php|exe|zip|tar|gz|png|jpe?g|gif|svg|mp[34]|wav"
)
# A tag with a capital has values, or it is prose in angle brackets.
_ATTRIBUTES = r"""(?:[\s.](?:"[^"\n]{0,2000}+"|[^<>\n]){0,2000}+)?/?"""
_TAG = r"(?!\p{Lu}\p{Ll}[^=>]{0,200}+(?<=\s[^=>]{1,200})>)(?P<tag>[A-Za-z][\w:-]{0,40}+|\d)"
_IN_ADDRESS = rf"""(?:(?!{UNSPACED_LETTER})[^\s<>"`()\[\]{{}}\p{{Pi}}\p{{Pf}}\u3000-\u303f\uff00-\uff65])"""
_PATH = (
    rf"(?:{_IN_ADDRESS}|(?<=[/=])(?:{UNSPACED_LETTER}++|\{{\w++\}})|\({_IN_ADDRESS}{{0,200}}+\)|\[\w?\](?==))*"
    r"(?<![.,;:!?'*_~\u2026\u0964\u061f\u060c])"
)
_SPACED = r"\p{Latin}\p{Greek}\p{Cyrillic}\d"  # the letters of names, which Chinese text may touch
_FIRST = rf"(?<![{_SPACED}])"
_LAST = rf"(?![{_SPACED}])"
# Every repeat that may fail is bounded, so that the time stays linear.
_SPAN = regex.compile(
    rf"""
    (?P<BREAK> [ \t]{{0,80}}+ \r?\n [ \t>]*+ )
    | (?P<WALL>
        </?(?i:{_BLOCK_TAGS}){_ATTRIBUTES}> | (?<!\\)\| | \t (?!\p{{Ll}})
        | \{{\w{{1,40}},\s?(?:plural|select|selectordinal),\s?[=\w]{{1,20}}\s?\{{  # the cases of an ICU message
        | \}}\s?[=\w]{{1,20}}\s?\{{ | \}}\s?\}}
    )
    | (?P<WORD>
        (?<![`\p{{Latin}}]) (?P<ticks>`{{1,3}}+) (?!`) .{{1,2000}}? (?<!`) (?P=ticks) (?!`)
        | <(?P<verbatim>code|kbd|tt){_ATTRIBUTES}> .{{0,2000}}? </(?P=verbatim)>
        | <(?:\w{{2,10}}://|[\w.+-]{{1,64}}@) [^\s<>]{{1,2000}}+ >
        | {_FIRST} (?i:[a-z]{{2,10}}://|www\.|mailto:) {_IN_ADDRESS} {_PATH}
        | (?<![{_SPACED}_.+-]) [{_SPACED}] (?:[{_SPACED}_.+-]|(?<=\b\w)'){{0,63}}+  # an e-mail address
            @ [{_SPACED}-]{{1,63}}+ (?:\.[{_SPACED}-]{{1,63}}+){{1,8}}
        | (?<![{_SPACED}_.-]) [A-Za-z0-9][A-Za-z0-9_-]{{0,62}}+ (?:\.[A-Za-z0-9-]{{1,63}}){{0,8}}  # a host or a file
            \.(?: (?:{_ENDINGS}|COM|ORG|NET) {_LAST} (?:/{_PATH})? | [a-z]{{2,6}}/(?=\w){_PATH} )
        | (?<![\d.]) \d{{1,3}} (?:\.\d{{1,3}}){{3}} (?: :\d{{2,5}} | (?<!(?:\.\d{{3}}){{3}}) ) (?!\.?\d)
        | (?<![^\s("']) (?:[A-Z]:\\|(?:~|\.\.?)?/[A-Za-z.][\w.-]{{0,99}}+/) {_PATH}
        | {_FIRST} [@\#$] [A-Za-z] [\p{{Latin}}\d_]+ | (?<![^\s(]) : [a-z][a-z_]+ :? | (?<=\{{)\#
        | [$%\#]? (?: \{{\{{ [^{{}}\n]{{0,200}}+ \}}\}} | \{{ (?!\\) [^{{}}\n]{{0,80}}+ \}} )
        | \[\[ [^\[\]\n]{{1,80}}+ \]\]
        | (?<!\d) % (?: [A-Z_]{{2,40}}% | % | (?:\(\w+\)|\d\$)? [-+0\#]? \d{{0,2}} (?:\.\d{{1,2}})? [lz]{{0,2}}
            [sdifgxuvqcre@] {_LAST} | [1-9] (?![.,]?\d) )
        | (?<![\d$]) \$ [\p{{L}}\\] [^$\n]{{0,200}}+ (?<!\s) \$ (?!\d) | &amp;
    )
    | (?P<MARK>
        !\[ [^\[\]\n]{{0,500}}+ \] \( [^()\n]{{0,2000}}+ \) | <[!?] (?:--.{{0,2000}}?--|[^<>\n]{{1,200}}+) >
        | (?<!<) <[A-Za-z][\w:-]{{0,40}}+{_ATTRIBUTES}(?<=/)> | <[\d:.]{{5,12}}>
        | \{{\\ [^{{}}\n]{{1,200}}+ \}} | \[[\^!] \w{{1,40}} \] | \\[nt] | (?<=\s)\#+\s*+$
        | &(?:[A-Za-z]{{2,10}}|\#\d{{1,7}}|\#x[\da-fA-F]{{1,6}});
        | (?![\u00b0\u2116\u2581\u2585\ufffd]) \p{{So}}  # emoji and other symbols
            [\p{{So}}\p{{Emoji_Modifier}}\u200d\ufe0f\U000e0020-\U000e007f]*+
    )
    | (?P<OPEN>
        (?<!<) <{_TAG}{_ATTRIBUTES}>
        | \[ (?=(?:[^\[\]]|\[[^\[\]]{{0,200}}+\]){{0,500}}+ \][(\[])
        | (?<![\p{{L}}\p{{N}}*_~]) (?:\*{{1,3}}+|_{{1,3}}+|~~) (?=[^\s.,;:!?)])
        | (?<={UNSPACED_LETTER}) \*\* (?=\S)
    )
    | (?P<CLOSE>
        </{_TAG}\s?>
        | \] (?: \( (?:[^()\n]|\([^()\n]{{0,200}}+\)){{0,2000}}+ \) | \[ [^\[\]\n]{{0,200}}+ \] )
        | (?<=[^\s*_~]) (?:\*{{1,3}}+|_{{1,3}}+|~~) (?![\p{{L}}\p{{N}}])
    )
    """,
    regex.VERBOSE | regex.DOTALL,
)
# Every span has one of these. Most lines have none, and this search is far quicker than that for `_SPAN`.
_SIGN_OF_A_SPAN = regex.compile(r"[\n\t`<@#$%{}|\[\]*_~\\&/\p{So}]|[.:]\S")
_PART_OF_PROSE = regex.compile(r"""[\p{L}'"\u2019\p{Pd}]""")
# A word ends where its script changes, so that a name is found with an Arabic prefix or a Korean suffix on it.
_TOKEN = (
    rf"\s+|(?={UNSPACED_LETTER})\X|[\p{{LC}}\p{{N}}][\p{{LC}}\p{{M}}\p{{N}}]*"
    rf"|(?:(?!{UNSPACED_LETTER})[\p{{Lo}}\p{{M}}])+|."
)
_LONGEST_GLOSS = 3  # words that one stand-in may have become
_UNSPACED = regex.compile(UNSPACED_LETTER)
_ALPHANUMERIC = regex.compile(r"[\p{L}\p{N}]")


class Kind(enum.Enum):
    WORD = enum.auto()  # an address, a placeholder, or code
    OPEN = enum.auto()  # markup that begins before some words
    CLOSE = enum.auto()
    MARK = enum.auto()  # other markup, or an emoji
    ENTITY = enum.auto()  # such as &auml;, which is read as its letter and does not come back
    BREAK = enum.auto()  # a line break, with the next line's indentation
    WALL = enum.auto()  # no sentence runs across it, as with the edge of a table's cell


@dataclass(frozen=True)
class Span:
    kind: Kind
    text: str
    start: int
    name: str  # the same for the two ends of a pair

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Fragment(NamedTuple):
    """A bit of a translation, and the offset in the source of the word that it comes from."""

    text: str
    origin: int
    is_word: bool = False  # unlike spaces, punctuation and markup


def find_spans(text: str, ordinary: Container[str] = ()) -> Iterator[Span]:
    """The spans of a text, in order, apart from those that are `ordinary` text to the model."""
    if not _SIGN_OF_A_SPAN.search(text):
        return
    is_row = text.lstrip().startswith("|")
    for match in _SPAN.finditer(text):
        is_inside_a_word = match[0] == "|" and not is_row and " " not in text[match.start() - 1 : match.end() + 1]
        if match[0] in ordinary or is_inside_a_word:
            continue
        kind = next(Kind[name] for name in ("WORD", "OPEN", "CLOSE", "MARK", "BREAK", "WALL") if match[name])
        if match[0].startswith("&") and _PART_OF_PROSE.fullmatch(html.unescape(match[0])):
            kind = Kind.ENTITY
        is_link = match[0][0] in "[]"
        yield Span(kind, match[0], match.start(), name=match["tag"] or ("link" if is_link else match[0]))


def tokens_of(text: str, whole: Sequence[str] = ()) -> Iterator[tuple[int, str]]:
    """Words, runs of spaces and single marks, each with its offset. What is in `whole` is one token."""
    literals = [regex.escape(item) for item in sorted(set(whole), key=len, reverse=True)]
    for match in regex.finditer("|".join([*literals, _TOKEN]), text, regex.DOTALL):
        yield match.start(), match[0]


def is_word(token: str) -> bool:
    return bool(_ALPHANUMERIC.search(token))


def _pairs(spans: Sequence[Span]) -> list[tuple[Span, Span]]:
    pairs = []
    unclosed: list[Span] = []
    for span in spans:
        # Between Chinese letters, nothing but its turn tells that a ** closes.
        may_close = span.kind is Kind.CLOSE or span.text == "**"
        if may_close and unclosed and unclosed[-1].name == span.name:
            pairs.append((unclosed.pop(), span))
        elif span.kind is Kind.OPEN:
            unclosed.append(span)
    return pairs


class Restorer:
    """Puts a sentence's spans into its translation, each exactly once.

    Args:
        source: The raw sentence.
        spans: Its spans, with no wall among them.
        stand_ins: What the model read in place of a span, for those that had something.
    """

    def __init__(self, source: str, spans: Sequence[Span], stand_ins: dict[Span, str]) -> None:
        self._source = source
        self._spans = spans
        self._stand_ins = stand_ins
        masked = list(source)
        for span in spans:
            masked[span.start : span.end] = ("w" if span.kind in (Kind.WORD, Kind.ENTITY) else " ") * len(span.text)
        self._masked = "".join(masked)
        self.literals = [span.text for span in spans if span.kind is not Kind.BREAK]
        self.literals += [stand_in for stand_in in stand_ins.values() if len(stand_in) > 1 and not stand_in.isalpha()]

    def restore(self, tokens: Sequence[Fragment]) -> list[Fragment]:
        """`tokens` are the model's output, cut by `tokens_of` with `literals` whole."""
        fragments = self._with_words(tokens)
        fragments = self._with_markup(fragments)
        return self._with_breaks(fragments)

    def _with_words(self, tokens: Sequence[Fragment]) -> list[Fragment]:
        tokens = list(tokens)
        taken: dict[int, Span] = {}
        for span, stand_in in self._stand_ins.items():
            if places := _places_of(span, stand_in, tokens, taken):
                taken[places[0]] = span
                for place in places[1:]:
                    tokens[place] = Fragment("", span.start)
        unplaced = [span for span in self._spans if span.kind is Kind.WORD and span not in taken.values()]
        fragments: list[Fragment] = []
        for place, token in enumerate(tokens):
            if place in taken:
                span = taken[place]
                bare = [Fragment(span.text, span.start, is_word=True)]
                fragments += bare if token.is_word else self._padded(span, fragments, len(fragments))
            elif token.text not in ("", *self.literals) and not (token.text.isspace() and _ends_in_space(fragments)):
                fragments.append(token)
        for span in unplaced:
            place = self._place(span, fragments)
            fragments[place:place] = self._padded(span, fragments, place)
        return fragments[:-1] if fragments and _ends_in_space(fragments) else fragments

    def _with_markup(self, fragments: list[Fragment]) -> list[Fragment]:
        marks = [span for span in self._spans if span.kind in (Kind.OPEN, Kind.CLOSE, Kind.MARK)]
        pairs = _pairs(marks)
        places = {}
        for opening, closing in pairs:
            if ends := self._ends(opening, closing, fragments):
                places[opening], places[closing] = ends
        hugging = set(places)
        places = {span: places[span] if span in places else self._place(span, fragments) for span in marks}
        in_order = sorted(marks, key=places.__getitem__)
        if set(_pairs(in_order)) != set(pairs):  # the words' new order would cross two pairs
            places = dict(zip(marks, sorted(places.values()), strict=True))
            in_order = marks
        for span in reversed(in_order):
            place = places[span]
            bare = [Fragment(span.text, span.start)]
            fragments[place:place] = bare if span in hugging else self._padded(span, fragments, place)
        return fragments

    def _ends(self, opening: Span, closing: Span, fragments: Sequence[Fragment]) -> tuple[int, int] | None:
        """Round the run of words that has most of those which come from between the two, and fewest others."""
        best, ends = 0.0, None
        score, first = 0.0, 0
        for place, fragment in enumerate(fragments):
            if not fragment.is_word:
                continue
            if score <= 0:
                score, first = 0, place
            score += 1 if opening.start <= fragment.origin < closing.start else -0.6
            if score > best:
                best, ends = score, (first, place + 1)
        from_start = not self._masked[: opening.start].strip()
        to_end = not self._masked[closing.end :].strip()
        if from_start and to_end:
            return 0, len(fragments)
        if not ends and is_word(self._masked[opening.end : closing.start]):  # no word attends to them
            near = self._place(opening, fragments)
            words = [place for place, fragment in enumerate(fragments) if fragment.is_word]
            ends = min(((place, place + 1) for place in words), key=lambda ends: abs(ends[0] - near), default=None)
        if ends and not is_word(self._masked[closing.start - 1]):  # as in "**Note:**"
            ends = ends[0], _after_punctuation(fragments, ends[1])
        return ends

    def _place(self, span: Span, fragments: Sequence[Fragment]) -> int:
        """Where the fewest words of the translation are on the other side of the span than they were in the source."""
        before, after = self._masked[: span.start], self._masked[span.end :]
        words = [place for place, fragment in enumerate(fragments) if fragment.is_word]
        if not is_word(before) or not words:
            return 0 if not is_word(before) else len(fragments)
        if not is_word(after):
            return words[-1] + 1 if after.strip() else len(fragments)
        costs = [0, *itertools.accumulate(1 if fragments[place].origin >= span.start else -1 for place in words)]
        count = costs.index(min(costs))
        if count == len(words):
            return words[-1] + 1
        if count == 0 or self._source[span.start - 1].isspace():
            return words[count]
        place = words[count - 1] + 1
        return place if is_word(before[-1]) else _after_punctuation(fragments, place)

    def _padded(self, span: Span, fragments: Sequence[Fragment], place: int) -> list[Fragment]:
        """The span, with a space on each side where the source has one, or where it would run into a word."""
        is_wordlike = span.kind is Kind.WORD
        padded = [Fragment(span.text, span.start, is_wordlike)]
        space = Fragment(" ", span.start)
        if place > 0 and not fragments[place - 1].text.isspace():
            would_join = is_wordlike and fragments[place - 1].is_word
            padded = [space, *padded] if would_join or self._source[: span.start][-1:].isspace() else padded
        if place < len(fragments) and not fragments[place].text.isspace():
            would_join = is_wordlike and fragments[place].is_word
            padded = [*padded, space] if would_join or self._source[span.end :][:1].isspace() else padded
        return padded

    def _with_breaks(self, fragments: list[Fragment]) -> list[Fragment]:
        """Each line gets about the share of the text that it had."""
        breaks = [span for span in self._spans if span.kind is Kind.BREAK]
        if not breaks:
            return fragments
        offsets = [0, *itertools.accumulate(len(fragment.text) for fragment in fragments)]
        gaps = [
            place
            for place in range(1, len(fragments))
            if fragments[place].text.isspace() or all(_UNSPACED.match(fragments[n].text) for n in (place - 1, place))
        ]
        for left, span in zip(itertools.count(len(breaks) - 1, -1), reversed(breaks)):
            new_line = Fragment(span.text, span.start)
            if not gaps:
                fragments.insert(0, new_line)
                continue
            wanted = offsets[-1] * span.start / len(self._source)
            place = min(gaps[left:] or gaps[-1:], key=lambda place: abs(offsets[place] - wanted))
            fragments[place : place + fragments[place].text.isspace()] = [new_line]
            del gaps[gaps.index(place) :]
        return fragments


def _places_of(span: Span, stand_in: str, tokens: Sequence[Fragment], taken: Container[int]) -> Sequence[int]:
    """The tokens that a stand-in has become: itself, an inflected form, or else the few words that attend to it."""
    free = [place for place in range(len(tokens)) if place not in taken]
    linked = [place for place in free if tokens[place].is_word and tokens[place].origin == span.start]
    forms = [place for place in linked if tokens[place].text.lower().startswith(stand_in.lower())]
    forms += [place for place in free if tokens[place].text.lower() == stand_in.lower()]
    if forms or not linked:
        return forms[:1]
    run = range(linked[0], linked[-1] + 1)
    is_one_run = all(place in linked or tokens[place].text.isspace() for place in run)
    return run if is_one_run and len(linked) <= _LONGEST_GLOSS else []


def _ends_in_space(fragments: Sequence[Fragment]) -> bool:
    return not fragments or fragments[-1].text.isspace()


def _after_punctuation(fragments: Sequence[Fragment], place: int) -> int:
    while place < len(fragments) and not (fragments[place].is_word or fragments[place].text.isspace()):
        place += 1
    return place
