import json
import shutil
from argparse import Namespace

import filelock
import pytest
import torch
from fairseq.tasks import FairseqTask

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.families.translation.preprocess import TranslationOptions, preprocess_translation
from cas_lstm_plugins.models.weights import read_weights
from cas_lstm_plugins.plugin.stopping import StopRule
from cas_lstm_plugins.plugin.tasks.training import TrainingTask
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.storage.manifest import RunManifest, read_manifest
from cas_lstm_plugins.training import flags
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.events import DivergenceError, explain_failure
from cas_lstm_plugins.training.export import export
from cas_lstm_plugins.training.plan import plan_training


def validations(run):
    events = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "valid"]


@pytest.fixture(scope="module")
def other_data(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other") / "data"
    preprocess_translation(corpus, folder, TranslationOptions(vocab_size=200))
    return folder


def test_a_run_holds_its_records(run):
    (start,) = read_manifest(run, RunManifest).starts
    assert start.command.startswith("fairseq-train ") and start.versions["torch"]
    losses = [event["loss"] for event in validations(run)]
    assert len(losses) == 12 and min(losses) == run_folder.latest(run).best < losses[0] / 2
    assert "back end: " in (run / "train.log").read_text(encoding="utf-8")
    assert list((run / "tensorboard/valid").glob("events.*"))
    assert len(list(run.glob("checkpoint[0-9]*.pt"))) == 5


def test_a_run_stopped_mid_epoch_resumes_with_its_own_flags_to_the_unbroken_result(fit, tmp_path):
    own = ["--encoder-cell", "lstm", "--lr=0.02", "--dropout", "0.2"]
    fit(tmp_path / "whole", *own, max_updates=45, seed=7)
    fit(tmp_path / "parts", *own, max_updates=12, seed=7)
    assert fit(tmp_path / "parts", max_updates=45).limit == "--max-updates 45"
    whole, parts = (read_weights(tmp_path / name / "checkpoint_last.pt") for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    again = fit(tmp_path / "parts", max_updates=45)
    assert (again.trained, again.saved.updates) == (False, 45)


def test_patience_survives_resumes_and_ignores_the_validations_that_stops_cause(fit, tmp_path):
    # At this rate the loss never moves, so the fourth scheduled validation is the third with no gain.
    fit(tmp_path, "--lr", "1e-12", "--validate-interval-updates", "3", patience=3, max_updates=7)
    outcome = fit(tmp_path, max_updates=100)
    assert (outcome.limit, [event["updates"] for event in validations(tmp_path)]) == ("--patience 3", [3, 6, 7, 9, 12])
    assert not fit(tmp_path).trained


def test_a_run_with_no_checkpoint_yet_keeps_its_flags(raw_run, data, tmp_path):
    copy = shutil.copytree(raw_run, tmp_path / "run", ignore=shutil.ignore_patterns("*.pt"))
    assert plan_training(TrainConfig(data=data, arch="cas_lstm_tiny", out=copy)).args.decoder_cell == "lstm"


def test_a_new_batch_size_restarts_the_epoch(fit, raw_run, tmp_path):
    copy = shutil.copytree(raw_run, tmp_path / "run")
    saved = fit(copy, "--max-tokens", "50000", max_epochs=1).saved
    assert saved.updates > 2 and saved.epochs == 1
    assert "epoch 1 starts again" in (copy / "train.log").read_text(encoding="utf-8")


def test_other_components_and_intervals_still_keep_the_best_and_the_last(fit, tmp_path):
    words = "--optimizer sgd --criterion cross_entropy --lr 30 --validate-interval-updates 2 --save-interval 2"
    saved = fit(tmp_path, *words.split(), max_epochs=1, patience=0).saved
    scores = {event["updates"]: event["loss"] for event in validations(tmp_path)}
    best = run_folder.describe(tmp_path / "checkpoint_best.pt")
    assert saved.epochs == 1 and scores[best.updates] == min(scores.values()) < scores[saved.updates]


def test_patience_counts_from_the_best_score():
    rule, config = StopRule(), Namespace(maximize_best_checkpoint_metric=True, patience=2)
    assert [rule.out_of_patience(score, config) for score in (1, 0, 2, None, 2, 1)] == [False] * 5 + [True]


@pytest.mark.parametrize("first", ["inf", "nan"])
@pytest.mark.parametrize("min_gain", [0, 0.01])
def test_a_run_recovers_from_a_first_score_that_is_not_finite(first, min_gain):
    rule, config = StopRule(), Namespace(maximize_best_checkpoint_metric=False, patience=2)
    scores = (float(first), 100, 50, 60, 60)
    assert [rule.out_of_patience(score, config, min_gain) for score in scores] == [False] * 4 + [True]


@pytest.mark.parametrize("sign", [1, -1])
def test_small_gains_count_once_they_add_up_to_the_minimum(sign):
    rule, config = StopRule(), Namespace(maximize_best_checkpoint_metric=sign > 0, patience=2)
    scores = [100 + sign * gain for gain in (0, 0.6, 1.2, 1.6, 2.0)]
    assert [rule.out_of_patience(score, config, min_gain=0.01) for score in scores] == [False] * 4 + [True]


def test_a_minimum_gain_lowers_the_rate_and_ends_a_run_but_the_best_is_kept(fit, tmp_path):
    words = "--min-gain 0.9 --lr-scheduler cas_plateau --lr-patience 0 --warmup-updates 0 --lr 0.004"
    outcome = fit(tmp_path, *words.split(), "--validate-interval-updates", "3", patience=2, max_updates=100)
    losses = [event["loss"] for event in validations(tmp_path)]
    assert outcome.limit == "--patience 2" and len(losses) == 3
    assert losses[0] > losses[1] > losses[2] == outcome.saved.best
    assert "the rate is now 0.001" in (tmp_path / "train.log").read_text(encoding="utf-8")


def test_fine_tuning_an_export_with_selection_by_bleu_and_a_time_limit(fit, run, corpus, tmp_path):
    export(run, tmp_path / "parent")
    preprocess_translation(corpus | {"train": corpus["valid"]}, tmp_path / "data", vocab_from=tmp_path / "parent")
    options = {"init_from": tmp_path / "parent", "select_by": "bleu", "max_minutes": 1e-6}
    outcome = fit(tmp_path / "child", data=tmp_path / "data", **options)
    assert (outcome.saved.updates, outcome.limit) == (1, "--max-minutes 1e-06")
    assert outcome.saved.best == validations(tmp_path / "child")[0]["bleu"] > 80
    shutil.rmtree(tmp_path / "data")
    assert cas_lstm_plugins.load((tmp_path / "child").rename(tmp_path / "moved")).translate(["der Hund"])[0]


def test_fine_tuning_takes_over_the_parents_switches(raw_run, data, other_data, tmp_path):
    assert (
        plan_training(TrainConfig(data=data, arch="cas_lstm_tiny", out=tmp_path, init_from=raw_run)).args.decoder_cell
        == "lstm"
    )
    with pytest.raises(UserError, match="--vocab-from"):
        plan_training(TrainConfig(data=other_data, arch="cas_lstm_tiny", out=tmp_path, init_from=raw_run))
    with pytest.raises(UserError, match="does not fit"):
        plan_training(
            TrainConfig(
                data=data, arch="cas_lstm_tiny", out=tmp_path, init_from=raw_run, fairseq_flags=["--decoder-cell=cas"]
            )
        )


def test_nan_stops_the_run_with_advice_and_keeps_the_checkpoint(fit, raw_run, tmp_path):
    copy = shutil.copytree(raw_run, tmp_path / "run")
    with pytest.raises(DivergenceError, match=r"NaN.*--lr.*intact"):
        fit(copy, "--lr", "1e38", max_updates=30)
    assert run_folder.latest(copy).updates == 2
    assert cas_lstm_plugins.load(copy, checkpoint="last").translate(["der Hund"])[0]
    assert read_manifest(copy, RunManifest).flags == read_manifest(raw_run, RunManifest).flags


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, RuntimeError])
def test_lack_of_memory_is_not_an_error_that_the_trainer_skips(monkeypatch, kind):
    def exhausted(*arguments):
        raise kind("CUDA error: out of memory")

    monkeypatch.setattr(FairseqTask, "train_step", exhausted)
    with pytest.raises(MemoryError) as caught:
        TrainingTask(None).train_step({}, torch.nn.Linear(1, 1), None, None, 0)
    assert "smaller batches: `these`" in str(explain_failure(1, [f"MemoryError: {caught.value}"], "these"))
    assert "too little memory: try `these`" in str(explain_failure(-9, [], "these"))


