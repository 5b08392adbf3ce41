"""The small presets, and the parts that make them good wherever they stop."""

import json
from dataclasses import replace

import pytest
import torch
from fairseq import tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from torch.testing import assert_close

from cas_lstm_plugins import UserError
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.experiments.sweep import Sweep, commands, run_sweep
from cas_lstm_plugins.models.weights import read_weights
from cas_lstm_plugins.plugin.tasks.averaging import WeightAverage
from cas_lstm_plugins.plugin.tasks.training import dropout_rates
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.layout import Machines
from cas_lstm_plugins.training.plan import plan_training

TRANSLATORS = {
    "cas_lstm_small": "--parameter-budget 60k --max-tokens 4000",
    "stack_transformer_small": "--embed-dim 64 --ffn-dim 64 --encoder-layers 2 --decoder-layers 2 --max-tokens 4000",
}
LANGUAGE_MODELS = {
    "mogrifier_lm_small": "--hidden-size 16 --mogrifier-rounds 1 --batch-size 100 --temperature-tokens 100",
    "stack_transformer_lm_small": "--embed-dim 64 --ffn-dim 64 --decoder-layers 2 --max-tokens 4000",
}
every_preset = pytest.mark.parametrize("arch", [*TRANSLATORS, *LANGUAGE_MODELS])


@pytest.fixture
def request_for(data, lm_data, tmp_path):
    """A narrow form of a small preset, with epochs of a few updates and a softmax that is really sampled."""

    def request_for(arch, *flags):
        words = [*(TRANSLATORS | LANGUAGE_MODELS)[arch].split(), "--softmax-samples", "20", *flags]
        return {"data": data if arch in TRANSLATORS else lm_data, "arch": arch}, words

    return request_for


@pytest.fixture
def set_up(request_for, tmp_path):
    def set_up(arch, *flags):
        options, words = request_for(arch, *flags)
        plan = plan_training(TrainConfig(out=tmp_path / "run", fairseq_flags=words, **options))
        cfg = convert_namespace_to_omegaconf(plan.args)
        task = tasks.setup_task(cfg.task)
        task.load_dataset("valid")
        batches = task.get_batch_iterator(task.dataset("valid"), max_tokens=200).next_epoch_itr(shuffle=False)
        return task, task.build_model(cfg.model), task.build_criterion(cfg.criterion), next(batches)

    return set_up


@every_preset
def test_a_finished_run_goes_on_to_the_unbroken_result(fit, request_for, tmp_path, arch):
    options, words = request_for(arch)
    whole = fit(tmp_path / "whole", *words, max_updates=9, **options)
    fit(tmp_path / "parts", *words, max_updates=6, **options)
    fit(tmp_path / "parts", max_updates=9, **options)
    assert whole.saved.epochs >= 1  # so dropout has risen
    assert_close(*(read_weights(tmp_path / name / "checkpoint_last.pt") for name in ("whole", "parts")), rtol=0, atol=0)


def test_two_ranks_make_the_updates_of_one(fit, request_for, tmp_path):
    options, words = request_for("stack_transformer_lm_small", "--update-freq", "2", "--adam-eps", "0.01")
    for ranks in (1, 2):
        fit(tmp_path / str(ranks), *words, max_updates=4, machines=Machines(ranks), **options)
    one, two = (read_weights(tmp_path / name / "checkpoint_last.pt") for name in "12")
    assert_close(one, two, rtol=0, atol=5e-5)  # one process may orthogonalise in bfloat16; a step is about 2e-4


@every_preset
def test_the_criterion_is_fairseqs_unless_it_samples(set_up, monkeypatch, arch):
    _, model, criterion, sample = set_up(arch)

    def results():
        loss, _, logged = criterion(model, sample)
        return loss, logged.get("nll_loss", 0), *torch.autograd.grad(loss, list(model.parameters()))

    model.double().eval()
    blockwise = results()
    for module, name in dropout_rates(model):
        setattr(module, name, 0.0)
    model.train()
    assert results()[0] != results()[0]
    monkeypatch.setenv("CAS_BACKEND", "reference")
    assert results()[0] == results()[0]
    model.eval()
    assert_close(blockwise, results(), rtol=1e-4, atol=1e-4, check_dtype=False)  # fairseq's softmax is in float32


