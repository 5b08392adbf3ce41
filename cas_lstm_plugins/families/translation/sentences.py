"""From a passage of a document to sentences as a model knows them, and from their translations back."""

import bisect
import html
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import regex

from cas_lstm_plugins.families.translation.alignment import Alignment, word_starts
from cas_lstm_plugins.families.translation.habits import Habits
from cas_lstm_plugins.text.scripts import UNSPACED_LETTER
from cas_lstm_plugins.text.sentences.casing import Recaser, in_capitals
from cas_lstm_plugins.text.sentences.documents import Passage
from cas_lstm_plugins.text.sentences.spans import Fragment, Kind, Restorer, Span, find_spans, is_word, tokens_of
from cas_lstm_plugins.text.sentences.splitting import Splitter, space_after
from cas_lstm_plugins.text.vocabularies.subwords import tidy

_WELL_KNOWN = 100  # uses of a subword
_MOST_SPANS = 50  # in a sentence; placing each takes a pass over it
# What the splitter sees in place of each character of a span. A word must not look like an abbreviation.
_MASKS = {Kind.WORD: "a", Kind.ENTITY: "a", Kind.OPEN: "(", Kind.CLOSE: ")"}
_LEAD = regex.compile(r"(?:[\s\ufeff]|\(*\p{Pd}+(?![\d\p{Pd}]))*+")  # with a speaker's dash, and any tag before it
_NEXT_WORD = regex.compile(r"\s+(\p{Lu}\w*)")
_QUOTE = regex.compile(r"""["\p{Ps}\p{Pe}\p{Pi}\u00bb\u201d\u203a]""")
_COUNT = regex.compile(r"%[^a-z]*(?:\(\w+\))?[lz]*[diuf]|#|\W*(?:n|\w*(?:count|num|number|total|amount))\W*", regex.I)
_SPACED = regex.compile(rf"(?!{UNSPACED_LETTER})\w")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}]")
_LETTER = regex.compile(r"\p{L}")
_NUMBER = regex.compile(r"\d+(?:[.,'\u00a0\u202f ]\d{3}(?!\d))*")


@dataclass(frozen=True, kw_only=True)
class Sentence:
    """What a model translates at once."""

    raw: str
    start: int  # in its passage
    text: str  # with stand-ins for its spans, and recased
    unrecased: str  # with the same words
    origins: Sequence[int] = ()  # if it has spans: the offset in `raw` of each character of `unrecased`
    spans: Sequence[Span] = ()
    stand_ins: dict[Span, str] = field(default_factory=dict)
    is_shouted: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.raw)


def copied(text: str, start: int) -> list[Fragment]:
    """Text that stands in a translation as it does in the source, at the offset `start`."""
    return [Fragment(token, start + offset) for offset, token in tokens_of(text)]


def _numbers(text: str) -> list[str]:
    """In ASCII digits, without the marks that part thousands."""
    numbers = ("".join(str(unicodedata.decimal(digit, "")) for digit in number) for number in _NUMBER.findall(text))
    return [number.lstrip("0") or "0" for number in numbers]


def missing_numbers(source: str, translation: str) -> list[str]:
    """The numbers of a source that its translation lacks."""
    return list(Counter(_numbers(source)) - Counter(_numbers(translation)))


def _trimmed(text: str, masked: str, first: int, last: int) -> tuple[int, int]:
    """A sentence's range without its dash and white space, its brackets, or its half of a pair of quotes."""
    lead = _LEAD.match(masked, first, last)
    first = lead.end() if lead else first
    last = first + len(masked[first:last].rstrip())
    quotes = [found.start() for found in _QUOTE.finditer(text, first, last) if masked[found.start()] == found[0]]
    if quotes == [first] or (quotes == [first, last - 1] and text[first] in "(["):
        first += 1
    if quotes[-1:] == [last - 1] and (len(quotes) == 1 or quotes[0] < first):
        last -= 1
    return first, max(first, last)


