import itertools
import json
import random

import pytest
from scipy.stats import binomtest

from cas_lstm_plugins.analysis.suites.scoring import Outcome, SuiteMetrics
from cas_lstm_plugins.corpora.benchmarks import SYNTAXGYM, Item
from tests.helpers.untrained_lms import MODELS, TEXT, untrained

WORDS = sorted({word for line in TEXT for word in line.split()})


def sentences(count, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, 4))) for _ in range(count)]


def write_pairs(path, pairs):
    path.write_text("good\tbad\n" + "".join(f"{good}\t{bad}\n" for good, bad in pairs))
    return path


def write_suite(path, formula, items):
    def condition(name, regions):
        return {
            "condition_name": name,
            "regions": [{"region_number": n, "content": text} for n, text in enumerate(regions, 1)],
        }

    entries = [{"conditions": [condition(*entry) for entry in item.items()]} for item in items]
    path.write_text(json.dumps({"predictions": [{"formula": formula}], "items": entries}))
    return path


@pytest.mark.parametrize("name", MODELS)
def test_pairs_are_judged_by_the_totals_that_score_gives(build, tmp_path, name):
    model = untrained(build, name, "subword")
    good, bad = sentences(40, 0), sentences(40, 1)
    right = sum(a.log_prob > b.log_prob for a, b in zip(model.score(good), model.score(bad), strict=True))
    result = model.syntax(write_pairs(tmp_path / "mine.tsv", zip(good, bad, strict=True)), batch_size=7)
    assert 0 < right < 40 and result.accuracy == pytest.approx(100 * right / 40)
    assert (result.items, result.ties, result.with_unknown, list(result.suites)) == (40, 0, 0, ["mine"])
    interval = binomtest(right, 40).proportion_ci(method="wilson")
    assert result.interval == pytest.approx([100 * interval.low, 100 * interval.high])


def test_regions_are_sums_over_the_words_that_score_gives(build, tmp_path):
    model = untrained(build, unit="subword")
    starts, ends = sentences(30, 2), sentences(30, 3)
    items = [{"a": [start, "", f" {end}"], "b": [end, "the", start]} for start, end in zip(starts, ends, strict=True)]
    right = 0
    for start, end in zip(starts, ends, strict=True):
        a, b = model.score([f"{start} {end}", f"{end} the {start}"], per_word=True)
        right += sum(a.surprisals[len(start.split()) :]) > sum(b.surprisals) - sum(b.surprisals[: len(end.split()) + 1])
    formula = "(3;%a%) + (2;%a%) > (*;%b%) - [(1;%b%) + (2;%b%)]"
    result = model.syntax([write_suite(tmp_path / "own.json", formula, items)])
    assert 0 < right < 30 and result.accuracy == pytest.approx(100 * right / 30)


def test_unknown_words_tie_in_any_batches_and_draw_a_warning(build, tmp_path, caplog):
    model = untrained(build)
    starts = sentences(20, 4)
    pairs = write_pairs(tmp_path / "a.tsv", [(f"{start} herself.", f"{start} themselves.") for start in starts])
    items = [{"a": [f"{start} is", "the dog " * 9], "b": [f"{start} are", ""]} for start in starts]
    result = model.syntax(pairs, write_suite(tmp_path / "b.json", "(1;%a%) < (1;%b%)", items), batch_size=3)
    assert (result.accuracy, result.items, result.ties, result.with_unknown) == (0, 40, 40, 40)
    assert "20 of 20 items are ties" in caplog.text and "--split-punctuation" in caplog.text
    assert list(result.suites) == ["SyntaxGym/b", "Tables/a"]


def outcomes(benchmark, results):
    for suite, answers in results.items():
        item = Item(benchmark=benchmark, suite=suite, phenomenon="all", place="")
        yield from (Outcome(item=item, is_right=answer, is_tie=False, has_unknown=False) for answer in answers)


def test_syntaxgym_is_a_mean_over_its_scored_suites_and_pairs_are_pooled():
    results = {"cleft": [1, 1, 1, 0], "mvrr": [0, 1], "fgd-embed3": [0] * 4}
    by_suite = SuiteMetrics.of(list(outcomes(SYNTAXGYM, results)))
    assert (by_suite.accuracy, by_suite.items, by_suite.suites["fgd-embed3"].accuracy) == (62.5, 10, 0)
    assert SuiteMetrics.of(list(outcomes("BLiMP", results))).accuracy == 40
    both = SuiteMetrics.of(list(itertools.chain(outcomes(SYNTAXGYM, results), outcomes("BLiMP", results))))
    assert [both.value(name) for name in both.reported()[1:]] == [40, 62.5]
    clashing = SuiteMetrics.of(list(outcomes("BLiMP", {"all": [1], "other": [0]})))
    assert (clashing.value("accuracy:all"), clashing.value("accuracy:suite:all")) == (50, 100)
