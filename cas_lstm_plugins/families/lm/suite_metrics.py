"""A language model's accuracy on test suites, in all and by group."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from cas_lstm_plugins.corpora.suites.benchmarks import SYNTAXGYM, Item
from cas_lstm_plugins.corpora.suites.syntaxgym import UNSCORED
from cas_lstm_plugins.inference.metrics import Metrics, Summary, Table
from cas_lstm_plugins.inference.words import MOST_UNKNOWN, UNKNOWN_WORDS_REMEDY
from cas_lstm_plugins.records import optional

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

    higher_is_better = ("accuracy",)

    benchmarks: dict[str, Tally]
    phenomena: dict[str, Tally]
    suites: dict[str, Tally]
    warm_start: bool | None = optional()  # if lines on their own start in the state that follows an end of line

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "SuiteMetrics":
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
