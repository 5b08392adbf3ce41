"""The real fairseq-* programs, with the package as --user-dir."""

import math
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sysconfig
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from fairseq.dataclass.configs import GenerationConfig
from fairseq.models import MODEL_DATACLASS_REGISTRY
from omegaconf import OmegaConf

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.environment import user_dir
from cas_lstm_plugins.families import LANGUAGE_MODELLING, Runtime
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.models import MODELS
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training

PROGRAMS = Path(sysconfig.get_path("scripts"))
TINY = ["--arch", "cas_lstm_tiny", "--optimizer", "adam", "--lr", "0.01", "--max-tokens", "400", "--num-workers", "0"]


def stock(program, *words, plugin=None, **options):
    command = [PROGRAMS / f"fairseq-{program}", *words, "--user-dir", plugin or user_dir(), "--cpu"]
    # Importing fairseq gives these, before any plugin loads.
    quiet = os.environ | {"PYTHONWARNINGS": "ignore::SyntaxWarning,ignore:`torch.jit.script` is deprecated"}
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
def test_eval_lm_scores_a_mogrifier_in_blocks_or_as_one_stream(stream_run, lm_data):
    folders = open_ensemble([stream_run], "best")
    expected = LANGUAGE_MODELLING.load(folders, Runtime()).evaluate()
    command = [PROGRAMS / "fairseq-eval-lm", lm_data, "--path", folders[0].weights, "--user-dir", user_dir()]
    logs = [
        subprocess.run([*command, *words], capture_output=True, encoding="utf-8", check=True).stderr
        for words in (["--task", "cas_stream_lm"], ["--tokens-per-sample", "5"])
    ]
    assert all(f"Evaluated {expected.tokens} tokens" in log for log in logs)
    as_stream, in_blocks = (float(log.split("Perplexity: ")[1]) for log in logs)
    assert as_stream == pytest.approx(expected.perplexity, abs=0.006) and in_blocks > as_stream + 0.1


# The tests below run the same commands in forks of a process that has done the imports, which saves most of their time.
TRANSLATORS = {"cas_lstm_tiny": [], "stack_transformer_tiny": ["--length-limit", "40"]}
LANGUAGE_MODELS = {
    "stack_transformer_lm_tiny": ["--sample-break-mode", "eos", "--max-tokens", "400"],
    "stack_rnn_lm_cfl": ["--sample-break-mode", "eos", "--max-tokens", "400"],
    "stack_rnn_lm_stream": ["--task", "cas_stream_lm"],
    "mogrifier_lm_tiny": ["--task", "cas_stream_lm"],
}
OTHERS = {"mogrifier_reverse_copy": ["--hidden-size", "8"], "cas_classifier_tiny": []}


@pytest.fixture
def forked(forked_trainers):
    def forked(program, *words, text=""):
        command = [forked_trainers / f"fairseq-{program}", *map(str, words), "--user-dir", user_dir(), "--cpu"]
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return forked


@pytest.fixture
def trained(forked, tmp_path):
    """The checkpoint that fairseq-train makes with the flags of `casctl train --dry-run`."""

    def trained(arch, data, *flags):
        config = TrainConfig(data=data, arch=arch, out=tmp_path / "run", max_updates=2, fairseq_flags=flags)
        forked("train", *plan_training(config).words)
        return tmp_path / "run" / "checkpoint_best.pt"

    return trained


def test_the_cases_cover_every_model():
    assert {ARCHITECTURES[arch].model for arch in (*TRANSLATORS, *LANGUAGE_MODELS, *OTHERS)} == MODELS.keys()


@pytest.mark.parametrize("arch", TRANSLATORS)
def test_a_translator_trains_scores_and_aligns(forked, trained, data, corpus, arch):
    path = trained(arch, data, *TRANSLATORS[arch])
    scored = forked("generate", data, "--path", path, "--score-reference", "--print-alignment")
    rows = sorted((int(n), float(score)) for n, score in re.findall(r"^H-(\d+)\t(\S+)", scored, re.MULTILINE))
    pairs = (side.read_text(encoding="utf-8").splitlines() for side in corpus["test"])
    expected = [line.score / math.log(2) for line in cas_lstm_plugins.load(path.parent).score(*pairs)]
    assert [score for _, score in rows] == pytest.approx(expected, abs=1e-4) and scored.count("\nA-") == 40

    output = forked("interactive", data, "--path", path, "--print-alignment", "--max-len-b", 3, text="der Hund\n")
    assert len(re.search(r"^A-0\t(.*)", output, re.MULTILINE)[1].split()) == len(hypotheses(output)[0].split())


def test_a_translation_meets_its_constraint(forked, run, data):
    subwords = ["--bpe", "sentencepiece", "--sentencepiece-model", data / "sentencepiece.model"]
    words = [data, "--path", run / "checkpoint_best.pt", *subwords, "--constraints", "--beam", 10]
    free, constrained = hypotheses(forked("interactive", *words, text="der Hund\nder Hund\tcat\n"))
    assert "cat" in constrained and "cat" not in free


@pytest.mark.parametrize("arch", LANGUAGE_MODELS)
def test_a_language_model_trains_scores_and_continues(forked, trained, lm_data, arch):
    path = trained(arch, lm_data)
    expected = cas_lstm_plugins.load(path.parent).evaluate()
    log = forked("eval-lm", lm_data, "--path", path, *LANGUAGE_MODELS[arch])
    assert float(log.split("Perplexity: ")[1]) == pytest.approx(expected.perplexity, abs=0.006)
    options = ["--task", "language_modeling", "--min-len", 4, "--max-len-b", 4]
    [line] = hypotheses(forked("interactive", lm_data, "--path", path, *options, text="the dog\n"))
    assert line.startswith("the dog ") and len(line.split()) == 4


def test_reverse_copy_trains_and_generates(forked, trained, casctl, tmp_path):
    sizes = ["--length", 3, "--vocab-size", 5, "--train-size", 50, "--valid-size", 5, "--test-size", 5]
    casctl("preprocess", "reverse-copy", *sizes, "--out", tmp_path / "data")
    path = trained("mogrifier_reverse_copy", tmp_path / "data", *OTHERS["mogrifier_reverse_copy"])
    options = ["--task", "cas_reverse_copy", "--min-len", 3, "--max-len-b", 3]
    lines = hypotheses(forked("generate", tmp_path / "data", "--path", path, *options))
    assert [len(line.split()) for line in lines] == [3] * 5


def test_a_classifier_trains(trained, casctl, tmp_path):
    rows = [f"the {word} dog number {n},{word}" for n in range(30) for word in ("good", "bad")]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    casctl("preprocess", "classification", "--train", tmp_path / "rows.csv", "--out", tmp_path / "data")
    path = trained("cas_classifier_tiny", tmp_path / "data")
    assert cas_lstm_plugins.load(path.parent).classify(["the good dog"])[0].label in ("good", "bad")


@pytest.mark.parametrize("name", MODELS)
def test_options_can_be_sent_to_each_gpus_process(name):
    options = OmegaConf.structured(MODEL_DATACLASS_REGISTRY[name])
    assert pickle.loads(pickle.dumps(options)) == options


@pytest.mark.parametrize("retained", [False, True])
def test_generation_can_retain_dropout(build_for_fairseq, retained):
    model = build_for_fairseq("stack_transformer_lm_tiny")
    model.prepare_for_inference_(Namespace(generation=GenerationConfig(retain_dropout=retained)))
    model.eval()  # as the generator does
    first, second = (model.decoder(torch.tensor([[2, 5]]), incremental_state={})[0] for _ in range(2))
    assert torch.equal(first, second) != retained
