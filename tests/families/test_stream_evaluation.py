"""The searches for the settings of dynamic evaluation and Monte Carlo dropout."""

import numpy as np
import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.lm import stream_evaluation
from cas_lstm_plugins.families.lm.options import StreamOptions
from cas_lstm_plugins.families.lm.stream_evaluation import StreamEvaluation

RARE = 11
TRAINING = np.random.default_rng(0).integers(4, RARE, 200)
EASY = np.full(200, 5)  # the faster a model adapts to this, the better
WITH_RARE = np.where(np.arange(200) == 60, RARE, EASY)  # the search reads only the first 40
SEARCH = {  # for the rate alone
    "dynamic": True,
    "dynamic_window": 20,
    "dynamic_decay": 0,
    "dynamic_epsilon": 1e-6,
    "dynamic_batches": 1,
    "tune_tokens": 40,
}


@pytest.fixture
def evaluate(build):
    """With a model that is sure never to meet one symbol. Its weights have no gradient in training, so they leap."""
    decoder = build("mogrifier_lm_tiny", 8, hidden_size=6, num_layers=1, output_dropout=0.6).eval().decoder
    decoder.softmaxes.bias.data[RARE] = -20

    def evaluate(text, validation, **options):
        evaluation = StreamEvaluation(
            [decoder], StreamOptions(**options), False, lambda: validation, lambda: TRAINING, lambda stage: None
        )
        return {result.name: result for result in evaluation.methods(text)}

    return evaluate


def loss(result):
    return -result.log_probs.mean().item()


def test_a_rate_that_diverges_later_in_the_validation_text_is_not_chosen(evaluate, caplog):
    bold = evaluate(EASY, validation=EASY, **SEARCH)["dynamic"].settings
    with pytest.raises(UserError, match="diverged"):  # a rate that the user gives is never changed
        evaluate(WITH_RARE, validation=EASY, **SEARCH | bold)

    results = evaluate(WITH_RARE, validation=WITH_RARE, **SEARCH)
    assert 0 < results["dynamic"].settings["dynamic_lr"] < bold["dynamic_lr"]
    assert loss(results["dynamic"]) < loss(results["temperature"]) and not caplog.text
    assert evaluate(EASY, validation=WITH_RARE, **SEARCH)["dynamic"].settings == results["dynamic"].settings


def test_a_rate_that_diverges_only_on_the_text_itself_is_lowered_with_a_warning(evaluate, caplog):
    results = evaluate(WITH_RARE, validation=EASY, mc_dropout=2, mc_scale=0.5, **SEARCH)
    assert "diverged on this text" in caplog.text
    assert loss(results["dynamic"]) < 1.5 * loss(results["temperature"])
    assert loss(results["mc_dropout_and_dynamic"]) < 1.5 * loss(results["mc_dropout"])
    repeated = evaluate(WITH_RARE, validation=EASY, **SEARCH | results["mc_dropout_and_dynamic"].settings)
    assert list(map(loss, repeated.values())) == list(map(loss, results.values()))


def test_if_every_rate_diverges_the_model_does_not_adapt(evaluate):
    results = evaluate(WITH_RARE, validation=EASY, **SEARCH | {"dynamic_epsilon": 1e-12})
    assert results["dynamic"].settings["dynamic_lr"] == 0
    assert loss(results["dynamic"]) == pytest.approx(loss(results["temperature"]))


def test_an_epsilon_that_was_searched_for_rises_as_the_rate_falls(evaluate, monkeypatch):
    monkeypatch.setattr(stream_evaluation, "coordinate_search", lambda *arguments: [1e-3, 0, 1e-8, 20])
    settings = evaluate(WITH_RARE, validation=WITH_RARE, **SEARCH | {"dynamic_epsilon": None})["dynamic"].settings
    assert settings["dynamic_lr"] >= 1e-5 and settings["dynamic_epsilon"] > 1e-8


@pytest.mark.parametrize("tune_tokens", [40, 200])
def test_the_lowest_rate_is_not_kept_if_it_does_harm_without_diverging(evaluate, caplog, tune_tokens):
    text = np.where(np.arange(200) == 60, RARE, TRAINING)
    options = SEARCH | {"dynamic_epsilon": 4e-8, "tune_tokens": tune_tokens}
    lowest = evaluate(text, validation=text, dynamic_lr=1e-6, **options)
    assert 1.1 < loss(lowest["dynamic"]) / loss(lowest["temperature"]) < 1.5

    results = evaluate(text, validation=text, **options)
    assert loss(results["dynamic"]) == pytest.approx(loss(results["temperature"]))
    assert "so the rate is 0" in caplog.text


def test_where_dropout_only_adds_noise_the_search_goes_below_the_papers_scales(evaluate):
    text = np.tile(TRAINING, 5)
    searched = evaluate(text, validation=text, mc_dropout=1)["mc_dropout"]
    papers_lowest = evaluate(text, validation=text, mc_dropout=1, mc_scale=0.6)["mc_dropout"]
    assert searched.settings["mc_scale"] < 0.6 and loss(searched) < loss(papers_lowest)
