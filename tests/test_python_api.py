"""`preprocess` and `train` from Python, against the commands."""

import dataclasses
import inspect
import itertools
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import typer

import cas_lstm_plugins as cas
from cas_lstm_plugins.corpora import verb_final
from cas_lstm_plugins.training.monitoring import TrainingProgress
from casctl.app import app

GERMAN, ENGLISH = map(list, zip(*itertools.islice(verb_final.sentence_pairs(), 80), strict=True))
LABELS = ["long" if line.count(" ") > 10 else "short" for line in ENGLISH]
TASKS = {  # the architecture, the text, and the same as files
    "translation": ("cas_lstm_tiny", (GERMAN, ENGLISH), {"a.txt": GERMAN, "b.txt": ENGLISH}),
    "lm": ("mogrifier_lm_tiny", ENGLISH, {"a.txt": ENGLISH}),
    "classification": (
        "cas_classifier_tiny",
        (ENGLISH, LABELS),
        {"a.tsv": ["text\tlabel", *map("\t".join, zip(ENGLISH, LABELS, strict=True))]},
    ),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("task", TASKS)
def test_lists_give_the_figures_of_the_commands(task, casctl, tmp_path, capsys):
    arch, text, files = TASKS[task]
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    made = casctl("preprocess", task, "--train", *files, "--valid-size", 4, "--test-size", 4, "--out", "d", "--json")
    trained = json.loads(casctl("train", "d", "--arch", arch, "--out", "r", "--max-updates", 2, "--json").out)
    measured = json.loads(casctl("evaluate", "r", "--json").out)

    def job():
        data = cas.preprocess(task, train=text, valid_size=4, test_size=np.int64(4), out="data", progress=False)
        return data, cas.train(data, arch=arch, out="run", max_updates=2, progress=False)

    with ThreadPoolExecutor(1) as thread:
        data, run = thread.submit(job).result()
    assert "update" not in "".join(capsys.readouterr())
    assert data.manifest.to_json() == json.loads(made.out)
    assert (run.updates, run.best, run.stopped_by) == (2, trained["best"], "--max-updates 2")
    figures = dataclasses.asdict(cas.load(run).evaluate(split="test"))
    main = {"translation": "chrf", "lm": "perplexity", "classification": "calibration_error"}[task]
    assert figures[main] == measured[main]


def test_every_option_of_the_commands_is_a_keyword():
    commands = typer.main.get_command(app).commands
    for function, own in ((cas.train, [commands["train"]]), (cas.preprocess, commands["preprocess"].commands.values())):
        options = {parameter.name for command in own for parameter in command.params} - {"as_json", "tag", "weight"}
        assert options == inspect.signature(function).parameters.keys() - {"progress", "unknown", "grammar"}


def test_columns_are_chosen_in_a_data_frame():
    frame = pd.DataFrame({"deutsch": GERMAN, "id": range(80), "englisch": ENGLISH, "size": LABELS})
    by_name = cas.preprocess("classification", train=frame, text_column="englisch", label_column=4, out="frame")
    by_place = cas.preprocess("classification", train=list(zip(ENGLISH, LABELS, strict=True)), out="rows")
    assert by_name.manifest.sha256 == by_place.manifest.sha256


@pytest.mark.parametrize(
    ("task", "keywords", "message"),
    [
        ("lm", {"valid_sise": 3}, "Did you mean 'valid_size'"),
        ("lm", {"max_ratio": 2}, "has no max_ratio"),
        ("lm", {"vocab_size": "many"}, "must be of the type int"),
        ("lm", {"min_count": 0}, "at least 1"),
        ("lm", {"train": None}, "no training text"),
        ("lm", {"split": {"train": ENGLISH}}, "two splits"),
        ("translate", {}, "Did you mean 'translation'"),
        ("translation", {"tag": "bt"}, "Corpus"),
        ("translation", {"train": (GERMAN, ENGLISH[:-1])}, "<train sources> has 80 lines but <train targets> has 79"),
    ],
)
def test_preprocess_refuses(task, keywords, message, tmp_path):
    with pytest.raises(cas.UserError, match=message):
        cas.preprocess(task, **{"train": ENGLISH, "valid_size": 4, "out": "data"} | keywords)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_minute": 5}, "Did you mean 'max_minutes'"),
        ({"max_updates": 2.5}, "must be of the type int"),
        ({"seed": -1}, "from 0"),
        ({"seed": 1, "fairseq_flags": "--seed 2"}, "--seed"),
    ],
)
def test_train_refuses(keywords, message, lm_data):
    with pytest.raises(cas.UserError, match=message):
        cas.train(lm_data, arch="mogrifier_lm_tiny", out="run", **keywords)


def test_a_notebook_shows_a_bar_and_an_interrupt_saves_the_run(lm_data, forked_trainers, monkeypatch, capsys):
    shown = []
    handle = SimpleNamespace(display=lambda data, raw: None, update=lambda data, raw: shown.append(data))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(DisplayHandle=lambda: handle))
    on_event = TrainingProgress.on_event

    def interrupt_once(self, event):
        monkeypatch.setattr(TrainingProgress, "on_event", on_event)
        on_event(self, event)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(TrainingProgress, "on_event", interrupt_once)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt) as stopped:
        cas.train(lm_data, arch="mogrifier_lm_tiny", out="run", max_updates=10_000)
    assert signal.getsignal(signal.SIGINT) == handler
    assert any("<progress value=" in own.get("text/html", "") for own in shown)
    assert shown[-1] == {"text/plain": ""}
    saved = stopped.value.run.updates
    assert cas.train(lm_data, arch="mogrifier_lm_tiny", out="run", max_updates=saved + 1).updates == saved + 1
    assert f"from update {saved}" in capsys.readouterr().out
