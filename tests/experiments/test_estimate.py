"""A recipe's --estimate. These check what is counted; how long things take is for the recipes' guide to record."""

import dataclasses
import os
import re
import shlex
import subprocess
from argparse import Namespace
from pathlib import Path

import pytest

from cas_lstm_plugins.corpora.downloads import download, random_text, sizes
from cas_lstm_plugins.corpora.downloads.catalogue import CORPORA
from cas_lstm_plugins.experiments.estimate import data, recipe, training
from cas_lstm_plugins.experiments.estimate.schedule import Pace, run_cost, sweep_seconds, validation_updates
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.inference import timing
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.storage.manifest import DataManifest, RunManifest, read_manifest
from cas_lstm_plugins.training import flags

FOLDER = Path(__file__).parents[2] / "recipes"
RECIPES = sorted(path for path in FOLDER.glob("*.sh") if path.stem not in ("lib", "quickstart", "gpu_check"))
PACE = Pace(start_up=5, update=2, validation=30, updates_per_epoch=100, checkpoint_bytes=1000)
ARGUMENTS = {
    **dict.fromkeys(["max_update", "stop_time_hours", "patience"], 0),
    **dict.fromkeys(["validate_interval_updates", "save_interval_updates"], 0),
    **dict.fromkeys(["validate_interval", "save_interval", "keep_last_epochs", "keep_interval_updates"], 1),
    "max_epoch": 10,
}
OWN_RECIPE = """#!/usr/bin/env bash
# A title
set -euo pipefail
source {library}
start "$@"
for name in wanted other; do
  wanted "$name" || continue
  stream_data ptb word
  stream_data ptb word
  sweep "$name" ptb-word --arch mogrifier_lm_tiny --max-epochs 7 --search lr=0.1,0.2 --trials 2 \\
    --trial-updates 1000 -- --hidden-size 4
  evaluate "$name" test --mc-dropout 2 --dynamic
  run score "$out/$name/model/seed-2" --input "$text/ptb/test.txt"
  run score "$out/$name/model/seed-2" --input "$text/absent"
done
finish
"""


def test_validations_and_checkpoints_are_counted_as_a_real_run_has_them(fit, lm_data, tmp_path):
    run = tmp_path / "run"
    intervals = ["--validate-interval-updates", "4", "--save-interval-updates", "7", "--batch-size", "80"]
    kept = ["--keep-last-epochs", "1", "--keep-interval-updates", "1", "--average-patience", "0"]
    fit(run, *intervals, *kept, "--hidden-size", "4", data=lm_data, arch="mogrifier_lm_tiny", max_epochs=2, patience=0)
    events = run_folder.read_metrics(run)
    epoch = next(event["updates"] for event in events if event["event"] == "epoch")
    args = flags.parse(shlex.split(read_manifest(run, RunManifest).starts[0].command)[1:])
    cost = run_cost(args, 0, dataclasses.replace(PACE, updates_per_epoch=epoch))
    validated = [event["updates"] for event in events if event["event"] == "valid"]
    assert validation_updates(args, epoch, cost.updates) == validated and len(validated) > 5
    assert cost.disk == PACE.checkpoint_bytes * len(list(run.glob("checkpoint*.pt")))


@pytest.mark.parametrize(
    ("changes", "seconds", "least_seconds"),
    [
        ({}, 5 + 2000 + 300, None),
        ({"max_update": 150}, 5 + 300 + 60, None),
        ({"patience": 3}, 5 + 2000 + 300, 5 + 800 + 120),
        ({"patience": 9}, 5 + 2000 + 300, None),  # it cannot run out before the last validation
        ({"max_epoch": 0, "stop_time_hours": 1}, 5 + 3600, None),
    ],
)
def test_a_run_ends_at_its_first_limit_unless_it_stops_early(changes, seconds, least_seconds):
    cost = run_cost(Namespace(**ARGUMENTS | changes), 0, PACE)
    assert (cost.seconds, cost.least_seconds) == (seconds, least_seconds or seconds)
    assert cost.may_stop_early == bool(least_seconds)


def test_jobs_share_out_the_trials_and_then_the_seeds():
    assert sweep_seconds([1, 10], [1, 10], trials=3, seeds=2, jobs=1) == 5 * 11
    assert sweep_seconds([1, 10], [1, 10], trials=3, seeds=2, jobs=2) == 21 + 12
    assert sweep_seconds([1, 2], [1, 10], trials=3, seeds=2, jobs=99) == 2 + 10


def test_extrapolation_tells_loading_from_the_work_on_each_item(monkeypatch):
    spent = [100]  # the first call's compiling
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(spent))
    found = timing.extrapolate(lambda count: spent.append(3 + count / 100), fewest=4, most=10**9)
    assert found == pytest.approx((3, 0.01)) and len(spent) < 10


def test_every_corpus_has_a_size_that_agrees_with_the_catalogue():
    assert {name for name, corpus in CORPORA.items() if corpus.files} <= sizes.SIZES.keys()
    for name, size in sizes.SIZES.items():
        if not (CORPORA[name].convert or size.form is random_text.minimal_pairs):
            assert size.lines.keys() == CORPORA[name].files.keys()
            assert all(file.lines in (None, size.lines[key]) for key, file in CORPORA[name].files.items())


