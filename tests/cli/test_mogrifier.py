import gzip
import json
import math
import shutil

import pytest

import cas_lstm_plugins
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.files import sha256
from cas_lstm_plugins.models.weights import read_checkpoint, stored_task_state


@pytest.fixture
def figures(casctl):
    return lambda *words: json.loads(casctl("evaluate", *words, "--json").out)


def test_checkpoints_hold_the_mean_as_their_model(stream_run):
    whole = read_checkpoint(stream_run / "checkpoint_last.pt")
    theirs = stored_task_state(whole)
    assert theirs["average"]["count"] == 30
    assert "averaging the weights from update 121" in (stream_run / "train.log").read_text()
    stored = whole["model"]["decoder.reader.embed.weight"]
    assert stored.equal(theirs["average"]["mean"][0]) and not stored.equal(theirs["average"]["set_aside"][0])


def test_one_stream_whatever_the_window(casctl, figures, stream_run, corpus):
    text = corpus["test"][1].read_text(encoding="utf-8")
    usual = figures(stream_run)
    assert usual["tokens"] == len(text.split()) + 40 and usual["state_across_lines"] and usual["perplexity"] < 30
    for window in (1, 13, 10_000):
        assert figures(stream_run, "--window", window)["perplexity"] == pytest.approx(usual["perplexity"], rel=1e-5)
    assert figures(stream_run, "--softmax-temperature", 1)["perplexity"] == usual["methods"]["plain"]["perplexity"]
    for flag, expected in ((["--continuous"], usual), ([], figures(stream_run, "--each-line"))):
        rows = [line.split("\t") for line in casctl("score", stream_run, *flag, stdin=text.encode()).out.splitlines()]
        assert -sum(float(row[0]) for row in rows) / usual["tokens"] == pytest.approx(expected["cross_entropy"])
        assert expected["state_across_lines"] == bool(flag)
    assert figures(stream_run, stream_run)["perplexity"] == pytest.approx(usual["perplexity"])


def test_training_validates_what_evaluate_measures(figures, stream_run):
    events = map(json.loads, (stream_run / "metrics.jsonl").read_text().splitlines())
    last = [event for event in events if event["event"] == "valid"][-1]
    stored, tuned = (
        figures(stream_run, "--split", "valid", "--checkpoint", "last", *f) for f in ([], ["--tune-temperature"])
    )
    assert stored["cross_entropy"] / math.log(2) == pytest.approx(last["loss"], abs=1e-3)
    assert stored["settings"]["softmax_temperature"] == pytest.approx(
        tuned["settings"]["softmax_temperature"], abs=0.021
    )


def test_every_method_and_its_printed_settings(casctl, figures, stream_run, tmp_path):
    (text := tmp_path / "text").write_text("dog the the sees I\n" * 25)
    before = sha256(stream_run / "checkpoint_best.pt")
    search = [stream_run, "--input", text, "--mc-dropout", 2, "--dynamic", "--dynamic-batches", 1, "--tune-tokens", 60]
    found = figures(*search)
    assert list(found["methods"]) == ["plain", "temperature", "mc_dropout", "dynamic", "mc_dropout_and_dynamic"]
    assert len({method["perplexity"] for method in found["methods"].values()}) >= 4
    settings = casctl("evaluate", *search).out.split("Settings: ")[1].split()
    assert figures(stream_run, "--input", text, *settings)["methods"] == found["methods"]
    given = ["--dynamic", "--dynamic-decay", 0, "--dynamic-epsilon", 0.01, "--dynamic-window", 6, "--dynamic-lr"]
    still, adapted = (figures(stream_run, "--input", text, *given, lr)["perplexity"] for lr in (0, 0.001))
    assert still == pytest.approx(found["methods"]["temperature"]["perplexity"], rel=1e-5) and adapted < still / 2
    assert sha256(stream_run / "checkpoint_best.pt") == before


def test_an_export_scores_and_generates_as_its_run(casctl, figures, lm_data, stream_run, tmp_path):
    casctl("export", stream_run, "--out", tmp_path / "model")
    assert figures(tmp_path / "model", "--data", lm_data) == figures(stream_run)
    model = cas_lstm_plugins.load(tmp_path / "model")
    lines = model.generate(["I", ""], seed=2, samples=2, batch_size=1)
    assert casctl("generate", stream_run, "--seed", 2, "-n", 2, stdin=b"I\n\n").out.splitlines() == lines
    assert model.score(["the dog " * 1500])[0].tokens == 3001


