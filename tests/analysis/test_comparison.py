import json
import math
import random
import subprocess
import sys

import pytest
import torch
from scipy import stats

from cas_lstm_plugins import UserError
from cas_lstm_plugins.analysis import comparison, tables
from cas_lstm_plugins.analysis.translation_metrics import TranslationMetrics, paired_bootstrap
from cas_lstm_plugins.pipeline.experiments.search import draw_trials
from cas_lstm_plugins.pipeline.experiments.workers import share_out


def test_the_interval_is_welchs():
    ours, theirs = [3.1, 2.2, 4.9], [1.0, 1.2, 0.7, 1.1, 1.4]
    expected = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert comparison.difference(ours, theirs)["confidence_interval"] == pytest.approx(list(expected))
    for few in ([[1.0], theirs], [[1.0, 1.0], [2.0, 2.0]]):
        assert comparison.difference(*few)["confidence_interval"] is None


def test_best_follows_the_metric_and_methods_have_names():
    assert [comparison.describe([1, 2], name)["best"] for name in ("bleu", "perplexity:dynamic")] == [2, 1]
    methods = {name: {"perplexity": 90.0 - n} for n, name in enumerate(["plain", "temperature", "dynamic"])}
    figures = {"perplexity": 88.0, "methods": methods}
    assert [comparison.value_of(figures, name) for name in comparison.metrics_of(figures)] == [89, 88]
    assert comparison.main_metric(figures) == "perplexity:dynamic"
    with pytest.raises(UserError, match="Unknown metric 'bleu'"):
        comparison.value_of(figures, "bleu")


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
    signature = TranslationMetrics("en")(texts["ours"], references)["signature"]
    assert paired_bootstrap(texts["ours"], texts["theirs"], references, signature)["p"] == expected["BLEU"]["p_value"]
    assert paired_bootstrap(texts["ours"], texts["ours"], references, signature) == {"difference": 0, "p": 1}


def test_names_cannot_break_a_table():
    header, rows = ["Model", "95% interval"], [["a_b|c&d*", "-0.5 to +1"]]
    assert tables.markdown(header, rows).splitlines()[2] == r"| a_b\|c&d\* | -0.5 to +1 |"
    assert tables.latex(header, rows).splitlines()[2:5:2] == [
        r"Model & 95\% interval \\",
        r"a\_b|c\&d* & $-$0.5 to +1 \\",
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
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    shares = [(own.environment["CUDA_VISIBLE_DEVICES"], own.processes) for own in share_out(jobs, cpu=False)]
    assert shares == [(own, own.count(",") + 1) for own in expected.split()]