@pytest.mark.parametrize("held_out", [100, 0.1])
def test_a_sample_scales_to_the_counts_of_the_whole_text(monkeypatch, tmp_path, held_out):
    size = sizes.CorpusSize(lines={"train.txt": 9000, "test.txt": 500}, words=10, vocabulary=200)

    def preprocessed(name):
        file_scales = sizes.write_sample(size, tmp_path / name, head=3000)
        files = {path.stem: path for path in file_scales}
        manifest = preprocess_lm(files, tmp_path / name / "data", LMOptions(valid_size=held_out))
        scales = data.split_scales(manifest, {split: file_scales[path] for split, path in files.items()})
        data.claim_real_size(tmp_path / name / "data", scales)
        return manifest, read_manifest(tmp_path / name / "data", DataManifest)

    whole, _ = preprocessed("whole")
    monkeypatch.setattr(sizes, "_MOST_TRAINING_WORDS", 5000)
    monkeypatch.setattr(sizes, "_MOST_HELD_OUT_WORDS", 1000)
    sample, scaled = preprocessed("sample")
    assert sample.splits["train"].kept < 600 and sample.vocab_size == whole.vocab_size
    for split, stats in whole.splits.items():
        assert scaled.splits[split].kept == pytest.approx(stats.kept, rel=0.02)
        assert scaled.splits[split].tokens == pytest.approx(stats.tokens, rel=0.3)


@pytest.fixture
def listed_commands(tmp_path):
    """Runs a recipe's --estimate with a `casctl` that only keeps the list that it is given, and gives that file."""
    for name in ("bin", "scratch"):
        (tmp_path / name).mkdir()
    (tmp_path / "bin/casctl").write_text(f'#!/bin/sh\n[ "$1" = estimate ] && cp "$2" "{tmp_path}/commands"\n')
    (tmp_path / "bin/casctl").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "TMPDIR": str(tmp_path / "scratch")}

    def listed_commands(script, *options):
        subprocess.run(["bash", script, "--estimate", "--out", tmp_path / "out", *options], env=environment, check=True)
        assert not (tmp_path / "out").exists() and not list((tmp_path / "scratch").iterdir())
        return tmp_path / "commands"

    return listed_commands


@pytest.fixture
def _brief_and_offline(monkeypatch):
    monkeypatch.setattr(training, "_CPU_SECONDS", 0)
    monkeypatch.setattr(training, "_FEWEST_UPDATES", 1)
    monkeypatch.setattr(timing, "_ENOUGH_SECONDS", 1e-3)
    monkeypatch.setattr(sizes, "_MOST_TRAINING_WORDS", 9000)
    monkeypatch.setattr(sizes, "_MOST_HELD_OUT_WORDS", 500)
    monkeypatch.setattr(sizes, "_MOST_OTHER_WORDS", 500)
    monkeypatch.setattr(download, "fetch", lambda *arguments: pytest.fail("It downloads."))


@pytest.mark.usefixtures("_brief_and_offline")
def test_a_new_recipe_is_estimated_at_its_corpuss_real_size(casctl, listed_commands, tmp_path, monkeypatch):
    script = tmp_path / "own.sh"
    script.write_text(OWN_RECIPE.format(library=shlex.quote(str(FOLDER / "lib.sh"))))
    totals = []
    report = recipe.RecipeEstimate.report
    monkeypatch.setattr(recipe.RecipeEstimate, "report", lambda total: totals.append(total) or report(total))
    shown = casctl("estimate", listed_commands(script, "--only", "want*", "--seeds", "4", "--jobs", "2")).out

    [total] = totals
    [sweep] = total.sweeps
    [model] = sweep.models
    assert model.run.updates == pytest.approx(7 * 929_589 / (8 * 20), rel=0.1)  # the real text's tokens, in batches
    assert model.trial.updates == 1000 and sweep.evaluated_runs == 4 and model.evaluation_seconds > 0
    training_seconds = model.trial.seconds + 2 * model.run.seconds
    assert total.seconds() == pytest.approx(training_seconds + model.evaluation_seconds + total.other_seconds)
    assert total.disk() - total.corpus_bytes == pytest.approx(2 * model.trial.disk + 4 * model.run.disk)
    assert shown.startswith("wanted: 2 short trials and 4 seeds of each model, 2 at a time")
    assert "upper bound" in shown and re.search(r"^Time: at most [\d.]+ hours.*\nDisk: about", shown, re.MULTILINE)
    assert total.omissions == ["`casctl score` does not run on stand-ins, and is not counted."]


@pytest.mark.usefixtures("_brief_and_offline")
@pytest.mark.parametrize(("pairs", "is_scaled"), [(15, False), (100_000, True)])
def test_a_vocabulary_that_grows_with_the_text_is_said_to_be_too_small(casctl, tmp_path, pairs, is_scaled):
    total = recipe.RecipeEstimate(lambda stage: None)
    total.download("europarl", tmp_path / "text", head=None, mirror=None)
    files = {split: tmp_path / f"text/{split}.de" for split in ("train", "valid")}
    words = ["preprocess", "translation", "--protocol", "europarl", "--train-size", pairs, "--out", tmp_path / "data"]
    for split, source in files.items():
        words += [f"--{split}", source, source.with_suffix(".en")]
    total.preprocess(lambda given: casctl(*given), words, tmp_path / "data", files, {"train": pairs})
    assert any("counted too low" in omission for omission in total.omissions) == is_scaled


@pytest.mark.slow
@pytest.mark.usefixtures("_brief_and_offline")
@pytest.mark.parametrize("script", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_can_be_estimated_in_full(casctl, listed_commands, script):
    shown = casctl("estimate", listed_commands(script, "--scale", "smoke")).out
    assert "\nTime: " in shown and "does not run" not in shown and "is unknown" not in shown
