"""The model card, and exports that are to be shared."""

import json
import shutil

import lxml.html
import pytest
import torch
from markdown_it import MarkdownIt

from cas_lstm_plugins.families.classification.preprocess import preprocess_classification


def shown(export):
    """The card as a reader sees it."""
    html = MarkdownIt("commonmark").enable("table").render((export / "README.md").read_text(encoding="utf-8"))
    return lxml.html.fromstring(html)


def score_rows(export):
    return [[cell.text for cell in row] for row in shown(export).xpath("//tbody/tr")]


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def test_the_card_has_the_task_data_sizes_and_scores_of_its_weights(casctl, copy, tmp_path):
    casctl("evaluate", copy, "--save", "greedy", "--beam", 1)
    bleu = json.loads((copy / "evaluations" / "greedy.json").read_text())["figures"]["bleu"]
    casctl("export", copy, "--out", tmp_path / "best")
    manifest = json.loads((copy / "manifest.json").read_text())
    card = shown(tmp_path / "best").text_content()
    for fact in ("translation", "de to en", "cas_lstm_tiny", "valid 40", "casctl translate MODEL", '.load("MODEL")'):
        assert fact in card
    assert f"Parameters: {manifest['parameters']:,}" in card
    assert "/" not in card
    [updates] = json.loads((tmp_path / "best" / "manifest.json").read_text())["updates"]
    events = map(json.loads, (copy / "metrics.jsonl").read_text().splitlines())
    [valid] = [event for event in events if event["event"] == "valid" and event["updates"] == updates]
    rows = score_rows(tmp_path / "best")
    assert [f"Training, at update {updates:,}", "valid", "Perplexity", f"{valid['perplexity']:.2f}"] in rows
    assert ["Saved evaluation greedy", "test", "BLEU", f"{bleu:.2f}"] in rows


def test_a_mean_is_validated_and_a_worse_one_is_exported_only_if_asked(casctl, copy, data, tmp_path):
    def export(name, *words):
        warnings = casctl("export", copy, "--out", tmp_path / name, *words).err
        return (tmp_path / name / "model.safetensors").read_bytes(), "mean is worse" in warnings

    def change_weights(name, change):
        checkpoint = torch.load(copy / name)
        for key, tensor in checkpoint["model"].items():
            checkpoint["model"][key] = change(tensor) if tensor.is_floating_point() else tensor
        torch.save(checkpoint, copy / name)

    best, _ = export("best")
    change_weights("checkpoint11.pt", torch.neg)  # which all but cancels the last one
    assert export("guarded", "--average", 2) == (best, True)
    assert export("forced", "--average", 2, "--even-if-worse")[0] != best
    figures = json.loads(casctl("evaluate", tmp_path / "forced", "--data", data, "--split", "valid", "--json").out)
    assert ["Export, of the mean", "valid", "BLEU", f"{figures['bleu']:.2f}"] in score_rows(tmp_path / "forced")

    change_weights("checkpoint11.pt", torch.neg)
    change_weights("checkpoint_best.pt", torch.neg)
    assert not export("better", "--average", 2)[1]
    assert len(json.loads((tmp_path / "better" / "manifest.json").read_text())["updates"]) == 2


def test_users_text_stays_text_and_an_export_has_no_path(casctl, fit, tmp_path):
    labels = ["<b>*x*</b> | `y`", "[a](b) &amp;"]
    home = tmp_path / "private-name"
    home.mkdir()
    (home / "rows.tsv").write_text("text\tlabel\n" + "".join(f"word{n % 2}\t{labels[n % 2]}\n" for n in range(20)))
    preprocess_classification({"train": home / "rows.tsv", "valid": home / "rows.tsv"}, home / "data")
    fit(home / "run", "--cell", "lstm", data=home / "data", arch="cas_classifier_tiny", max_updates=1)

    casctl("export", home / "run", "--out", tmp_path / "kept")
    assert "your own text" in casctl("export", home / "run", "--out", tmp_path / "shared", "--share").err
    items = [item.text_content() for item in shown(tmp_path / "shared").iter("li")]
    assert f"Labels: {'; '.join(labels)}" in items
    assert any(item.startswith("Changes to the architecture: --cell lstm") for item in items)
    assert [row[2] for row in score_rows(tmp_path / "shared")] == ["Accuracy", "Macro F1"]

    def files_with_a_path(export):
        return [path.name for path in export.iterdir() if b"private-name" in path.read_bytes()]

    assert files_with_a_path(tmp_path / "kept") == files_with_a_path(tmp_path / "shared") == []
    assert "--data" in casctl("evaluate", tmp_path / "shared", status=1).err
    expected = casctl("evaluate", home / "run", "--json").out
    assert casctl("evaluate", tmp_path / "shared", "--data", home / "data", "--json").out == expected

    shutil.rmtree(home / "data")
    casctl("export", home / "run", "--out", tmp_path / "late")
    assert "Size: unknown" in shown(tmp_path / "late").text_content()
