"""What a model's training text was like, so that other text can be brought to that form and no further."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import regex

from cas_lstm_plugins.corpora.protocols import Pair
from cas_lstm_plugins.text.sentences.casing import is_in_capitals
from cas_lstm_plugins.text.sentences.spans import Kind, find_spans
from cas_lstm_plugins.text.sentences.splitting import Splitter, learn_abbreviations
from cas_lstm_plugins.text.vocabularies.subwords import BYTE_VALUES, WORD_START

_SAMPLE_PAIRS = 20_000
_NEARLY_ALL = 0.95
_OFTEN = 0.002  # of the lines
_MOST_LISTED = 100
_COMMON_WORDS = 1000
_MOST_NAMES = 8
_WORD = regex.compile(r"(?<![\w-])[\p{L}\p{M}]+(?![\w-])")


@dataclass(frozen=True, kw_only=True)
class Habits:
    sentences: int = 1  # in a source line, at most
    case: str | None = None  # "mixed", "lower" or "upper"
    is_prose: bool = True  # unlike sums, say, which have no letters and are still to be translated
    abbreviations: list[str] = field(default_factory=list)
    openers: list[str] = field(default_factory=list)  # common words that often begin a line, in lower case
    placeholders: list[str] = field(default_factory=list)  # those that the model has learnt to copy, such as %s
    names: list[str] = field(default_factory=list)  # words that it has learnt to copy, and that can stand in for others
    spellings: list[str] = field(default_factory=list)  # words that the other language has in another case
    ordinary: list[str] = field(default_factory=list)  # what looks like markup but is text, such as a language's tag


def _commonest(counts: Counter[str], lines: int) -> list[str]:
    return [item for item, count in counts.most_common(_MOST_LISTED) if count >= max(3, _OFTEN * lines)]


def _case(sources: Sequence[str]) -> str:
    cased = [line for line in sources if line.lower() != line.upper()]
    for case, has_it in (("lower", str.islower), ("upper", is_in_capitals)):
        if cased and sum(map(has_it, cased)) >= _NEARLY_ALL * len(cased):
            return case
    return "mixed"


def _openers(sources: Sequence[str]) -> list[str]:
    words = {word for line in sources for word in line.split()}
    first_words = (line.split()[0] for line in sources)
    return _commonest(Counter(word.lower() for word in first_words if word.istitle() and word.lower() in words), 0)


def _usual_spans(pairs: Sequence[Pair]) -> tuple[list[str], list[str]]:
    """The placeholders that targets repeat, and the spans that the model must read as they are."""
    uses: Counter[str] = Counter()
    copies: Counter[str] = Counter()
    kinds = {}
    for source, target in pairs:
        for span in find_spans(source):
            uses[span.text] += 1
            copies[span.text] += span.text in target
            kinds[span.text] = span.kind
    placeholders, ordinary = [], []
    for text in _commonest(uses, len(pairs)):
        if 2 * copies[text] < uses[text] or text.startswith("&"):  # Moses writes quotes as &quot;
            ordinary.append(text)
        elif kinds[text] is Kind.WORD:
            placeholders.append(text)
    return placeholders, ordinary


def _shared_words(pairs: Sequence[Pair]) -> tuple[list[str], list[str]]:
    """Of the words that both languages have: those that are always copied, and those that differ in case."""
    uses: Counter[str] = Counter()
    target_uses: Counter[str] = Counter()
    copies: Counter[str] = Counter()
    contexts = defaultdict(set)
    for source, target in pairs:
        target_words = _WORD.findall(target)
        target_uses.update(target_words[1:])  # a first word's capital says nothing
        in_target = set(map(str.lower, target_words))
        for previous, word in itertools.pairwise(_WORD.findall(source)):
            uses[word] += 1
            if word.lower() in in_target:
                copies[word] += 1
                contexts[word].add(previous)

    def is_copied(word: str) -> bool:
        return len(word) > 2 and copies[word] >= max(3, 0.8 * uses[word])

    def differs(word: str) -> bool:
        other = word.lower() if word.istitle() else word.capitalize()
        return uses[word] > uses[other] and target_uses[other] > target_uses[word]

    by_use = [word for word, _ in uses.most_common()]
    # The best are used in many ways, and are real names, which take no article.
    copied = filter(is_copied, by_use[:_COMMON_WORDS])
    names = sorted(copied, key=lambda word: (len(contexts[word]) < 3, not word.istitle() or differs(word)))
    return names[:_MOST_NAMES], list(itertools.islice(filter(differs, by_use), 3 * _MOST_LISTED))


def learn_habits(corpus: Iterable[Pair], size: int, language: str, sentence_ends: str | None) -> Habits:
    """From an even sample of a corpus that has `size` tidy pairs."""
    sample = itertools.islice(corpus, 0, None, size // _SAMPLE_PAIRS + 1)
    pairs = [pair for pair in sample if all(map(str.strip, pair))]
    sources = [source for source, _ in pairs]
    if not sources:
        return Habits()
    abbreviations = learn_abbreviations(sources)
    openers = _openers(sources)
    splitter = Splitter(language=language, marks=sentence_ends, abbreviations=set(abbreviations), openers=set(openers))
    counts = sorted(len(splitter.cuts(line)) + 1 for line in sources)
    # A few long lines teach a model nothing, so a quarter of them must have several sentences.
    has_paragraphs = counts[len(counts) * 3 // 4] > 1
    placeholders, ordinary = _usual_spans(pairs)
    names, spellings = _shared_words(pairs)
    return Habits(
        sentences=counts[int(_NEARLY_ALL * len(counts))] if has_paragraphs else 1,
        case=_case(sources),
        is_prose=2 * sum(any(map(str.isalpha, line)) for line in sources) > len(sources),
        abbreviations=abbreviations,
        openers=openers,
        placeholders=placeholders,
        names=names,
        spellings=spellings,
        ordinary=ordinary,
    )


def guess_habits(counts: Mapping[str, int]) -> Habits:
    """From nothing but the number of times that each subword occurred, on both sides together."""
    words = Counter({piece[1:]: count for piece, count in counts.items() if piece.startswith(WORD_START)})
    common = dict(words.most_common(_COMMON_WORDS))
    openers = [word for word in common if word.islower() and word.capitalize() in common]
    # A word that is just as common in both cases is probably in both languages. One with no lower case may be a name.
    capitalised = [word for word, _ in words.most_common(2 * _COMMON_WORDS) if word.istitle() and len(word) > 3]
    shared = [word for word in capitalised if 0.8 * words[word] < words[word.lower()] < 1.25 * words[word]]
    names = shared + [word for word in capitalised if not words[word.lower()]]
    return Habits(
        case="lower" if "".join(counts.keys() - BYTE_VALUES).islower() else None,
        openers=openers,
        names=names[:_MOST_NAMES],
        ordinary=[f"&{name};" for name in ("apos", "quot") if name in counts],
    )
