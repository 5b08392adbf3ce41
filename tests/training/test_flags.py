import argparse

import pytest
import torch
from fairseq import options
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_REGISTRY

from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.classification.preprocess import preprocess_classification
from cas_lstm_plugins.models.budget import NoInitialisation
from cas_lstm_plugins.training import flags
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training


def test_every_second_name_of_a_flag_is_known():
    components = [task for name, task in TASK_REGISTRY.items() if name.startswith("cas_")]
    for kind in ("optimizer", "lr_scheduler", "criterion"):
        components += REGISTRIES[kind]["registry"].values()
    parsers = [options.get_training_parser()]
    for component in components:
        parsers.append(argparse.ArgumentParser())
        component.add_args(parsers[-1])
    spellings = [action.option_strings for parser in parsers for action in parser._actions if action.dest != "help"]
    expected = {alias: names[0] for names in spellings for alias in names[1:]}
    assert expected == flags.ALIASES


def test_an_alias_plans_the_same_run_and_meets_the_same_rules(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\n" + "good,yes\nbad,no\n" * 180)
    preprocess_classification(dict.fromkeys(("train", "valid"), tmp_path / "rows.csv"), tmp_path / "data")

    def plan(*words):
        folders = {"data": tmp_path / "data", "out": tmp_path / "run"}
        return plan_training(TrainConfig(**folders, arch="cas_classifier_tiny", fairseq_flags=words))

    aliased = plan("--max-sentences", "4", "--wd=0.1")
    assert aliased.words == plan("--batch-size", "4", "--weight-decay", "0.1").words
    assert aliased.args.lr_period_updates == 10 * 360 / 4
    with pytest.raises(UserError, match="--arch cannot be passed on"):
        plan("-acas_classifier_sst2")
    with pytest.raises(UserError, match="Unknown fairseq flag '--batch-siz'"):
        plan("--batch-siz", "4")


@pytest.mark.parametrize("arch", ["cas_lstm_tiny", "mogrifier_lm_tiny", "stack_transformer_tiny"])
def test_counting_parameters_draws_no_weights(build, arch):
    shapes = [weight.shape for weight in build(arch).parameters()]
    before = torch.get_rng_state()
    with NoInitialisation():
        model = build(arch)
    assert torch.equal(torch.get_rng_state(), before)
    assert [weight.shape for weight in model.parameters()] == shapes


def test_a_run_with_one_of_fairseqs_older_optimisers_resumes(fit, tmp_path):
    fit(tmp_path, "--optimizer", "adamax", "--adamax-betas", "(0.9, 0.99)", "--lr", "1e-3", max_updates=1)
    assert fit(tmp_path, max_updates=2).saved.updates == 2
