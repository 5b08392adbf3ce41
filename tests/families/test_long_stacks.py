"""Bounded stacks through casctl: a carried stream, and lines far above the usual length limit."""

import json
import math
import random

import pytest
import torch

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.lm.preprocess import preprocess_lm
from cas_lstm_plugins.models.weights import read_weights
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training

LONG = 8192
TRANSFORMER = "stack_transformer_lm_tiny"
STREAM = ["--hidden-size", "16", "--stack-window", "5", "--stack-symbols", "2", "--lr", "0.02", "--batch-size", "8"]
STREAM += ["--tokens-per-sample", "7", "--valid-streams", "1", "--temperature-tokens", "100"]


@pytest.fixture(scope="module")
def train_stream(fit, lm_data):
    return lambda out, updates: fit(out, *STREAM, data=lm_data, arch="stack_rnn_lm_stream", max_updates=updates)


@pytest.fixture(scope="module")
def rnn_run(train_stream, once):
    return once("stack-stream", lambda out: train_stream(out, 20))


def test_a_stream_is_evaluated_as_it_was_validated_whatever_the_window(rnn_run, casctl):
    def bits(*options):
        metrics = json.loads(casctl("evaluate", rnn_run, "--split", "valid", "--json", *options).out)
        assert metrics["state_across_lines"] == ("--each-line" not in options)
        return math.log2(metrics["perplexity"])

    validated = pytest.approx(run_folder.latest(rnn_run).best, abs=1e-3)
    assert bits() == validated
    assert bits("--window", 11) == validated
    assert bits("--each-line") != validated
    assert "no dropout" in casctl("evaluate", rnn_run, "--mc-dropout", 2, status=1).err


def test_a_stream_model_is_exported_scored_sampled_and_drawn(rnn_run, casctl, tmp_path):
    casctl("export", rnn_run, "--out", tmp_path / "model")
    model = cas_lstm_plugins.load(tmp_path / "model")
    lines = model.generate(["I", "I"], seed=1, max_tokens=9)
    assert lines == cas_lstm_plugins.load(rnn_run).generate(["I", "I"], seed=1, max_tokens=9)
    alone, carried = ([line.log_prob for line in model.score(lines, continuous=flag)] for flag in (False, True))
    assert alone[0] != pytest.approx(carried[0], abs=1e-4)  # only the stream starts from zeros
    assert alone[1] != pytest.approx(carried[1], abs=1e-4)

    [view] = json.loads(casctl("inspect", rnn_run, "--text", "I " * 8, "--json").out)["views"]
    top = torch.tensor(view["top"])
    assert top.shape == (9, 10) and top[-1, -5:].all() and not top[-1, :-5].any()


@pytest.mark.slow
def test_a_resumed_stream_equals_an_unbroken_one(rnn_run, train_stream, tmp_path):
    for updates in (9, 20):
        train_stream(tmp_path / "parts", updates)
    weights = (read_weights(run / "checkpoint_last.pt") for run in (rnn_run, tmp_path / "parts"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.fixture(scope="module")
def long_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "line.txt"
    path.write_text(" ".join(random.Random(0).choices("abcd", k=LONG)) + "\n", encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def long_data(long_text):
    preprocess_lm({"train": long_text, "valid": long_text}, long_text.parent / "data")
    return long_text.parent / "data"


def test_the_refusal_of_a_long_line_suggests_a_bound(long_data, tmp_path):
    def plan(*flags):
        flags = ["--max-tokens", str(LONG + 1), *flags]
        return plan_training(TrainConfig(data=long_data, arch=TRANSFORMER, out=tmp_path, fairseq_flags=flags))

    with pytest.raises(UserError, match=r"above --length-limit 512.*--stack-window.*--stack-depth"):
        plan()
    plan("--stack-window", "8")


@pytest.mark.slow
def test_a_transformer_trains_on_scores_and_samples_long_lines(long_data, long_text, casctl, tmp_path):
    sizes = ["--embed-dim", 8, "--ffn-dim", 8, "--attention-heads", 1, "--tie-embeddings", "none"]
    flags = [*sizes, "--stack-window", 8, "--max-tokens", LONG + 1, "--lr", 0.1, "--warmup-updates", 0]
    run = tmp_path / "run"
    casctl("train", long_data, "--arch", TRANSFORMER, "--out", run, "--max-updates", 3, "--", *flags)
    assert ", 0 redone in log space" in (run / run_folder.LOG).read_text(encoding="utf-8")
    [scored] = map(json.loads, casctl("score", run, "--json", stdin=long_text.read_bytes()).out.splitlines())
    assert scored["tokens"] == LONG + 1
    assert -scored["log_prob"] / math.log(2) / (LONG + 1) == pytest.approx(run_folder.latest(run).best, abs=1e-3)
    sampled = casctl("generate", run, "--max-tokens", LONG, "--top-k", 2, "--seed", 1, stdin=b"\n").out
    assert len(sampled.split()) == LONG
