"""Runs whose files were damaged or pruned, or whose weights blew up."""

import json
import os
import shutil

import pytest
import torch

from cas_lstm_plugins.models import weights
from cas_lstm_plugins.storage import run_folder


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.fixture
def copy(raw_run, tmp_path):
    return shutil.copytree(raw_run, tmp_path / "run")


def test_a_run_resumes_from_its_newest_whole_checkpoint(casctl, data, copy):
    command = ["train", data, "--arch", "cas_lstm_tiny", "--out", copy, "--max-updates"]
    cut_short(copy / "checkpoint_last.pt")
    shown = casctl(*command, 3).err
    assert "checkpoint_last.pt is damaged, so the run resumes from" in shown and "from update 2" in shown
    assert run_folder.describe(copy / "checkpoint_last.pt").updates == 3
    for path in copy.glob("*.pt"):
        cut_short(path)
    assert "remove them all to train from the start" in casctl(*command, 4, status=1).err


def test_averaging_survives_the_pruning_of_checkpoints(casctl, run, tmp_path, monkeypatch):
    casctl("export", run, "--average", 3, "--even-if-worse", "--out", tmp_path / "expected")
    copy = shutil.copytree(run, tmp_path / "run")
    oldest = run_folder.all_checkpoints(copy)[0].path
    read = weights.read_checkpoint

    def read_while_pruning(path):
        if path == oldest:
            path.unlink()
        checkpoint = read(path)
        if path.stem not in ("checkpoint_last", "checkpoint_best"):
            path.unlink()
        return checkpoint

    monkeypatch.setattr(weights, "read_checkpoint", read_while_pruning)
    casctl("export", copy, "--average", 3, "--even-if-worse", "--out", tmp_path / "found")
    found, expected = (weights.read_weights(tmp_path / name / "model.safetensors") for name in ("found", "expected"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("keeps_hashes", [True, False])
def test_changed_evaluation_text_is_refused(casctl, lm_run, lm_data, tmp_path, keeps_hashes):
    copy = shutil.copytree(lm_run, tmp_path / "run")
    manifest = json.loads((copy / "manifest.json").read_bytes())
    if keeps_hashes:
        manifest["data"]["path"] = str(tmp_path / "gone")
    else:
        del manifest["text_sha256"]
    (copy / "manifest.json").write_text(json.dumps(manifest))
    cut_short(copy / "text/test.txt")
    assert "test.txt is missing or has been changed" in casctl("evaluate", copy, status=1).err
    assert casctl("evaluate", copy, "--data", lm_data).out == casctl("evaluate", lm_run).out
    data = shutil.copytree(lm_data, tmp_path / "data")
    cut_short(data / "text/test.txt")
    assert "has been changed" in casctl("evaluate", lm_run, "--data", data, status=1).err


def test_a_blown_up_run_is_reported_and_its_json_is_valid(casctl, lm_data, tmp_path):
    command = ["train", lm_data, "--arch", "mogrifier_lm_tiny", "--out", tmp_path, "--max-updates", 3]
    for _ in range(2):  # the second time there is nothing left to train
        shown = casctl(*command, "--", "--lr", 1000, status=1).err
        assert "Training diverged" in shown and "nan" not in shown
    assert strict_json(casctl("evaluate", tmp_path, "--json").out)["perplexity"] is None
    assert "has no mean" in casctl("evaluate", tmp_path, "--save", "mine", status=1).err
    assert strict_json((tmp_path / "evaluations/mine.json").read_bytes())["figures"]["perplexity"] is None


def test_a_fine_tuned_classifier_resumes_with_its_vectors_still_frozen(casctl, tmp_path):
    rows, vectors = tmp_path / "rows.csv", tmp_path / "vectors.txt"
    rows.write_text("text,label\n" + "good film,yes\nbad film,no\n" * 50)
    vectors.write_text("good 1 0 0\nbad 0 1 0\nfilm 0 0 1\n")
    preprocess = ["preprocess", "classification", "--train", rows, "--valid", rows, "--out"]
    casctl(*preprocess, tmp_path / "data", "--vectors", vectors)
    advice = casctl(*preprocess, tmp_path / "more", "--vocab-from", tmp_path / "data").err
    assert "give --vectors in place of --vocab-from" in advice

    def train(data, out, updates, *more):
        folders = [tmp_path / data, "--out", tmp_path / out]
        casctl("train", *folders, "--arch", "cas_classifier_tiny", "--max-updates", updates, *more)
        return weights.read_weights(tmp_path / out / "checkpoint_last.pt")["sentences.embed.weight"].clone()

    pretrained = train("data", "parent", 1, "--", "--embeddings", "frozen")
    train("more", "child", 1, "--init-from", tmp_path / "parent")
    assert torch.equal(train("more", "child", 2), pretrained)
    assert run_folder.latest(tmp_path / "child").updates == 2