def test_dynamic_evaluation_needs_the_training_text(casctl, stream_run, lm_data, tmp_path):
    run = shutil.copytree(stream_run, tmp_path / "run")
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["data"]["path"] = str(tmp_path / "gone")
    (run / "manifest.json").write_text(json.dumps(manifest))
    assert "holds no training text" in casctl("evaluate", run, "--dynamic", status=1).err
    casctl("evaluate", run, "--dynamic", "--data", lm_data, "--tune-tokens", 20, "--dynamic-batches", 1)


def test_zero_rounds_bring_the_lstms_tuned_values(casctl, lm_data, tmp_path):
    words = ["train", lm_data, "--arch", "mogrifier_lm_ptb", "--out", tmp_path, "--dry-run", "--", "--hidden-size", 4]
    assert "--lr 0.0023 " in casctl(*words).out
    line = casctl(*words, "--mogrifier-rounds", 0).out
    assert all(part in line for part in ("--lr 0.00304 ", "--max-update 200000 ", "--average-after 160000 "))


def test_reverse_copy_is_learnt(casctl, figures, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    sizes = ["--train-size", 2000, "--valid-size", 20, "--test-size", 50]
    casctl("preprocess", "reverse-copy", "--length", 3, "--vocab-size", 4, *sizes, "--out", data)
    flags = ["--hidden-size", 32, "--embed-ratio", 0.5, "--mogrifier-rank", 4, "--lr", 0.01, "--average-after", 140]
    casctl("train", data, "--arch", "mogrifier_reverse_copy", "--out", run, "--max-updates", 150, "--", *flags)
    casctl("export", run, "--out", tmp_path / "model")
    found = figures(tmp_path / "model", "--data", data)
    assert found["tokens"] == 200 and found["exact_match"] > 90 and found["perplexity"] < 1.1
    assert "line 2" in casctl("evaluate", run, "--input", "-", stdin=b"1 2\n9\n", status=1).err
    assert "casctl evaluate" in casctl("score", run, status=1).err


def test_spaced_out_characters_are_the_same_as_plain_text(tmp_path):
    (tmp_path / "plain").write_text(" ab <unk> \n\n c \n")
    (tmp_path / "spaced").write_text(" a b _ < u n k > \n\n c \n ")
    plain, spaced = (
        preprocess_lm(
            dict.fromkeys(("train", "valid"), tmp_path / name), tmp_path / f"{name}.data", LMOptions(unit="char")
        )
        for name in ("plain", "spaced")
    )
    assert all(plain.sha256[name] == spaced.sha256[name] for name in ("train.bin", "valid.bin", "dict.txt"))


@pytest.mark.parametrize(
    ("file", "unit", "tokens"),
    [("ptb/ptb.test.txt.gz", "word", 82_430), ("ptb-char/ptb.char.test.txt.gz", "char", 442_423)],
)
def test_the_penn_treebanks_token_counts(shared, tmp_path, file, unit, tokens):
    (head := tmp_path / "head").write_bytes(
        b"".join(gzip.decompress((shared / "data" / file).read_bytes()).splitlines(True)[:50])
    )
    made = preprocess_lm({"train": head, "valid": shared / "data" / file}, tmp_path / "data", LMOptions(unit=unit))
    assert made.splits["valid"].tokens[0] + made.splits["valid"].kept == tokens


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["evaluate", "LINES", "--dynamic"], "--dynamic is not for"),
        (["score", "LINES", "--continuous"], "Only the mogrifier_lm"),
        (["evaluate", "RUN", "--dynamic-lr", "0.1"], "needs --dynamic"),
        (["evaluate", "RUN", "--each-line", "--mc-dropout", "2"], "--each-line"),
        (["evaluate", "RUN", "--window", "0"], "above 0"),
        (["evaluate", "RUN", "RUN", "--dynamic"], "one model"),
        (["train", "--", "--max-tokens", "9"], "Leave out --max-tokens"),
        (["train", "--", "--task", "cas_sentence_lm"], "Leave out --task"),
        (["train", "--", "--l2-penalty", "-1"], "at least 0"),
        (["train", "--", "--state-reset", "2"], "probability"),
        (["train", "--", "--update-freq", "1,2"], "one number"),
    ],
)
def test_refusals(casctl, stream_run, lm_run, lm_data, tmp_path, words, message):
    if words[0] == "train":
        words = ["train", lm_data, "--arch", "mogrifier_lm_tiny", "--out", tmp_path / "out", *words[1:]]
    assert message in casctl(*({"RUN": stream_run, "LINES": lm_run}.get(word, word) for word in words), status=1).err
    assert not any(tmp_path.iterdir())
