import math
import re
import shutil
from collections import Counter

import pytest
import torch

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.models.weights import read_weights
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training

ARCH = "stack_transformer_lm_tiny"


@pytest.fixture(scope="module")
def model(lm_run):
    return cas_lstm_plugins.load(lm_run)


@pytest.fixture(scope="module")
def lines(corpus):
    return corpus["valid"][1].read_text(encoding="utf-8").splitlines()


def test_scores_agree_with_fairseqs_validation_and_show_learning(model, lm_run, lm_data, lines):
    scores = model.score(lines)
    bits = sum(sum(line.surprisals) for line in scores) / sum(line.tokens for line in scores)
    assert bits == pytest.approx(run_folder.latest(lm_run).best, abs=1e-3)
    assert bits < 0.6 * math.log2(read_manifest(lm_data, DataManifest).vocab_size)
    assert [line.log_prob for line in model.score(lines, batch_size=1)] == pytest.approx(
        [line.log_prob for line in scores], abs=1e-4
    )
    assert ", 0 redone in log space" in (lm_run / run_folder.LOG).read_text(encoding="utf-8")


def test_a_uniform_model_scores_its_vocabulary_size(lm_run, lm_data, lines):
    uniform = cas_lstm_plugins.load(lm_run, lm_run)
    for member in uniform.models:
        torch.nn.init.zeros_(member.decoder.embed_tokens.weight)
    outcomes = read_manifest(lm_data, DataManifest).vocab_size - 2  # all but the start and the padding
    [line] = uniform.score(lines[:1])
    assert math.exp(-line.log_prob / line.tokens) == pytest.approx(outcomes, rel=1e-5)


def test_samples_follow_the_seed_and_not_the_batch(model, lines):
    prompts = ["", *(" ".join(line.split()[:n]) for n, line in enumerate(lines[:5], 1)), "Qqq"]
    first = model.generate(prompts, seed=1, samples=2)
    assert (
        first == model.generate(prompts, seed=1, samples=2, batch_size=1) != model.generate(prompts, seed=2, samples=2)
    )
    assert all(text.startswith(prompts[n // 2]) and "<" not in text for n, text in enumerate(first))
    assert model.generate(samples=20) != model.generate(samples=20)
    greedy = model.generate(prompts, temperature=0)
    assert greedy == model.generate(prompts, top_k=1) == model.generate(prompts, top_p=1e-9)


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0}, {"top_k": 3}, {"top_p": 0.6}])
def test_samples_follow_the_models_probabilities(model, options):
    words, size = model._vocabulary.pieces[4:], 3000
    scored = model.score([f"the {word}" for word in words] + ["the"])
    shares = {line.text: 2 ** (-line.surprisals[1] / options.get("temperature", 1)) for line in scored}
    ranked, kept = sorted(shares, key=shares.get, reverse=True), {}
    for text in ranked[: options.get("top_k")]:
        if sum(kept.values()) < options.get("top_p", 2) * sum(shares.values()):
            kept[text] = shares[text]
    counts = Counter(model.generate(["the"], samples=size, max_tokens=1, seed=0, batch_size=1000, **options))
    assert counts.keys() <= kept.keys()
    for text, share in kept.items():
        expected = size * share / sum(kept.values())
        assert abs(counts[text] - expected) < 4.5 * math.sqrt(expected) + 2


def test_the_length_limit_is_kept_and_can_be_raised(lm_run, caplog):
    short = cas_lstm_plugins.load(lm_run, length_limit=4)
    assert len(short.generate(["I"], temperature=0)[0].split()) == 3 and "length limit" in caplog.text
    with pytest.raises(UserError, match=r"Line 2 has 5 tokens.*--length-limit"):
        short.score(["a b c", "a b c d"])
    with pytest.raises(UserError, match="limit of 512"):
        cas_lstm_plugins.load(lm_run).score(["the " * 512])
    assert cas_lstm_plugins.load(lm_run, length_limit=600).score(["the " * 512])[0].tokens == 513


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--length-limit", "6"], r"above --length-limit 6.*--max-length 5"),
        (["--sample-break-mode", "none"], "one whole line"),
        (["--tokens-per-sample", "9"], "--length-limit sets"),
        (["--task", "language_modeling"], "with the task cas_sentence_lm"),
        (["--lr-shrink", "0"], "--lr-shrink is 0"),
        (["--min-gain", "5"], "--min-gain is 5"),
        (["--stop-within", "-1"], "--stop-within is -1"),
        (["--stop-within", "0.05"], "preprocess cfl"),
        (["--best-checkpoint-metric", "nll_loss"], "reports no"),
        (["--criterion", "label_smoothed_cross_entropy"], "Label smoothing"),
        (["--stack-layers", "7"], "layers 1 to 2"),
    ],
)
def test_what_cannot_train_is_refused_first(lm_data, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        plan_training(TrainConfig(data=lm_data, arch=ARCH, out=tmp_path, fairseq_flags=flags))


def test_a_resumed_run_keeps_its_schedule_and_equals_an_unbroken_one(fit, lm_data, tmp_path):
    flags = ["--lr", "0.3", "--warmup-updates", "0", "--lr-patience", "0", "--validate-interval-updates", "2"]
    flags += ["--stack-activation", "tanh"]  # exp would overflow at this rate
    options = {"data": lm_data, "arch": ARCH, "patience": 0}
    fit(tmp_path / "whole", *flags, max_updates=12, **options)
    fit(tmp_path / "parts", *flags, max_updates=7, **options)
    fit(tmp_path / "parts", "--length-limit", "600", max_updates=12, **options)
    logs, weights = [], []
    for run in (tmp_path / "whole", tmp_path / "parts"):
        logs.append(re.findall(r"the rate is now \S+", (run / run_folder.LOG).read_text(encoding="utf-8")))
        weights.append(read_weights(run / "checkpoint_last.pt"))
    assert logs[0] and logs[0] == logs[1]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises(UserError, match="--stack nondeterministic, and cannot resume with none"):
        fit(tmp_path / "parts", "--stack", "none", **options)


def test_a_baseline_with_its_own_sizes_resumes(fit, lm_data, tmp_path):
    options = {"data": lm_data, "arch": "stack_rnn_lm_cfl"}
    fit(tmp_path, "--stack", "none", max_updates=1, **options)
    assert plan_training(TrainConfig(out=tmp_path, **options)).resume.updates == 1


def test_a_changed_dictionary_is_noticed(lm_run, tmp_path):
    run = shutil.copytree(lm_run, tmp_path / "run")
    entries = (run / "dict.txt").read_text(encoding="utf-8").splitlines(keepends=True)
    (run / "dict.txt").write_text("".join(reversed(entries)), encoding="utf-8")
    with pytest.raises(UserError, match=r"dict\.txt is not the one"):
        cas_lstm_plugins.load(run)


def test_a_stack_transformer_translates_within_its_length_limit(stack_run, corpus, caplog):
    translator = cas_lstm_plugins.load(stack_run)
    sources = corpus["test"][0].read_text(encoding="utf-8").splitlines()
    best = [hypotheses[0] for hypotheses in translator.nbest(sources, 1)]
    assert [found.text for found in best] == translator.translate(sources, batch_size=1)
    rescored = translator.score(sources, [found.text for found in best])
    assert [pair.log_prob for pair in rescored] == pytest.approx([found.log_prob for found in best], abs=1e-3)
    assert translator.translate(["Hund " * 100], max_length=500)[0] and "against 39" in caplog.text
