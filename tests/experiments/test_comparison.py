import json
import math
import random
import statistics
import subprocess
import sys

import lxml.html
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from cas_lstm_plugins import UserError
from cas_lstm_plugins.experiments import tables
from cas_lstm_plugins.experiments.results import welch_interval
from cas_lstm_plugins.experiments.sweep import draw_trials
from cas_lstm_plugins.experiments.workers import assign_devices
from cas_lstm_plugins.families.lm.metrics import LMMetrics, perplexity_of
from cas_lstm_plugins.families.translation.bleu import Scorer, paired_bootstrap
from cas_lstm_plugins.families.translation.evaluation import TranslationMetrics
from cas_lstm_plugins.records import from_json, to_json
from tests.helpers.gpu_mocks import H100, pretend_gpus


def test_the_interval_is_welchs():
    ours, theirs = [3.1, 2.2, 4.9], [1.0, 1.2, 0.7, 1.1, 1.4]
    shares = [statistics.variance(values) / len(values) for values in (ours, theirs)]
    freedom = sum(shares) ** 2 / (shares[0] ** 2 / 2 + shares[1] ** 2 / 4)
    gap = statistics.fmean(ours) - statistics.fmean(theirs)
    assert welch_interval(ours, theirs) == pytest.approx(stats.t.interval(0.95, freedom, gap, math.sqrt(sum(shares))))
    assert welch_interval([1.0], theirs) is None
    assert welch_interval([1.0, 1.0], [2.0, 2.0]) is None


def test_best_follows_the_metric_and_methods_have_names():
    names = ["plain", "temperature", "dynamic"]
    methods = {name: perplexity_of(-math.log(90 - n), 1, "word") for n, name in enumerate(names)}
    counts = {"unknown": 0, "sentences": 1, "state_across_lines": True, "split": "test"}
    metrics = LMMetrics(**vars(methods["dynamic"]), **counts, methods=methods)
    assert [metrics.value(name) for name in metrics.reported()] == pytest.approx([89, 88])
    assert metrics.main() == "perplexity:dynamic"
    assert metrics.best_of([1, 2], "perplexity:dynamic") == 1
    assert TranslationMetrics.best_of([1, 2], "bleu") == 2
    assert from_json(LMMetrics, to_json(metrics)) == metrics
    with pytest.raises(UserError, match="Unknown metric 'bleu'"):
        metrics.value("bleu")


def test_the_bootstrap_is_that_of_the_sacrebleu_command(tmp_path):
    draw = random.Random(0)
    references = [" ".join(draw.choices("abcdefg", k=12)) for _ in range(60)]
    texts = {"references": references}
    for name, lost in (("theirs", 0.22), ("ours", 0.2)):
        texts[name] = [" ".join("x" if draw.random() < lost else word for word in line.split()) for line in references]
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines))
    command = [sys.executable, "-m", "sacrebleu", "references", "-i", "theirs", "ours", "--paired-bs", "-f", "json"]
    _, expected = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    signature = Scorer("13a")(texts["ours"], [references])["signature"]
    assert paired_bootstrap(texts["ours"], texts["theirs"], references, signature).p == expected["BLEU"]["p_value"]
    assert paired_bootstrap(texts["ours"], texts["ours"], references, signature) == (0, 1)


@pytest.mark.parametrize("name", ["a_b|c&d*", "<i>x</i> $x$", "`a` [b](c) ~~d~~", "_e_ **f** \\| &amp;"])
def test_names_stay_text_in_markdown(name):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    table = tables.markdown(["Model", "Mean"], [[name, "1.50"]])
    assert [cell.text for cell in lxml.html.fromstring(page.render(table)).iter("td")] == [name, "1.50"]
    assert "$x$" not in table


def test_names_stay_text_in_latex():
    lines = tables.latex(["Model", "95% interval"], [["a_b&d<", "-0.5 to +1"]]).splitlines()
    assert [" ".join(line.split()) for line in lines[2:5:2]] == [
        r"Model & 95\% interval \\",
        r"a\_b\&d\ensuremath{<} & $-$0.5 to +1 \\",
    ]


def test_trials_are_seeded_and_cover_their_ranges():
    search = ["lr=log:1e-6:1e-2", "--max_tokens=int:1:4", "pooling=max,mean", "dropout=uniform:0:0.4"]
    trials = draw_trials(search, 4, 1)
    assert trials == draw_trials(search, 4, 1) != draw_trials(search, 4, 2)
    assert trials[0][::2] == ["--lr", "--max-tokens", "--pooling", "--dropout"]
    rates, tokens, poolings, dropouts = (sorted(column) for column in list(zip(*trials, strict=True))[1::2])
    assert sorted(math.floor(math.log10(float(rate))) for rate in rates) == [-6, -5, -4, -3]
    assert (tokens, poolings) == (list("1234"), ["max", "max", "mean", "mean"])
    assert [int(float(rate) * 10) for rate in dropouts] == [0, 1, 2, 3]


@pytest.mark.parametrize("entry", ["lr", "lr=0.1", "lr=log:0:1", "lr=log:2:1", "lr=1:2", "n=int:1:2.5", "=a,b", "x=a,"])
def test_a_bad_range_is_refused(entry):
    with pytest.raises(UserError, match="is not a range"):
        draw_trials([entry], 2, 1)


@pytest.mark.parametrize(
    ("jobs", "expected"), [(None, "7 5 3 1"), (1, "7,5,3,1"), (2, "7,5 3,1"), (3, "7 5 3"), (6, "7 5 3 1 7 5")]
)
def test_jobs_share_out_the_visible_gpus(monkeypatch, jobs, expected):
    pretend_gpus(monkeypatch, [H100] * 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    shares = [(own.environment["CUDA_VISIBLE_DEVICES"], own.processes) for own in assign_devices(jobs, cpu=False)]
    assert shares == [(own, own.count(",") + 1) for own in expected.split()]