def _with_stand_ins(
    between: Sequence[str], spans: Sequence[Span], stand_ins: Mapping[Span, str]
) -> tuple[str, list[int]]:
    """What the model reads, and if there are spans, the offset of each of its characters in the raw sentence."""
    text = between[0]
    origins = list(range(len(text))) if spans else []
    needs_space = False
    for span, following, rest in itertools.zip_longest(spans, spans[1:], between[1:]):
        stand_in = stand_ins.get(span, "")
        filler = html.unescape(span.text) if span.kind is Kind.ENTITY else stand_in
        # Markup may lie inside a word, but two elements side by side are two words.
        is_joint = span.kind is Kind.CLOSE and not rest and following and following.kind is Kind.OPEN
        needs_space |= span.kind in (Kind.WORD, Kind.BREAK, Kind.MARK) or bool(is_joint)
        if filler and needs_space:
            filler = " " * (is_word(filler) and bool(_SPACED.match(text[-1:]))) + filler
            needs_space = bool(stand_in)
        if rest and needs_space:
            if _SPACED.match(rest) or _OPENING.match(rest):
                filler += " "
            elif not filler and not rest[0].isspace():  # no space comes before a comma
                text = text.rstrip()
                del origins[len(text) :]
            needs_space = False
        text += filler + rest
        origins += [span.start] * len(filler) + list(range(span.end, span.end + len(rest)))
    return text, origins


class SentenceFinder:
    """Cuts passages into sentences, and gives their translations what the model did not see.

    Args:
        habits: Those of the model's training text.
        counts: How often each subword occurred there.
        languages: The codes of the source and the target.
    """

    def __init__(self, habits: Habits, counts: Mapping[str, int], languages: Sequence[str]) -> None:
        self._habits = habits
        self.finds_single_sentences = habits.sentences == 1
        self._target_language = languages[1]
        self._recaser = Recaser(counts, habits.case, habits.spellings)
        self._counts = counts
        self._stand_ins = [*habits.placeholders, *habits.names]
        self._splitter = Splitter(
            language=languages[0], abbreviations=set(habits.abbreviations), openers=set(habits.openers)
        )

    def sentences(self, passage: Passage, sentence_ends: str | None) -> list[Sentence]:
        """All that is to be translated, in order. What lies between is copied."""
        splitter = replace(self._splitter, marks=sentence_ends)
        found: list[Sentence] = []
        start = 0
        for text, is_prose in passage.stretches:
            if is_prose:
                found += self._sentences(text, start, splitter)
            start += len(text)
        return found

    def _sentences(self, text: str, offset: int, splitter: Splitter) -> Iterator[Sentence]:
        spans = list(find_spans(text, self._habits.ordinary))
        characters = list(text)
        for span in spans:
            characters[span.start : span.end] = _MASKS.get(span.kind, " ") * len(span.text)
            if span.kind is Kind.WORD:  # it may begin a sentence
                characters[span.start] = "A"
        masked = "".join(characters)

        step = self._habits.sentences
        cuts = set(splitter.cuts(masked)[step - 1 :: step])
        cuts.update(edge for span in spans if span.kind is Kind.WALL for edge in (span.start, span.end))
        if step == 1 and splitter.marks is None:
            cuts.update(span.start for span in spans if self._ends_with_emoji(span, masked))
        starts = [span.start for span in spans]
        for start, end in itertools.pairwise(sorted({0, *cuts, len(text)})):
            own = spans[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)]
            further_cuts = [span.start for span in own[_MOST_SPANS::_MOST_SPANS]]
            for first, last in itertools.pairwise([start, *further_cuts, end]):
                first, last = _trimmed(text, masked, first, last)
                inside = spans[bisect.bisect_left(starts, first) : bisect.bisect_left(starts, last)]
                shifted = [replace(span, start=span.start - first) for span in inside]
                if sentence := self._sentence(text[first:last], offset + first, shifted):
                    yield sentence

    def _ends_with_emoji(self, span: Span, masked: str) -> bool:
        following = span.kind is Kind.MARK and not span.text.isascii() and _NEXT_WORD.match(masked, span.end)
        return bool(following and following[1].lower() in self._habits.openers)

    def _sentence(self, raw: str, start: int, spans: Sequence[Span]) -> Sentence | None:
        """None if nothing but its spans has letters."""
        edges = [0, *(edge for span in spans for edge in (span.start, span.end)), len(raw)]
        between = [raw[first:last] for first, last in zip(edges[::2], edges[1::2], strict=True)]
        words = " ".join(between)
        if not _LETTER.search(words):
            return None
        stand_ins = self._choose_stand_ins(spans, words)
        text, origins = _with_stand_ins(between, spans, stand_ins)
        return Sentence(
            raw=raw,
            start=start,
            text=self._recaser.recase(unicodedata.normalize("NFC", text), keep=set(stand_ins.values())),
            origins=origins,
            unrecased=text,
            spans=spans,
            stand_ins=stand_ins,
            is_shouted=self._recaser.is_shouted(words),
        )

    def _choose_stand_ins(self, spans: Sequence[Span], words: str) -> dict[Span, str]:
        if not spans:
            return {}
        taken = {token.lower() for _, token in tokens_of(words)} | {span.text for span in spans}
        unused = (stand_in for stand_in in self._stand_ins if stand_in.lower() not in taken)
        digits = (digit for digit in "3456789" if digit in self._counts and digit not in taken)

        def choose(placeholder: str) -> str:
            if placeholder in self._habits.placeholders:
                return placeholder
            if placeholder == "&amp;":
                return "&" if self._counts.get("&", 0) >= _WELL_KNOWN else ","
            return next(digits if _COUNT.fullmatch(placeholder) else unused, "")

        chosen = {span: choose(span.text) for span in spans if span.kind is Kind.WORD}
        return {span: stand_in for span, stand_in in chosen.items() if stand_in}

    def restored(
        self, sentence: Sentence, output: str, alignment: Alignment | None, characters: bool
    ) -> list[Fragment]:
        """A model's output for a sentence, with its spans and its capitals.

        Args:
            sentence: What was translated.
            output: The tidy text that the model wrote.
            alignment: Of `sentence.text` and `output`. It is needed if there are spans, or if origins are wanted.
            characters: As it was for that alignment.
        """
        if not alignment:
            return [Fragment(self._in_its_case(sentence, output), sentence.start)]

        restorer = Restorer(sentence.raw, sentence.spans, sentence.stand_ins)
        fragments = [
            Fragment(
                token if token in restorer.literals else self._in_its_case(sentence, token), origin, is_word(token)
            )
            for token, origin in traced_tokens(sentence, alignment, characters, restorer.literals)
        ]
        return [Fragment(text, sentence.start + origin) for text, origin, _ in restorer.restore(fragments)]

    def _in_its_case(self, sentence: Sentence, text: str) -> str:
        return in_capitals(text, self._target_language) if sentence.is_shouted else text


