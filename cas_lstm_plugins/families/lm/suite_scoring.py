"""Which items of the test suites a model gets right."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cas_lstm_plugins.corpora.lines import chunks
from cas_lstm_plugins.corpora.subwords import split_words
from cas_lstm_plugins.corpora.suites.benchmarks import Item
from cas_lstm_plugins.corpora.suites.pairs import MinimalPair
from cas_lstm_plugins.corpora.suites.syntaxgym import RegionItem, Regions
from cas_lstm_plugins.families.base import Announce
from cas_lstm_plugins.families.lm.scorer import TokenScorer, warm_start
from cas_lstm_plugins.families.lm.suite_metrics import Outcome, SuiteMetrics
from cas_lstm_plugins.families.lm.word_surprisal import WordScorer
from cas_lstm_plugins.inference.words import WordLine, WordReader

logger = logging.getLogger(__name__)


def _judge_pairs(pairs: Sequence[MinimalPair], reader: WordReader, scorer: TokenScorer) -> Iterator[Outcome]:
    places = [pair.place for pair in pairs]
    good_lines = reader.read([pair.good for pair in pairs], places)
    bad_lines = reader.read([pair.bad for pair in pairs], places)
    # Each sequence is scored once. Two batches would round differently, and turn a tie into a toss of a coin.
    distinct = list(dict.fromkeys(tuple(line.tokens) for line in (*good_lines, *bad_lines)))
    scores = scorer([list(tokens) for tokens in distinct])
    totals = {tokens: math.fsum(log_probs) for tokens, [log_probs] in zip(distinct, scores, strict=True)}
    for pair, good, bad in zip(pairs, good_lines, bad_lines, strict=True):
        good_total = totals[tuple(good.tokens)]
        bad_total = totals[tuple(bad.tokens)]
        yield Outcome(
            item=pair,
            is_right=good_total > bad_total,
            is_tie=good_total == bad_total,
            has_unknown=any(good.unknown) or any(bad.unknown),
        )


def _sentence(regions: Regions) -> str:
    return " ".join(filter(None, regions.values()))


def _by_region(regions: Regions, surprisals: list[float]) -> dict[int, float]:
    remaining = iter(surprisals)
    return {number: math.fsum(itertools.islice(remaining, len(split_words(text)))) for number, text in regions.items()}


def _shared_prefixes(lines: Sequence[WordLine], surprisals: Sequence[list[float]]) -> Iterator[list[float]]:
    """Words that the model reads alike, after the same tokens, get the very same number, so that they tie."""
    seen: dict[tuple[int, tuple[int, ...]], float] = {}
    for line, by_word in zip(lines, surprisals, strict=True):
        keys = [(start, tuple(line.tokens[:end])) for start, end in line.spans()]
        yield [seen.setdefault(key, bits) for key, bits in zip(keys, by_word, strict=True)]


def _judge_regions(items: Sequence[RegionItem], reader: WordReader, scorer: WordScorer) -> Iterator[Outcome]:
    sentences = [_sentence(regions) for item in items for regions in item.conditions.values()]
    lines = reader.read(sentences, [item.place for item in items for _ in item.conditions])
    scored = zip(lines, scorer(lines), strict=True)
    for item in items:
        item_lines, item_scores = zip(*itertools.islice(scored, len(item.conditions)), strict=True)
        by_word = _shared_prefixes(item_lines, [score.surprisals for score in item_scores])
        surprisals = {name: _by_region(regions, next(by_word)) for name, regions in item.conditions.items()}
        is_right = all(formula.holds(surprisals) for formula in item.formulas)
        yield Outcome(
            item=item,
            is_right=is_right,
            is_tie=not is_right and any(formula.has_tie(surprisals) for formula in item.formulas),
            has_unknown=any(any(line.unknown) for line in item_lines),
        )


def score_suites(
    items: Sequence[Item], models: Sequence[Any], reader: WordReader, batch_size: int, announce: Announce
) -> SuiteMetrics:
    """Every sentence is read on its own. Warns if ties or unknown words make the result meaningless."""
    token_scorer = TokenScorer(models, batch_size)
    word_scorer = WordScorer(models, reader, batch_size)
    judges: dict[type, Callable[[Any], Iterator[Outcome]]] = {
        MinimalPair: lambda pairs: _judge_pairs(pairs, reader, token_scorer),
        RegionItem: lambda region_items: _judge_regions(region_items, reader, word_scorer),
    }
    outcomes: list[Outcome] = []
    for kind, judge_chunk in judges.items():
        for chunk in chunks(item for item in items if isinstance(item, kind)):
            announce(f"Scored {len(outcomes):,} of {len(items):,} items")
            outcomes += judge_chunk(chunk)
    metrics = dataclasses.replace(SuiteMetrics.of(outcomes), warm_start=warm_start(models))
    for warning in metrics.warnings():
        logger.warning("%s", warning)
    return metrics
