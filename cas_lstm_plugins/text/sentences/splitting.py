"""Where sentences end. Translation, stories and the classifiers' tokenizer all ask here.

Unicode says which marks can end a sentence. Whether a full stop does depends on the word before it, for which there
are Moses' lists of abbreviations and those that a corpus shows, and on the word after it.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass

import regex

from cas_lstm_plugins.text.scripts import SYLLABIC_LETTER, ScriptCounts
from cas_lstm_plugins.text.vocabularies.subwords import Subwords

# Unicode's sentence terminals, with the ellipsis, Tibetan's shad and the Greek question mark, which it leaves out.
_SENTENCE_MARK = r"(?:[\p{Sentence_Terminal}\u2026\u0f0d\u0f0e]|(?<=\p{Greek});)"
# These also occur inside numbers, addresses and sentences, so what stands round them decides.
_AMBIGUOUS_MARK = regex.compile(r"[\p{ASCII}\p{Sentence_Break=ATerm}\u2026]")
# Any quote or bracket closes a sentence if a space follows. Otherwise an opening one belongs to the next.
_CLOSING = r"""(?:\p{Sentence_Break=Close}*+(?:\s\u00bb(?=\s))?(?=\s)|[\p{Pe}\p{Pf}"']*)"""
_WORD_BEFORE = regex.compile(r"(?r)[\p{L}\p{M}\p{N}.]{0,40}")
_WORD_AFTER = regex.compile(r"(?P<gap>[^\p{L}\p{N},;:]{0,200}+)(?P<word>[\p{L}\p{M}\p{N}]{1,40})(?P<stop>\.)?")
_STARTS_WITHOUT_SPACE = regex.compile(rf"[\p{{Ps}}\p{{Pi}}]*{SYLLABIC_LETTER}")
_LOWER_CASE = regex.compile(r"\p{Sentence_Break=Lower}")
_STARTS_IN_LOWER_CASE = regex.compile(r"\P{L}{0,40}+\p{Sentence_Break=Lower}(?!\p{Lu})")
_WORD = regex.compile(r"[\p{L}\p{M}]+")
# An initial, a doubled one, letters with stops between them, a word with no vowel, or a German street.
_LOOKS_ABBREVIATED = regex.compile(
    r"[\p{Lu}\p{Ll}\p{Arabic}\p{Hebrew}]\p{M}*|(\p{Lu})\1|(?:[\p{L}\p{M}]{1,4}\.)+[\p{L}\p{M}]{1,4}"
    r"|[B-DF-HJ-NP-TV-XZ]?[b-df-hj-np-tv-xz]+|\w+str"
)
_MAY_BE_A_TITLE = regex.compile(r"\W*\p{Lu}\p{Ll}{1,2}")  # as all that a sentence has so far
_AFTER_A_NOUN = regex.compile(r"(?<=\w \p{Lu}\p{Ll}{1,30} \d{1,3})")  # "Nummer 10." is no ordinal
_FORGOTTEN_SPACE = regex.compile(r"(?<=\p{Ll}{3}[.!?])\p{Lu}\p{Ll}+(?:\s|$)")
# Chinese and Japanese say who spoke after the quotation.
_REPORTED = regex.compile(r"\u3068|\u3063\u3066|\w{0,8}[\u8bf4\u8aaa\u9053\u95ee\u554f\u558a][\u3002\uff0c]")
_SHORT_OPENER = 3  # letters; a longer word after a title may well be a name
_ORDINAL = regex.compile(r"\d{1,3}|\d\d?\.\d\d?|[IVX]+")
_NO_STOP_AFTER_ORDINALS = {"ca", "el", "en", "es", "fr", "it", "ja", "ko", "nl", "pt", "ro", "ru", "sv", "uk", "zh"}
_LONGEST_ABBREVIATION = 5  # letters, for one that no list has
# Inside a sentence, spaces also stand round numbers and round the mark that repeats a word.
_THAI_OR_LAO_LETTER = r"(?![\d\u0e46\u0ec6])[\p{Thai}\p{Lao}]"
_THAI_OR_LAO_SPACE = regex.compile(rf"(?<={_THAI_OR_LAO_LETTER}) (?={_THAI_OR_LAO_LETTER})")
_TAKES_NO_SPACE_AFTER = regex.compile(rf"(?r)(?:{SYLLABIC_LETTER}|[\u3001-\u303f\uff01-\uff65])[\p{{Pe}}\p{{Pf}}]*")
_WORD_AND_STOP = regex.compile(r"(?<![\p{L}\p{M}.])([\p{L}\p{M}]+)(?=(\.\s+\S)?)")


@functools.cache
def _candidate_ends(marks: str | None) -> regex.Pattern[str]:
    mark = _SENTENCE_MARK if marks is None else f"[{regex.escape(marks, special_only=False)}]"
    return regex.compile(rf"(?P<marks>{mark}+)(?P<closing>{_CLOSING})")


@dataclass(frozen=True)
class _Abbreviations:
    """Each without its last stop."""

    is_complete: bool  # whether there is a list for this language
    titles: Set[str]  # such as "dr", which a name follows; in lower case
    others: Set[str]  # such as "etc", which may end a sentence
    before_numbers: Set[str]  # of every language; in lower case


@functools.cache
def _listed(language: str | None) -> _Abbreviations:
    from sacremoses.corpus import NonbreakingPrefixes  # late: it is slow to import

    lists = NonbreakingPrefixes()
    everywhere = {word for entry in lists.words() if not (word := entry.split()[0]).isdecimal()}
    is_listed = language in lists.available_langs
    # "No" and "Art" are plain words unless a number follows.
    own = everywhere & {*lists.words("en"), *lists.words(language if is_listed else "de")} - {"No", "Art"}
    # Other languages' abbreviations in lower case are too often plain words of this one.
    borrowed = set() if is_listed else {word for word in everywhere if word.istitle() or not word.isascii()}
    return _Abbreviations(
        is_complete=is_listed,
        titles={word.lower() for word in own if word.istitle() and word.isalpha() and len(word) > 1},
        others={word for word in own | borrowed if not word.isupper()},
        before_numbers={word.lower() for word in everywhere} | {"abs", "approx", "eq", "fig"},
    )


def learn_abbreviations(lines: Iterable[str]) -> list[str]:
    """The words of a corpus that nearly always have a full stop after them, and then more of their line."""
    uses: Counter[str] = Counter()
    inner_stops: Counter[str] = Counter()
    for line in lines:
        for word, stop in _WORD_AND_STOP.findall(line):
            uses[word] += 1
            inner_stops[word] += bool(stop)
    return sorted(word for word, count in inner_stops.items() if count >= max(3, 0.8 * uses[word]))


@dataclass(frozen=True, kw_only=True)
class Splitter:
    """Finds the sentences of a text.

    Attributes:
        language: Its code, such as "de" or "pt_BR", if it is known.
        marks: The characters that end a sentence. By default they are those of every script, and in Thai and Lao,
            which have none, the spaces between phrases.
        abbreviations: Further words whose full stop ends no sentence.
        openers: Common words, in lower case, whose capital shows that a sentence begins. Words that the text itself
            has in lower case count too.

    Example:
        >>> Splitter(language="de").split("Dr. med. Roth kam am 3. Mai. Er ging. 好。再见")
        ['Dr. med. Roth kam am 3. Mai.', 'Er ging.', '好。', '再见']
    """

    language: str | None = None
    marks: str | None = None
    abbreviations: Set[str] = frozenset()
    openers: Set[str] = frozenset()

    def split(self, text: str) -> list[str]:
        """The sentences, with no white space round them."""
        sentences = (text[start:end].strip() for start, end in itertools.pairwise([0, *self.cuts(text), len(text)]))
        return [sentence for sentence in sentences if sentence]

    def cuts(self, text: str) -> list[int]:
        """The offset after each sentence but the last."""
        if self.marks == "":
            return []
        last = len(text.rstrip())
        candidates = [end for end in _candidate_ends(self.marks).finditer(text) if end.end() < last]
        own_words = Counter(_WORD.findall(text)) if candidates else Counter()
        cuts = [0]
        for candidate in candidates:
            if self._ends_sentence(candidate, cuts[-1], own_words):
                cuts.append(candidate.end())
        if self.marks is None and _THAI_OR_LAO_SPACE.search(text) and not ScriptCounts.of([text]).is_segmented:
            cuts += [space.start() for space in _THAI_OR_LAO_SPACE.finditer(text)]
        return sorted(cuts[1:])

    def _ends_sentence(self, candidate: regex.Match[str], start: int, own_words: Counter[str]) -> bool:
        """Whether a run of marks ends the sentence that begins at `start`."""
        text, marks, closing = candidate.string, candidate["marks"], candidate["closing"]
        if not _AMBIGUOUS_MARK.match(marks[-1]):
            return not (closing and _REPORTED.match(text, candidate.end()))
        before = _word_before(text, candidate.start())
        if not text[candidate.end()].isspace():
            if _FORGOTTEN_SPACE.match(text, candidate.end()):
                return not self._is_title(before, any_case=False)
            is_list_number = before[-1:].isdecimal()
            return not is_list_number and bool(_STARTS_WITHOUT_SPACE.match(text, candidate.end()))
        following = _WORD_AFTER.match(text, candidate.end())
        if not following:
            return False

        after = following["word"]
        is_lower = bool(_LOWER_CASE.match(after))
        is_common = after.lower() in self.openers or own_words[after.lower()] > 1
        is_opener = is_common and after.istitle() and not following["stop"]  # unlike the initial in "J. A. Smith"
        writer_uses_capitals = not _STARTS_IN_LOWER_CASE.match(text, start)
        if marks != ".":
            if is_lower:  # "Why?" she asked. It trails off... and goes on.
                return not (writer_uses_capitals or closing or marks[-1] in ".\u2026")
            # In English, a name may follow: "Why?" Tom asked.
            is_english_quote = self._code in (None, "en") and closing[-1:] in ("'", '"', "\u2019", "\u201d")
            return is_opener or not (is_english_quote and after.istitle() and following["gap"].isspace())
        if closing:
            return not (is_lower and writer_uses_capitals)
        if self._is_title(before, any_case=not writer_uses_capitals):  # "on Main St. The dog"
            return is_opener and after.lower() in self.openers and len(after) <= _SHORT_OPENER
        if before.isdecimal() and _AFTER_A_NOUN.match(text, candidate.start()):
            return not is_lower
        if self._may_be_shortened(before, after):
            return is_opener
        if not _listed(self._code).is_complete and _MAY_BE_A_TITLE.fullmatch(text, start, candidate.start()):
            return is_opener
        if is_lower and writer_uses_capitals:  # a forgotten capital, or an abbreviation that no list has
            return len(before) > _LONGEST_ABBREVIATION and after in self.openers
        return True

    @functools.cached_property
    def _code(self) -> str | None:
        return self.language and self.language.partition("_")[0].lower()

    def _is_title(self, word: str, any_case: bool) -> bool:
        if _spellings(word) & self.abbreviations:
            return True
        return (any_case or word[:1].isupper()) and word.lower() in _listed(self._code).titles

    def _may_be_shortened(self, word: str, next_word: str) -> bool:
        listed = _listed(self._code)
        if _ORDINAL.fullmatch(word) and self._code not in _NO_STOP_AFTER_ORDINALS:
            return True
        if next_word[0].isdecimal() and word.lower() in listed.before_numbers:
            return True
        is_listed = {word.lower(), *_spellings(word)} & listed.others or word in listed.titles
        return bool(is_listed or _LOOKS_ABBREVIATED.fullmatch(word))


def _word_before(text: str, end: int) -> str:
    found = _WORD_BEFORE.match(text, 0, end)
    return found[0].lstrip(".") if found else ""


def _spellings(word: str) -> set[str]:
    """A word, and if it is in capitals, how it may be written in other text."""
    return {word, word.lower(), word.capitalize()} if word.isupper() else {word}


def split_sentences(text: str) -> list[str]:
    """The sentences of a text whose language is not known."""
    return Splitter().split(text)


def space_after(sentence: str) -> str:
    """What parts a sentence from the next: a space, except in Chinese and Japanese."""
    return "" if _TAKES_NO_SPACE_AFTER.match(sentence) else " "


def join_sentences(sentences: Iterable[str]) -> str:
    """Sentences as one line."""
    return "".join(sentence + space_after(sentence) for sentence in sentences if sentence).rstrip(" ")


def _best_cut(pieces: list[int], start: int, last: int, subwords: Subwords) -> int:
    """Where a part that begins at `start` ends: as near `last` as may be, between words or else characters."""
    for is_boundary in (subwords.starts_word, subwords.starts_character):
        for cut in range(last, start, -1):
            if is_boundary(pieces[cut]):
                return cut
    return last


def cut_to_limit(pieces: list[int], subwords: Subwords, limit: int) -> list[list[int]]:
    """An encoded sentence as parts of at most `limit` pieces."""
    parts = []
    start = 0
    while (remaining := len(pieces) - start) > limit:
        # Parts of even length, so that none is a stray word or two.
        part_count = math.ceil(remaining / limit)
        end = _best_cut(pieces, start, start + math.ceil(remaining / part_count), subwords)
        parts.append(pieces[start:end])
        start = end
    return [*parts, pieces[start:]]
