"""What a text's script says about its words: whether spaces part them, and what does if not."""

import heapq
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import regex

# Patterns for one character. Unicode's line-break class SA holds Thai, Lao, Khmer, Myanmar and the Tai scripts.
# The last four characters of `_KANA` are length and voicing marks, which belong to no script.
_HAN = r"[\p{Han}\p{Bopomofo}]"
_KANA = r"[\p{Hiragana}\p{Katakana}\u30fc\uff70\uff9e\uff9f]"
SYLLABIC_LETTER = rf"(?:{_HAN}|{_KANA}|\p{{Yi}})"
_ALPHABETIC_LETTER = r"[\p{Line_Break=SA}\p{Tibetan}\p{Javanese}\p{Balinese}]"
UNSPACED_LETTER = rf"(?:{SYLLABIC_LETTER}|{_ALPHABETIC_LETTER})"

_SPACE_BETWEEN_UNSPACED_LETTERS = regex.compile(rf"(?<={UNSPACED_LETTER}) +(?={UNSPACED_LETTER})")
_OTHER_WORD = regex.compile(rf"(?:(?!{UNSPACED_LETTER})[\p{{L}}\p{{M}}])+")
# Such as the Ethiopic word space, which older Amharic has in place of a space.
_PUNCTUATION_BETWEEN_WORDS = regex.compile(
    rf"(?<=[\p{{L}}\p{{M}}])[^\P{{Terminal_Punctuation}}\p{{ASCII}}](?=\p{{L}})(?!{UNSPACED_LETTER})"
)
# A mark that raw prose joins to the word before. A stop counts only at a sentence's end, as "mr." keeps its own.
_ATTACHED_MARK = regex.compile(
    r"(?<=[\p{L}\p{M}])(?:(?!\.)\p{Terminal_Punctuation}(?![\p{L}\d])|\.(?=\p{Sentence_Break=Close}*(?:\s*$| \p{Lu})))"
)
_ENTITY = regex.compile(r"&\w+;")  # Moses writes &quot; and &apos;
_RAW_SHARE = 0.02  # of the words have such a mark

# Rough lengths of a word, in code points, so that scripts can be weighed against each other.
_SYLLABIC_WORD_LENGTH = 2
_ALPHABETIC_WORD_LENGTH = 5
_LARGE_SHARE = 0.15  # of the words; a name quoted here and there stays below it
_SEGMENTED_SHARE = 0.6  # of the words have a space after them; spaces between phrases stay below it
_SAMPLE_LINES = 2000
_SAMPLE_LINE_LENGTH = 500


def script_sample(lines: Iterable[str]) -> list[str]:
    """Enough of a text to tell its script: the starts of a seeded sample of the lines that are not blank."""
    generator = random.Random(0)
    sample = heapq.nsmallest(_SAMPLE_LINES, filter(str.strip, lines), key=lambda line: generator.random())
    return [line[:_SAMPLE_LINE_LENGTH] for line in sample]


def has_attached_punctuation(sample: Sequence[str]) -> bool:
    """Whether these lines are raw prose, and not tokenised or bare of punctuation.

    Example:
        >>> has_attached_punctuation(["Well, it rains."]), has_attached_punctuation(["Well , mr. li left ."])
        (True, False)
    """
    marks = sum(len(_ATTACHED_MARK.findall(_ENTITY.sub("", line))) for line in sample)
    return marks > _RAW_SHARE * sum(len(line.split()) for line in sample)


@dataclass(frozen=True)
class ScriptCounts:
    """Estimated numbers of words in a text. A script is *unspaced* if it is written with no spaces between words.

    Example:
        >>> ScriptCounts.of(["我喜欢猫。"]).lacks_spaces, ScriptCounts.of(["我 喜欢 猫 。"]).lacks_spaces
        (True, False)
    """

    unspaced_words: float
    chinese_words: float  # those of the unspaced words that are in Han characters
    spaces_after_unspaced_words: int
    other_words: int
    punctuation_between_other_words: int

    @classmethod
    def of(cls, lines: Iterable[str]) -> "ScriptCounts":
        """Count in a sample of these raw or tidy lines."""
        text = "\n".join(script_sample(lines))
        syllabic_words = len(regex.findall(SYLLABIC_LETTER, text)) / _SYLLABIC_WORD_LENGTH
        alphabetic_words = len(regex.findall(_ALPHABETIC_LETTER, text)) / _ALPHABETIC_WORD_LENGTH
        return cls(
            unspaced_words=syllabic_words + alphabetic_words,
            chinese_words=len(regex.findall(_HAN, text)) / _SYLLABIC_WORD_LENGTH,
            spaces_after_unspaced_words=len(_SPACE_BETWEEN_UNSPACED_LETTERS.findall(text)),
            other_words=len(_OTHER_WORD.findall(text)),
            punctuation_between_other_words=len(_PUNCTUATION_BETWEEN_WORDS.findall(text)),
        )

    @property
    def unspaced_share(self) -> float:
        """The share of all words that are in an unspaced script."""
        return self.unspaced_words / (self.unspaced_words + self.other_words) if self.unspaced_words else 0.0

    @property
    def has_unspaced_script(self) -> bool:
        """Whether a large share of the text is in an unspaced script."""
        return self.unspaced_share >= _LARGE_SHARE

    @property
    def is_segmented(self) -> bool:
        """Whether somebody has already put spaces between the words of the unspaced script."""
        return self.spaces_after_unspaced_words > _SEGMENTED_SHARE * self.unspaced_words

    @property
    def parts_words_by_punctuation(self) -> bool:
        """Whether a large share of the words have a punctuation mark between them, and no space."""
        return self.punctuation_between_other_words > _LARGE_SHARE * (self.other_words + self.unspaced_words)

    @property
    def lacks_spaces(self) -> bool:
        """Whether cutting at spaces would give phrases or sentences, and not words."""
        return (self.has_unspaced_script and not self.is_segmented) or self.parts_words_by_punctuation
