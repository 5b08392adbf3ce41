"""Choosing a classifier by macro F1, and noticing one that has learnt only the majority class."""

import json
import random

import pytest

from cas_lstm_plugins.families import CLASSIFICATION
from cas_lstm_plugins.families.classification.preprocess import preprocess_classification
from cas_lstm_plugins.models.weights import read_checkpoint
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.layout import Machines
from cas_lstm_plugins.training.plan import plan_training
from tests.helpers import trainers

ROWS = {
    "train": {"common": 80, "rare": 20, "rarer": 10, "not in valid": 2},
    "valid": {"common": 16, "rare": 3, "rarer": 1},
}


def labelled(folder, text_for):
    for split, counts in ROWS.items():
        rows = [f"{text_for(label)}\t{label}\n" for label, count in counts.items() for _ in range(count)]
        (folder / f"{split}.tsv").write_text("".join(["text\tlabel\n", *rows]))
    preprocess_classification({split: folder / f"{split}.tsv" for split in ROWS}, folder / "data")
    return folder / "data"


def test_macro_f1_on_two_ranks_is_that_of_evaluate(casctl, tmp_path):
    draw = random.Random(0)
    data = labelled(tmp_path, lambda label: label if draw.random() < 0.7 else "rare")
    config = TrainConfig(
        data=data,
        arch="cas_classifier_tiny",
        out=tmp_path / "run",
        max_epochs=3,
        select_by="macro_f1",
        fairseq_flags=["--batch-size", "8", "--batch-size-valid", "7"],  # three batches: one rank gets a filler
        machines=Machines(2),
    )
    trainers.train(plan_training(config))
    best = read_checkpoint(tmp_path / "run" / "checkpoint_best.pt")["extra_state"]["best"]
    metrics = json.loads(casctl("evaluate", tmp_path / "run", "--split", "valid", "--json").out)
    assert best == pytest.approx(metrics["macro_f1"], abs=1e-3)
    assert 30 < best < metrics["accuracy"]


def test_training_says_when_only_the_majority_class_is_learnt(casctl, tmp_path):
    data = labelled(tmp_path, lambda label: "all alike")
    words = ["--arch", "cas_classifier_tiny", "--out", tmp_path / "run", "--max-epochs", 3, "--select-by", "macro_f1"]
    result = casctl("train", data, *words, "--", "--head-norm", "none")
    assert "always answering 'common', the majority class of valid: macro_f1 29.63 against 29.63" in result.err
    assert "macro F1 29.63" in result.err
    assert "best validation macro_f1 29.63" in result.out


@pytest.mark.parametrize(
    ("selected_by", "accuracy", "macro_f1", "warns"),
    [("accuracy", 80, 50, True), ("loss", 75, 50, True), ("accuracy", 85, 20, False), ("macro_f1", 70, 50, False)],
)
def test_the_majority_class_is_beaten_by_the_chosen_metric(tmp_path, selected_by, accuracy, macro_f1, warns):
    data = read_manifest(labelled(tmp_path, str), DataManifest)
    best = {"accuracy": accuracy, "macro_f1": macro_f1}
    assert bool(CLASSIFICATION.training_warnings(data, "valid", selected_by, best)) == warns