def test_a_kill_in_the_first_save_costs_no_best_checkpoint(fit, raw_run, tmp_path):
    copy = shutil.copytree(raw_run, tmp_path / "run")
    (copy / "checkpoint_best.pt").unlink()
    (copy / "checkpoint_last.pt").rename(copy / "checkpoint1.pt")
    assert not fit(copy, max_updates=2).trained
    assert len({path.read_bytes() for path in (copy / f"checkpoint{end}.pt" for end in ("1", "_best", "_last"))}) == 1


def test_a_run_is_never_overwritten(fit, raw_run, data, other_data, tmp_path):
    copy = shutil.copytree(raw_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in copy.iterdir() if path.is_file()}
    attempts = {
        "other data": lambda: fit(copy, data=other_data),
        "--decoder-cell lstm": lambda: fit(copy, "--decoder-cell", "cas"),
        "--seed 1": lambda: fit(copy, seed=2),
        "--best-checkpoint-metric loss": lambda: fit(copy, select_by="bleu"),
        "not started from": lambda: fit(copy, init_from=raw_run),
        "is a run of cas_lstm_tiny": lambda: plan_training(TrainConfig(data=data, arch="cas_lstm_small", out=copy)),
        "is a data folder": lambda: fit(data),
        "has no manifest": lambda: fit(tmp_path),
    }
    for message, attempt in attempts.items():
        with pytest.raises(UserError, match=message):
            attempt()
    with filelock.FileLock(copy / ".lock"), pytest.raises(UserError, match="Another `casctl train`"):
        fit(copy)
    assert all(path.read_bytes() == contents for path, contents in before.items() if path.name != ".lock")
    (copy / "checkpoint_last.pt").unlink()
    assert plan_training(TrainConfig(data=data, arch="cas_lstm_tiny", out=copy)).args.restore_file.endswith(
        "checkpoint_best.pt"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--encoder-cel lstm", "Did you mean '--encoder-cell'"),
        ("--lr-scheduler nope", "invalid choice"),
        ("--state-handoff all", "both, hidden, none"),
        ("--max-tokens 5", "above --max-tokens 5"),
        ("--max-target-positions 5", "above --max-target-positions 5"),
        ("--valid-subset vaild", "Did you mean 'valid'"),
        ("--save-dir x", "Use --out"),
        ("--best-checkpoint-metric bleu", "--select-by"),
        ("--cpu --fp16", "need a GPU"),
        ("--left-pad-target", "on the right"),
        ("--log-file ${x}", "variable"),
        ("--reset-optimizer", "--init-from"),
        ("--maximize-best-checkpoint-metric", "worst checkpoint"),
        ("--lr 0,001", "'0,001' is not a number"),
        ("--lr=-0.01", "--lr is -0.01"),
        ("--warmup-updates 0", "above 0"),
        ("--label-smoothing 5", "below 1"),
        ("--optimizer sgd --lr 1 --adam-eps 1", "--adam-eps"),
        ("stray", "Flags begin with"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(fit, tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        fit(tmp_path / "run", *words.split())
    assert not list(tmp_path.iterdir())


def test_damaged_data_is_refused(fit, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    (copy / "train.de-en.en.bin").write_bytes(b"")
    with pytest.raises(UserError, match=r"en\.bin is missing or has changed"):
        fit(tmp_path / "run", data=copy)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_fairseq_accepts_every_preset(arch):
    preset = ARCHITECTURES[arch].preset
    args = flags.parse(["data", "--arch", arch, *flags.to_words(flags.from_settings(preset))])
    assert (args.lr, args.max_tokens) == ([preset["lr"]], preset.get("max_tokens"))