def whole_line(passage: Passage) -> list[Sentence]:
    """In place of `SentenceFinder.sentences`, for a model that must read its lines as they are."""
    text = passage.text
    return [Sentence(raw=text, start=0, text=text, unrecased=text)] if tidy(text) else []


def traced_tokens(
    sentence: Sentence, alignment: Alignment, characters: bool, whole: Sequence[str] = ()
) -> Iterator[tuple[str, int]]:
    """The tokens of a model's output, each with the offset in the raw sentence of the word that it comes from."""
    source = sentence.unrecased
    source_starts = word_starts(source, characters)
    target_starts = word_starts(alignment.text, characters)
    links = {target: source for source, target in alignment.links}
    origin = 0
    for offset, token in tokens_of(alignment.text, whole):
        linked = links.get(bisect.bisect_right(target_starts, offset) - 1)
        if linked is not None and linked < len(source_starts):
            start = source_starts[linked]
            start += not is_word(source[start]) and is_word(source[start + 1 : start + 2])  # past an opening quote
            origin = sentence.origins[start] if sentence.origins else start
        yield token, origin


def joined(passage: Passage, sentences: Sequence[Sentence], translations: Sequence[list[Fragment]]) -> list[Fragment]:
    """A passage, with a translation in place of each of its sentences."""
    text = passage.text
    fragments: list[Fragment] = []
    end = 0
    previous, previous_translation = "", ""
    for sentence, translation in zip(sentences, translations, strict=True):
        gap = text[end : sentence.start]
        if previous and gap == space_after(previous):  # Chinese has no space there, whichever side it is on
            gap = space_after(previous_translation) if previous_translation else ""
        elif previous and not gap and previous_translation != previous:
            gap = space_after(previous_translation)
        fragments += [*copied(gap, end), *translation]
        end = sentence.end
        previous, previous_translation = sentence.raw, "".join(fragment.text for fragment in translation)
    return fragments + copied(text[end:], end)
