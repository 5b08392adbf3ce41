"""Which items of the test suites a model gets right, and its accuracy in all and by group."""

from __future__ import annotations

import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING

from cas_lstm_plugins.analysis.suites.pairs import MinimalPair
from cas_lstm_plugins.analysis.suites.syntaxgym import UNSCORED, RegionItem, Regions
from cas_lstm_plugins.analysis.words import MOST_UNKNOWN, UNKNOWN_WORDS_REMEDY, WordLine, WordReader
from cas_lstm_plugins.corpora.benchmarks import SYNTAXGYM, Item
from cas_lstm_plugins.inference.metrics import Metrics, Summary, Table
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.records import optional
from cas_lstm_plugins.text.files.lines import chunks
from cas_lstm_plugins.text.vocabularies.subwords import split_words

if TYPE_CHECKING:  # these import torch, which reading a saved result does not need
    from cas_lstm_plugins.analysis.surprisal import WordScorer
    from cas_lstm_plugins.inference.scoring import TokenScorer

logger = logging.getLogger(__name__)

_Z = NormalDist().inv_cdf(0.975)
_MOST_TIES = 0.05  # of the items; a larger share draws a warning


@dataclass(frozen=True, kw_only=True)
class Outcome:
    item: Item
    is_right: bool
    is_tie: bool
    has_unknown: bool


@dataclass(frozen=True, kw_only=True)
class Tally:
    accuracy: float  # per cent; a tie is wrong
    interval: list[float]  # Wilson's, at 95%, over the items
    items: int
    ties: int
    with_unknown: int

    def cells(self) -> list[str]:
        low, high = self.interval
        counts = (f"{count:,}" for count in (self.items, self.ties, self.with_unknown))
        return [f"{self.accuracy:.1f}", f"{low:.1f} to {high:.1f}", *counts]


def _weights(items: Sequence[Item]) -> list[float]:
    """Pairs count alike. SyntaxGym's score is a mean over suites, so their items share each suite's weight."""
    sizes = Counter(item.suite for item in items if item.benchmark == SYNTAXGYM)
    scored = {suite: size for suite, size in sizes.items() if suite not in UNSCORED} or sizes
    by_suite = {suite: sum(scored.values()) / len(scored) / size for suite, size in scored.items()}
    return [by_suite.get(item.suite, 0.0) if item.benchmark == SYNTAXGYM else 1.0 for item in items]


def _wilson_interval(share: float, count: float) -> list[float]:
    """In per cent. scipy's takes whole counts only."""
    centre = share + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return [100 * min(1.0, max(0.0, end / (1 + _Z**2 / count))) for end in (centre - reach, centre + reach)]


def _tally(outcomes: Sequence[Outcome]) -> Tally:
    weights = _weights([outcome.item for outcome in outcomes])
    total = math.fsum(weights)
    share = math.fsum(weight for weight, outcome in zip(weights, outcomes, strict=True) if outcome.is_right) / total
    effective_count = total**2 / math.fsum(weight**2 for weight in weights)  # Kish's
    return Tally(
        accuracy=100 * share,
        interval=_wilson_interval(share, effective_count),
        items=len(outcomes),
        ties=sum(outcome.is_tie for outcome in outcomes),
        with_unknown=sum(outcome.has_unknown for outcome in outcomes),
    )


def _tallies(outcomes: Iterable[Outcome], name_of: Callable[[Item], str]) -> dict[str, Tally]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[name_of(outcome.item)].append(outcome)
    return {name: _tally(groups[name]) for name in sorted(groups)}


