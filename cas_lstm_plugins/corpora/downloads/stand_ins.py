"""Nonsense text in each corpus's form, for trying or timing a recipe without its corpus. It has nothing to learn."""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.corpora.downloads.conversions import TREES

Sentences = Iterator[list[str]]  # endless
Form = Callable[[Path, Sentences], Iterator[str]]  # gives the lines of that file

SHORT_WORDS = 3000  # a vocabulary in which a word and its space are five characters

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
_LENGTH_SHAPE = 4  # of a gamma distribution, whose deviation is then half its mean
_LONGEST = 4  # times the mean
_VECTOR_WIDTH = 300
_SUITE_ITEMS = 5  # few, since a corpus has dozens of suites
_WORDS_IN_A_STORY = 100


@dataclass(frozen=True, kw_only=True)
class Size:
    """Of a corpus's training text. Round figures are rough ones."""

    lines: int
    words: float  # in a sentence, on average
    vocabulary: int  # the different words that a model would know
    megabytes: float = 0  # of the downloads, which stay in the cache
    zipf: bool = False  # whether some words are far commoner, as subwords need; else even a sample has all of them


_TOY = Size(lines=0, words=8, vocabulary=100)


def _word(number: int) -> str:
    """One syllable for the first 60 numbers, two for the next 3,600, and so on."""
    rest, syllable = divmod(number, len(_SYLLABLES))
    return (_word(rest - 1) if rest else "") + _SYLLABLES[syllable]


def _sentences(path: Path, size: Size) -> Sentences:
    """The same ones for the same file name. Names that differ only in their ending give the same lengths."""
    words = [_word(number) for number in range(size.vocabulary)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1))) if size.zipf else None
    lengths = random.Random(path.stem)
    choices = random.Random(path.name)
    while True:
        length = min(lengths.gammavariate(_LENGTH_SHAPE, 1 / _LENGTH_SHAPE), _LONGEST) * size.words
        yield choices.choices(words, cum_weights=weights, k=max(round(length), 2))


def write(path: Path, form: Form, lines: int, size: Size = _TOY) -> None:
    """Write at most so many lines, with the sentence length and the vocabulary of `size`."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in itertools.islice(form(path, _sentences(path, size)), lines))


def plain(path: Path, sentences: Sentences) -> Iterator[str]:
    return map(" ".join, sentences)


def parse_trees(path: Path, sentences: Sentences) -> Iterator[str]:
    """Flat trees in the Penn Treebank's form."""
    return (f"( (S {' '.join(f'(X {word})' for word in words)}))" for words in sentences)


def sentiment_trees(path: Path, sentences: Sentences) -> Iterator[str]:
    """Every phrase is a row to train on. So, as in the treebank, most words are neutral and many phrases lopsided."""
    draw = random.Random(0)

    def tree(words: list[str]) -> str:
        is_neutral = draw.random() < 0.85 / len(words) ** 0.35
        label = 2 if is_neutral else draw.choice([0, 1, 3, 4])
        if len(words) == 1:
            return f"({label} {words[0]})"
        cut = draw.choice([1, draw.randrange(1, len(words))])
        return f"({label} {tree(words[:cut])} {tree(words[cut:])})"

    return map(tree, sentences)


def _pairs(sentences: Sentences) -> Iterator[tuple[str, str]]:
    lines = map(" ".join, sentences)
    return zip(lines, lines, strict=True)


def inference_pairs(path: Path, sentences: Sentences) -> Iterator[str]:
    """JSON lines in SNLI's form."""
    labels = itertools.cycle(["entailment", "neutral", "contradiction"])
    for first, second in _pairs(sentences):
        yield json.dumps({"gold_label": next(labels), "sentence1": first, "sentence2": second})


def question_pairs(path: Path, sentences: Sentences) -> Iterator[str]:
    """A TSV in Quora's form."""
    yield "question1\tquestion2\tis_duplicate"
    for number, (first, second) in enumerate(_pairs(sentences)):
        yield f"{first}\t{second}\t{number % 2}"


def vectors(path: Path, sentences: Sentences) -> Iterator[str]:
    """Random vectors in GloVe's form."""
    draw = random.Random(0)
    for number in itertools.count():
        yield " ".join([_word(number), *(f"{draw.gauss(0, 0.4):.5f}" for _ in range(_VECTOR_WIDTH))])


def _minimal_pairs(sentences: Sentences) -> Iterator[tuple[str, str]]:
    """A bad sentence is the good one backwards."""
    for words in itertools.islice(sentences, _SUITE_ITEMS):
        yield " ".join(words), " ".join(reversed(words))


def blimp(path: Path, sentences: Sentences) -> Iterator[str]:
    for good, bad in _minimal_pairs(sentences):
        record = {"sentence_good": good, "sentence_bad": bad, "linguistics_term": "word_order", "UID": path.stem}
        yield json.dumps(record)


def syntaxgym(path: Path, sentences: Sentences) -> Iterator[str]:
    items = []
    for number, pair in enumerate(_minimal_pairs(sentences), 1):
        conditions = [
            {"condition_name": condition, "regions": [{"region_number": 1, "content": sentence}]}
            for condition, sentence in zip(("good", "bad"), pair, strict=True)
        ]
        items.append({"item_number": number, "conditions": conditions})
    predictions = [{"type": "formula", "formula": "(1;%bad%) > (1;%good%)"}]
    yield json.dumps({"meta": {"name": path.stem, "metric": "sum"}, "predictions": predictions, "items": items})


def marvin_linzen(path: Path, sentences: Sentences) -> Iterator[str]:
    for good, bad in _minimal_pairs(sentences):
        intrusive = [f"{good} {bad}"] if "npi" in path.name else []
        yield "\t".join(["made_up", good, *intrusive, bad])


def zorro(path: Path, sentences: Sentences) -> Iterator[str]:
    for good, bad in _minimal_pairs(sentences):
        yield from (bad, good)


def utterances(path: Path, sentences: Sentences) -> Iterator[str]:
    """CHILDES's table, with two utterances to a transcript."""
    yield "transcript\ttype\tutterance"
    for number, words in enumerate(sentences):
        yield f"{number // 2}\tdeclarative\t{' '.join(words)}"


def natural_stories(path: Path, sentences: Sentences) -> Iterator[str]:
    """Flat trees, or words with a reading time that follows from their length."""
    if path.name == TREES:
        yield from parse_trees(path, sentences)
        return
    yield "word\tzone\titem\tmeanItemRT"
    words = (word for line in plain(path, sentences) for word in f"{line.capitalize()}.".split())
    for number, word in enumerate(words):
        story, zone = divmod(number, _WORDS_IN_A_STORY)
        yield f"{word}\t{zone + 1}\t{story + 1}\t{300 + 10 * len(word)}"


def questions(path: Path, sentences: Sentences) -> Iterator[str]:
    """A sentence is copied, or asked by putting its last word first."""
    for number, words in enumerate(sentences):
        source = " ".join(words)
        question = " ".join([words[-1], *words[:-1]])
        yield f"{source} . quest\t{question} ?" if number % 2 else f"{source} . decl\t{source} ."
