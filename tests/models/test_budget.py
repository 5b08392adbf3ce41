import json

import pytest
import torch

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.models.budget import NoInitialisation
from cas_lstm_plugins.models.weights import read_checkpoint

LABELS = {"labels": ["a", "b"], "sides": 2}
ONE_OF_EACH_MODEL = {architecture.model: name for name, architecture in reversed(list(ARCHITECTURES.items()))}.values()


def size(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(
    "arch",
    [name if name in ONE_OF_EACH_MODEL else pytest.param(name, marks=pytest.mark.slow) for name in ARCHITECTURES],
)
def test_every_architecture_comes_close_to_a_budget(build, arch):
    with NoInitialisation():
        assert 0.97e6 < size(build(arch, 300, LABELS, parameter_budget="1M")) <= 1e6


def test_the_translators_meet_at_one_size(build):
    lstm = {"encoder_cell": "lstm", "decoder_cell": "lstm"}
    models = [
        build("cas_lstm_tiny", 300, parameter_budget="300k", **lstm),
        build("cas_lstm_tiny", 300, parameter_budget="300k"),
        build("stack_transformer_tiny", 300, parameter_budget="300k", stack="none"),
    ]
    assert max(map(size, models)) < 1.03 * min(map(size, models))
    assert models[0].decoder.hidden_size > models[1].decoder.hidden_size


@pytest.mark.parametrize(
    ("arch", "widths"),
    [
        (
            "cas_lstm_tiny",
            {f"{side}coder_{name}": 21 for side in ("en", "de") for name in ("embed_dim", "hidden_size")},
        ),
        ("stack_transformer_tiny", {"embed_dim": 24, "ffn_dim": 50}),
        ("cas_classifier_tiny", {"hidden_size": 9, "head_size": 18}),
        ("stack_rnn_lm_cfl", {"hidden_size": 11}),
    ],
)
def test_a_budget_gives_the_model_that_its_widths_give(build, arch, widths):
    """Stored models depend on this: they hold the budget, and not the widths."""
    torch.manual_seed(1)
    expected = build(arch, task=LABELS, **widths)
    torch.manual_seed(1)
    found = build(arch, task=LABELS, parameter_budget=str(size(expected)))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert size(build(arch, task=LABELS, parameter_budget=str(size(expected) - 1))) < size(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameter_budget": "lots"}, "as in 24M"),
        ({"parameter_budget": "50"}, "Raise it"),
        ({"parameter_budget": "1M", "ffn_dim": 7}, "--ffn-dim and --parameter-budget both set the width"),
    ],
)
def test_refusals(build, options, message):
    with pytest.raises(UserError, match=message):
        build("stack_transformer_tiny", **options)


def test_a_run_with_a_budget_resumes_exports_and_loads(casctl, data, tmp_path):
    run = tmp_path / "run"
    train = ["train", data, "--arch", "stack_transformer_tiny", "--out", run]
    casctl(*train, "--max-updates", 1, "--", "--parameter-budget", "40k", "--stack", "none")
    refusal = casctl(*train, "--max-updates", 2, "--", "--parameter-budget", "50k", status=1)
    assert "--parameter-budget 40k" in refusal.err
    casctl(*train, "--max-updates", 2)
    casctl("export", run, "--checkpoint", "last", "--out", tmp_path / "model")

    trained = read_checkpoint(run / "checkpoint_last.pt")["model"]
    stored = {weight.data_ptr(): weight.numel() for name, weight in trained.items() if "version" not in name}
    assert 39_000 < sum(stored.values()) == json.loads((run / "manifest.json").read_text())["parameters"] <= 40_000
    pair = ["der Hund"], ["the dog"]
    from_run = cas_lstm_plugins.load(run, checkpoint="last").score(*pair)
    assert cas_lstm_plugins.load(tmp_path / "model").score(*pair) == from_run


def test_a_given_width_replaces_an_architectures_own_budget(build):
    assert build("stack_transformer_lm_question", embed_dim=16).config.embed_dim == 16