@every_preset
def test_dropout_rises_from_none_to_the_models_rates(set_up, arch):
    task, model, _, sample = set_up(arch, "--dropout-epochs", "2")
    full = dropout_rates(model)
    task.begin_epoch(1, model)
    assert_close(model.train()(**sample["net_input"])[0], model.eval()(**sample["net_input"])[0])
    for epoch, share in ((2, 0.5), (3, 1), (9, 1)):
        task.begin_epoch(epoch, model)
        assert dropout_rates(model) == {place: share * rate for place, rate in full.items()}
    assert max(full.values()) >= 0.15


@every_preset
def test_the_first_guesses_are_better_than_a_plain_starts(set_up, arch):
    def first_loss(start):
        torch.manual_seed(0)
        _, model, criterion, sample = set_up(arch, "--output-init", start)
        return criterion(model.eval(), sample)[0]

    assert first_loss("unigram") < first_loss("plain")


@pytest.mark.parametrize("power", [0, 1, 6])
def test_the_mean_weighs_each_update_by_a_rising_power(power):
    average, values = WeightAverage(), torch.randn(30, dtype=torch.float64)
    for value in values:
        average.add([value], power)
    weights = torch.stack([torch.arange(1.0, 31) + k for k in range(power)] or [torch.ones(30)]).double().prod(0)
    assert_close(average.mean[0], weights @ values / weights.sum())


def test_weight_decay_falls_as_the_corpus_grows(lm_data, tmp_path, monkeypatch):
    arch = "stack_transformer_lm_small"
    [tokens] = read_manifest(lm_data, DataManifest).splits["train"].tokens
    for share, decay in ((0.01, 0), (0.1, 0.1), (9, 0.5)):
        monkeypatch.setitem(ARCHITECTURES, arch, replace(ARCHITECTURES[arch], decay_tokens=share * tokens))
        assert plan_training(TrainConfig(data=lm_data, arch=arch, out=tmp_path)).args.weight_decay == decay


def test_fine_tuning_keeps_the_parents_dropout_and_does_not_decay_its_weights(fit, request_for, tmp_path):
    options, words = request_for("stack_transformer_lm_small", "--dropout", "0.05")
    fit(tmp_path / "parent", *words, max_updates=1, **options)
    args = plan_training(TrainConfig(out=tmp_path / "new", init_from=tmp_path / "parent", **options)).args
    assert (args.dropout, args.dropout_epochs, args.weight_decay) == (0.05, 0, 0)


def test_a_long_epoch_is_validated_by_updates_alone_and_bleu_gets_more_patience(data, tmp_path, monkeypatch):
    config = TrainConfig(data=data, arch="cas_lstm_small", out=tmp_path)
    args = plan_training(config).args
    assert (args.validate_interval_updates, args.validate_interval, args.lr_patience) == (0, 1, 0)
    monkeypatch.setattr("cas_lstm_plugins.training.settings._LONG_EPOCH", 100)
    args = plan_training(replace(config, select_by="bleu")).args
    assert args.validate_interval_updates > 0 and args.validate_interval > args.max_epoch and args.lr_patience == 1


def test_a_sweep_from_before_a_preset_changed_goes_on_with_the_old_one(lm_data, tmp_path, monkeypatch):
    base = TrainConfig(data=lm_data, arch="stack_transformer_lm_small", out=tmp_path / "sweep")
    sweep = Sweep(base=base, models={"model": []}, seeds=1)
    with monkeypatch.context() as patch:
        patch.setattr("cas_lstm_plugins.experiments.sweep._next_runs", lambda *unused: {})
        run_sweep(sweep, 1, "", print)
    assert "cas_muon" in commands(sweep, 1)[0]
    path = base.out / "manifest.json"
    stored = json.loads(path.read_bytes())
    del stored["preset_revision"]
    path.write_text(json.dumps(stored))
    [command] = commands(sweep, 1)
    assert "--optimizer cas_adam" in command and "--lr 0.005" in command and "--average" not in command
    assert "--weight-decay" not in command


@pytest.mark.parametrize("flag", ["--softmax-samples", "--embedding-lr-factor", "--average-power", "--dropout-epochs"])
def test_a_negative_setting_is_refused(fit, tmp_path, flag):
    with pytest.raises(UserError, match=flag):
        fit(tmp_path / "run", f"{flag}=-1", arch="cas_lstm_small")
