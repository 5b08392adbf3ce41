"""The rows of `casctl score --per-word`: each word with its surprisal and the row that it came from."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cas_lstm_plugins.corpora.stories import Passage, Stimulus
from cas_lstm_plugins.corpora.subwords import split_words
from cas_lstm_plugins.families.lm.word_surprisal import ScoredWords, WordScorer
from cas_lstm_plugins.inference.words import WordLine, WordReader, warning_of_unknown_words


class WordRow(NamedTuple):
    stimulus: Stimulus
    position: int  # in the stimulus, from 1
    word: str
    surprisal: float  # bits
    unknown: bool


def _rows_of(passage: Passage, scored: ScoredWords) -> Iterator[WordRow]:
    origins = [(stimulus, n) for stimulus in passage for n in range(1, len(split_words(stimulus.text)) + 1)]
    for n, (stimulus, position) in enumerate(origins):
        yield WordRow(stimulus, position, scored.words[n], scored.surprisals[n], scored.unknown[n])


def _read(passages: Sequence[Passage], reader: WordReader) -> list[WordLine]:
    texts = [" ".join(stimulus.text for stimulus in passage) for passage in passages]
    return reader.read(texts, [f"Line {passage[0].line}" for passage in passages])


def word_rows(
    blocks: Iterable[list[Passage]], models: Sequence[Any], reader: WordReader, batch_size: int, continuous: bool
) -> Iterator[list[WordRow]]:
    """Each block is answered before the next is read. With `continuous`, only a new story starts afresh."""
    blocks, blocks_to_read = itertools.tee(blocks)
    read_blocks = warning_of_unknown_words(_read(block, reader) for block in blocks_to_read)
    scorer = WordScorer(models, reader, batch_size, continuous)
    current_story: tuple[str, ...] = ()
    for lines, block in zip(read_blocks, blocks, strict=True):
        scored: list[ScoredWords] = []
        for story, passages in itertools.groupby(block, key=lambda passage: passage[0].story if continuous else ()):
            if story != current_story:
                scorer.tokens.start_text()
                current_story = story
            scored += scorer(lines[len(scored) : len(scored) + len(list(passages))])
        yield [row for passage, words in zip(block, scored, strict=True) for row in _rows_of(passage, words)]