@dataclass(frozen=True, kw_only=True)
class SuiteMetrics(Tally, Metrics):
    """The result of `syntax`. Each group has the first five fields too.

    Attributes:
        accuracy: Per cent. A tie counts as wrong.
        interval: Wilson's 95% interval for it, over the items.
        items: How many pairs, or SyntaxGym items, there were.
        ties: How many of them the model could not tell apart.
        with_unknown: How many have a word that is not in the vocabulary.
        benchmarks: By the name of the benchmark.
        phenomena: By the name of the phenomenon.
        suites: By the name of the suite.
    """

    benchmarks: dict[str, Tally]
    phenomena: dict[str, Tally]
    suites: dict[str, Tally]
    warm_start: bool | None = optional()  # if lines on their own start in the state that follows an end of line

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> SuiteMetrics:
        benchmarks = _tallies(outcomes, lambda item: item.benchmark)

        def qualified(item: Item, name: str) -> str:
            return name if len(benchmarks) == 1 else f"{item.benchmark}/{name}"

        return cls(
            **vars(_tally(outcomes)),
            split=" and ".join(benchmarks),
            benchmarks=benchmarks,
            phenomena=_tallies(outcomes, lambda item: qualified(item, item.phenomenon)),
            suites=_tallies(outcomes, lambda item: qualified(item, item.suite)),
        )

    def values(self) -> dict[str, float]:
        """A group is named as in "accuracy:ellipsis". A suite with a phenomenon's name is "accuracy:suite:NAME"."""
        hidden = {name: tally for name, tally in self.suites.items() if self.phenomena.get(name, tally) != tally}
        groups = (
            self.suites | {f"suite:{name}": tally for name, tally in hidden.items()} | self.phenomena | self.benchmarks
        )
        return {"accuracy": self.accuracy} | {f"accuracy:{name}": tally.accuracy for name, tally in groups.items()}

    def reported(self) -> list[str]:
        return ["accuracy", *(f"accuracy:{name}" for name in self.benchmarks if len(self.benchmarks) > 1)]

    def warnings(self) -> list[str]:
        """One for each benchmark whose score says more about the vocabulary than about syntax."""
        return [
            f"{name}: {tally.ties:,} of {tally.items:,} items are ties, and {tally.with_unknown:,} have unknown words, "
            f"so the accuracy says little about syntax. {UNKNOWN_WORDS_REMEDY}"
            for name, tally in self.benchmarks.items()
            if tally.ties > _MOST_TIES * tally.items or tally.with_unknown > MOST_UNKNOWN * tally.items
        ]

    def caveats(self, others: Sequence[Metrics]) -> list[str]:
        results = [result for result in (self, *others) if isinstance(result, SuiteMetrics)]
        return max(results, key=lambda result: result.ties + result.with_unknown).warnings()

    def summary(self, source: str) -> Summary:
        groupings = {"Suite": self.suites}
        if self.phenomena.keys() != self.suites.keys():
            groupings["Phenomenon"] = self.phenomena
        if len(self.benchmarks) > 1:
            groupings["Benchmark"] = self.benchmarks
        summary: Summary = []
        for title, tallies in groupings.items():
            header = [title, "Accuracy", "95% interval", "Items", "Ties", "Unknown"]
            summary += [Table(header, [[name, *tally.cells()] for name, tally in tallies.items()]), ""]
        accuracy, interval, items, ties, with_unknown = self.cells()
        counts = f"{items} items, of which {ties} are ties and {with_unknown} have unknown words"
        summary.append(f"Accuracy {accuracy}% ({interval}) on {self.split}: {counts}.")
        if SYNTAXGYM in self.benchmarks:
            unscored = ", ".join(UNSCORED)
            summary.append(
                f"{SYNTAXGYM}'s accuracy is a mean over suites, in which {unscored} count only by themselves."
            )
        return summary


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
    items: Sequence[Item], reader: WordReader, token_scorer: TokenScorer, word_scorer: WordScorer, announce: Announce
) -> SuiteMetrics:
    """Every sentence is read on its own. Warns if ties or unknown words make the result meaningless."""
    pairs = (item for item in items if isinstance(item, MinimalPair))
    region_items = (item for item in items if isinstance(item, RegionItem))
    judged = itertools.chain(
        (_judge_pairs(chunk, reader, token_scorer) for chunk in chunks(pairs)),
        (_judge_regions(chunk, reader, word_scorer) for chunk in chunks(region_items)),
    )
    outcomes: list[Outcome] = []
    for chunk in judged:
        announce(f"Scored {len(outcomes):,} of {len(items):,} items")
        outcomes += chunk
    metrics = SuiteMetrics.of(outcomes)
    for warning in metrics.warnings():
        logger.warning("%s", warning)
    return metrics
