"""A recipe's --estimate. These check what is counted; how long things take is for the recipes' guide to record."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from cas_lstm_plugins.corpora.downloads import download
from cas_lstm_plugins.corpora.downloads.catalogue import CORPORA
from cas_lstm_plugins.experiments import estimate
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from casctl.commands import estimate as command

FOLDER = Path(__file__).parents[2] / "recipes"
RECIPES = sorted(path for path in FOLDER.glob("*.sh") if path.stem not in ("lib", "quickstart", "gpu_check"))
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
done
finish
"""


def test_every_corpus_to_train_on_has_a_size_that_agrees_with_its_files():
    trained_on = [
        (corpus, file) for corpus in CORPORA.values() for name, file in corpus.files.items() if "train." in name
    ]
    assert len(trained_on) > 10
    assert all(file.lines in (None, corpus.size.lines) and corpus.size.lines for corpus, file in trained_on)


def test_a_sample_scales_to_the_rows_of_the_whole_text(monkeypatch, tmp_path):
    monkeypatch.setattr(estimate, "_SAMPLE_WORDS", 9000)
    text = estimate.write_sample("ptb", tmp_path / "text", head=3000, is_mirrored=True)
    files = {name: tmp_path / f"text/{name}.txt" for name in ("train", "test")}
    rows = preprocess_lm(files, tmp_path / "data", LMOptions(unit="word", valid_size=100)).splits["train"].kept
    assert rows < 500
    assert rows * estimate.data_sample(tmp_path / "data", text.scale, files, None).scale == pytest.approx(2900)
    assert rows * estimate.data_sample(tmp_path / "data", text.scale, files, 700).scale == pytest.approx(700)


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
    monkeypatch.setattr(estimate, "_CPU_SECONDS", 0)
    monkeypatch.setattr(estimate, "_SAMPLE_WORDS", 9000)
    monkeypatch.setattr(download, "fetch", lambda *arguments: pytest.fail("It downloads."))


@pytest.mark.usefixtures("_brief_and_offline")
def test_a_new_recipe_is_estimated_at_its_corpuss_real_size(casctl, listed_commands, tmp_path, monkeypatch):
    script = tmp_path / "own.sh"
    script.write_text(OWN_RECIPE.format(library=shlex.quote(str(FOLDER / "lib.sh"))))
    printed = []
    monkeypatch.setattr(command, "_print_estimate", lambda models, corpus_bytes: printed.extend(models))
    clock = iter([0, 100, 500, 506])  # the first run takes 100 seconds for an update, and the warm one 6 for three
    monkeypatch.setattr(estimate, "perf_counter", lambda: next(clock))
    casctl("estimate", listed_commands(script, "--only", "want*", "--seeds", "3", "--jobs", "2"))

    [(sweep, model)] = printed
    assert (sweep, model.runs, model.update_seconds) == ("wanted", 5, 2)
    assert model.updates == pytest.approx(7 * 929_589 / (8 * 20), rel=0.1)  # the real text's tokens, in batches
    assert model.seconds == 2 * (1000 + 2 * model.updates)  # two trials side by side, and three seeds in two turns
    assert model.disk > 5 * 3 * 8 * model.parameters  # three checkpoints, of the weights and the optimiser's state


@pytest.mark.slow
@pytest.mark.usefixtures("_brief_and_offline")
@pytest.mark.parametrize("script", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_can_be_estimated(casctl, listed_commands, script):
    shown = casctl("estimate", listed_commands(script, "--scale", "smoke")).out
    assert "\nTime: about" in shown and "\nDisk: about" in shown
