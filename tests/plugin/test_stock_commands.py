"""The real fairseq-* programs, with the package as --user-dir."""

import math
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.environment import user_dir
from cas_lstm_plugins.families import LANGUAGE_MODELLING
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.inference.evaluation import EvalConfig
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training

PROGRAMS = Path(sysconfig.get_path("scripts"))
TINY = ["--arch", "cas_lstm_tiny", "--optimizer", "adam", "--lr", "0.01", "--max-tokens", "400", "--num-workers", "0"]


def stock(program, *words, plugin=None, **options):
    command = [PROGRAMS / f"fairseq-{program}", *words, "--user-dir", plugin or user_dir(), "--cpu"]
    quiet = os.environ | {"PYTHONWARNINGS": "ignore::SyntaxWarning"}  # fairseq's source, before any plugin loads
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **{"env": quiet} | options)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr and "DEBUG" not in done.stderr
    return done.stdout


def hypotheses(output):
    rows = sorted(
        (int(line[2:].split("\t")[0]), line.split("\t")[2]) for line in output.split("\n") if line[:2] == "D-"
    )
    return [text for _, text in rows]


def test_generate_and_interactive_translate_as_casctl_does(run, data, corpus):
    text = corpus["test"][0].read_text(encoding="utf-8")
    expected, path = cas_lstm_plugins.load(run).translate(text.splitlines()), run / "checkpoint_best.pt"
    assert hypotheses(stock("generate", data, "--path", path, "--post-process", "sentencepiece")) == expected
    subwords = ["--bpe", "sentencepiece", "--sentencepiece-model", run / "sentencepiece.model"]
    assert (
        hypotheses(stock("interactive", run, "--path", path, "-s", "de", "-t", "en", *subwords, input=text)) == expected
    )


@pytest.mark.slow
def test_stock_data_task_and_criterion_with_the_installed_package(corpus, tmp_path):
    installed = Path(sysconfig.get_path("purelib")) / "cas_lstm_plugins"
    where = {"plugin": "cas_lstm_plugins" if installed.is_dir() else None, "cwd": tmp_path}
    prefixes = [word for split in corpus for word in (f"--{split}pref", corpus[split][0].with_suffix(""))]
    stock("preprocess", "-s", "de", "-t", "en", *prefixes, **where)
    for updates in ("3", "6"):
        stock("train", "data-bin", *TINY, "--eval-bleu", "--max-update", updates, **where)
    assert run_folder.latest(tmp_path / "checkpoints").updates == 6
    output = stock("generate", "data-bin", "--path", "checkpoints/checkpoint_last.pt", "--print-alignment", **where)
    assert len(hypotheses(output)) == output.count("\nA-") == 40
    with pytest.raises(UserError, match="Use it with fairseq"):
        cas_lstm_plugins.load(tmp_path / "checkpoints")


def test_the_dry_run_line_trains_the_same_model(raw_run, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    request = TrainConfig(
        data=copy, arch="cas_lstm_tiny", out=tmp_path / "run", max_updates=2, fairseq_flags=["--decoder-cell", "lstm"]
    )
    program, *words = shlex.split(plan_training(request).command)
    assert not (tmp_path / "run").exists()
    subprocess.run([PROGRAMS / program, *words], check=True, capture_output=True)
    ours, theirs = (cas_lstm_plugins.load(run).score(["der Hund"], ["the dog"]) for run in (raw_run, tmp_path / "run"))
    assert ours[0].log_prob == pytest.approx(theirs[0].log_prob, abs=1e-4)
    shutil.rmtree(copy)
    with pytest.raises(UserError, match="needs the data folder"):
        cas_lstm_plugins.load(tmp_path / "run")


@pytest.mark.slow
def test_a_stack_transformer_generates_as_casctl_does(stack_run, data, corpus):
    expected = cas_lstm_plugins.load(stack_run).translate(corpus["test"][0].read_text(encoding="utf-8").splitlines())
    output = stock("generate", data, "--path", stack_run / "checkpoint_best.pt", "--post-process", "sentencepiece")
    assert hypotheses(output) == expected


@pytest.mark.slow
def test_a_stack_transformer_trains_with_the_stock_task_and_criterion(data, tmp_path):
    words = [word.replace("cas_lstm", "stack_transformer") for word in TINY]
    stock("train", data, *words, "--lr-scheduler", "cas_plateau", "--max-epoch", "1", "--save-dir", tmp_path)
    assert run_folder.latest(tmp_path).best < 8


@pytest.mark.slow
def test_language_models_score_and_continue_as_casctl_does(lm_run, lm_data, corpus):
    model, where = cas_lstm_plugins.load(lm_run), [lm_data, "--path", lm_run / "checkpoint_best.pt"]
    scores = model.score(corpus["test"][1].read_text(encoding="utf-8").splitlines())
    expected = math.exp(-sum(line.log_prob for line in scores) / sum(line.tokens for line in scores))
    command = [PROGRAMS / "fairseq-eval-lm", *where, "--user-dir", user_dir(), "--sample-break-mode", "eos"]
    log = subprocess.run([*command, "--max-tokens", "200"], capture_output=True, encoding="utf-8", check=True).stderr
    assert f"Perplexity: {expected:.2f}" in log
    prompt = " ".join(scores[0].pieces[:2])
    output = stock("interactive", *where, "--task", "language_modeling", "--beam", "1", input=prompt)
    assert hypotheses(output) == model.generate([prompt], temperature=0)


@pytest.mark.slow
def test_casctl_opens_a_language_model_from_the_dry_run_line(lm_data, tmp_path):
    plan = plan_training(TrainConfig(data=lm_data, arch="stack_rnn_lm_cfl", out=tmp_path, max_updates=2))
    stock("train", *plan.words)
    assert cas_lstm_plugins.load(tmp_path).score(["a b"])[0].tokens == 3


@pytest.mark.slow
def test_eval_lm_scores_a_mogrifier_in_blocks_or_as_one_stream(stream_run, lm_data):
    folders = open_ensemble([stream_run], "best")
    expected = LANGUAGE_MODELLING.evaluate(folders, EvalConfig(), print).metrics
    command = [PROGRAMS / "fairseq-eval-lm", lm_data, "--path", folders[0].weights, "--user-dir", user_dir()]
    logs = [
        subprocess.run([*command, *words], capture_output=True, encoding="utf-8", check=True).stderr
        for words in (["--task", "cas_stream_lm"], ["--tokens-per-sample", "5"])
    ]
    assert all(f"Evaluated {expected.tokens} tokens" in log for log in logs)
    as_stream, in_blocks = (float(log.split("Perplexity: ")[1]) for log in logs)
    assert as_stream == pytest.approx(expected.perplexity, abs=0.006) and in_blocks > as_stream + 0.1
