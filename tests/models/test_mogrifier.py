import copy
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from cas_lstm_plugins import UserError
from cas_lstm_plugins.corpora.streams import Streams
from cas_lstm_plugins.families.lm.stream_evaluation import coordinate_search
from cas_lstm_plugins.models import dynamic, streaming
from cas_lstm_plugins.models.streaming import Memory, best_temperature

VARIANTS = [
    {},
    {"mogrifier_rounds": 0, "embed_ratio": 0.4, "tie_embeddings": "none"},
    {"mogrifier_rank": 0, "softmaxes": 3, "embed_ratio": 0.5, "cell": "cas", "num_layers": 3},
    {"mogrifier_variant": "mlstm", "cell": "cas", "cas_lambda": "peephole", "embed_ratio": 0.7},
    {"mogrifier_variant": "no-zigzag", "cell": "cas", "cas_lambda": "trainable", "embed_ratio": 2.0},
]
RATES = ["input_dropout", "inter_layer_dropout", "state_dropout", "output_dropout"]
TOKENS = np.random.default_rng(0).integers(2, 12, 61)


@pytest.fixture
def small(build):
    return lambda **options: build("mogrifier_lm_tiny", 8, **{"hidden_size": 6} | options).double().eval()


def logits_from(memory, model, tokens):
    return model.decoder.logits(model.decoder(tokens, memory=memory))


def size(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(
    ("arch", "symbols", "options", "width"),
    [
        ("mogrifier_lm_ptb", 10_001, {}, 912),
        ("mogrifier_lm_ptb", 10_001, {"mogrifier_rounds": 0}, 951),
        ("mogrifier_lm_wikitext2", 33_279, {}, 1366),
        ("mogrifier_lm_wikitext2", 33_279, {"mogrifier_rounds": 0}, 1211),
        ("mogrifier_lm_ptb_char", 51, {}, 1209),
        ("mogrifier_lm_enwik8", 206, {}, 1160),
        ("mogrifier_lm_enwik8", 206, {"mogrifier_rounds": 0}, 1218),
        ("mogrifier_lm_enwik8_96m", 206, {}, 1687),
        ("mogrifier_lm_enwik8_96m", 206, {"mogrifier_rounds": 0}, 1725),
    ],
)
def test_published_widths(build, monkeypatch, arch, symbols, options, width):
    monkeypatch.setattr(torch.nn.init, "trunc_normal_", lambda *args, **kwargs: None)  # most of the time to build
    assert build(arch, symbols - 4, **options).decoder.reader.width == width


@pytest.mark.parametrize("arch", ["mogrifier_lm_tiny", "mogrifier_reverse_copy"])
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_a_budget_is_met_to_the_parameter(build, arch, options):
    exact = size(build(arch, hidden_size=17, **options))
    widths = [build(arch, parameter_budget=str(n), **options).decoder.reader.width for n in (exact - 1, exact)]
    assert widths == [16, 17]


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_whole_and_windowed_agree(small, options):
    model, tokens = small(**options), torch.randint(2, 12, (3, 7))
    model.decoder.temperature.fill_(0.9)
    whole, memory = model(tokens), Memory()
    assert_close(torch.cat([logits_from(memory, model, part) for part in tokens.split(3, dim=1)], dim=1), whole)
    assert not memory.states.requires_grad
    model.train()(tokens).log_softmax(2)[..., 4].sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_the_output_is_the_sum_of_the_layers_and_the_temperature_multiplies(small):
    model, memory = small(num_layers=3, **dict.fromkeys(RATES, 0.0)), Memory()
    torch.nn.init.normal_(model.decoder.softmaxes.bias)
    model.decoder.temperature.fill_(0.5)
    tokens = torch.randint(2, 12, (2, 4))
    logits = logits_from(memory, model, tokens)[:, -1, 2:]
    expected = memory.states[:, :, 0].sum(1) @ model.decoder.reader.embed.weight.t() + model.decoder.softmaxes.bias
    assert_close(logits, 0.5 * expected[:, 2:])
    assert_close(model.train()(tokens)[:, -1, 2:], expected[:, 2:])


@pytest.mark.parametrize("rate", RATES)
def test_each_dropout_acts_in_training_alone(small, rate):
    model, tokens = small(**dict.fromkeys(RATES, 0.0) | {rate: 0.5}), torch.randint(2, 12, (1, 9)).expand(2, -1)
    assert_close(*model(tokens))
    assert not torch.allclose(*model.train()(tokens))
    model.decoder.scale_dropout(0)
    assert_close(*model(tokens))


def test_the_encoder_stops_at_each_sources_own_end(build):
    model = build("mogrifier_reverse_copy", hidden_size=6).double().eval()
    source, previous = torch.tensor([[5, 6, 2, 1], [1, 5, 6, 2]]), torch.tensor([[2, 6, 5]])
    alone = model(source[:1, :3], previous)
    assert_close(model(source, previous.expand(2, -1)), alone.expand(2, -1, -1))
    assert len({id(weight) for weight in model.parameters() if len(weight) == 20 and weight.dim() == 2}) == 3


def test_a_uniform_model_scores_its_vocabulary(small):
    decoder = small().decoder
    torch.nn.init.zeros_(decoder.softmaxes.weight)
    assert math.exp(-streaming.log_probs(decoder, Streams(TOKENS, 1, 7), [1.0]).mean()) == pytest.approx(10)


def test_the_temperature_search_finds_the_grids_best(small):
    decoder, streams = small().decoder, Streams(TOKENS, 3, 7)
    frequencies = torch.bincount(torch.tensor(TOKENS)).clamp(min=1).log()
    decoder.softmaxes.weight.data.zero_()
    decoder.softmaxes.bias.data.copy_(frequencies / 0.9)
    assert best_temperature(decoder, streams) == 0.9


def test_mc_dropout_averages_probabilities_over_different_masks(small):
    decoder, stream = small(**dict.fromkeys(RATES, 0.5)).decoder, Streams(TOKENS, 1, 7)
    passes = list(streaming.dropout_passes(streaming.with_dropout(decoder, 0.8), stream, 1.0, 19))
    every = torch.cat(passes).double()
    assert len(every.unique(dim=0)) == 19 and not decoder.training
    assert_close(streaming.mean_probability(passes), every.exp().mean(0).log())
    [quiet] = streaming.dropout_passes(streaming.with_dropout(decoder, 0), stream, 0.9, 1)
    assert_close(quiet, streaming.log_probs(decoder, stream, [0.9])[0])


def summed_loss(model, inputs, targets, memory):
    logits = logits_from(memory, model, inputs)
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")


def test_dynamic_evaluation_follows_its_equations(small, monkeypatch):
    monkeypatch.setattr(dynamic, "_ROWS_AT_ONCE_ON_CPU", 3)
    model, training = small(), Streams(TOKENS, 4, 5, wrap=True)
    model.decoder.temperature.fill_(0.875)
    trained, memory = copy.deepcopy(model), Memory()
    gradients = [
        torch.autograd.grad(summed_loss(model, *training.window_at(n), memory).sum() / 4, list(model.parameters()))
        for n in range(2)
    ]
    rms = [torch.stack(own).square().mean(0).sqrt() for own in zip(*gradients, strict=True)]
    assert_close(dynamic.gradient_rms(model.decoder, training, 2, 0.875), rms, atol=1e-6, rtol=1e-4)

    settings = dynamic.Adaptation(lr=0.01, decay=0.4, epsilon=0.01, window=6)
    found = dynamic.adapting_log_probs(model.decoder, TOKENS, 0.875, rms, settings)
    assert_close(model.state_dict(), trained.state_dict(), atol=0, rtol=0)
    mean, memory, expected = torch.cat([part.flatten() for part in rms]).mean(), Memory(), []
    for window in Streams(TOKENS, 1, 6):
        expected.append(-summed_loss(model, *window, memory))
        gradients = torch.autograd.grad(-expected[-1].sum(), list(model.parameters()))
        for weight, start, g, own in zip(model.parameters(), trained.parameters(), gradients, rms, strict=True):
            weight.data += -0.01 * g / (own + 0.01) + (0.4 * own / mean).clamp(max=1) * (start - weight).data
    assert_close(found.double(), torch.cat(expected, dim=1), atol=1e-4, rtol=0)


def test_the_grid_search_reaches_the_peak_and_leaves_nan():
    tried = []

    def score(a, b):
        tried.append((a, b))
        return math.nan if a > 6 else -((a - 2) ** 2) - (b - a - 1) ** 2 / 4

    assert coordinate_search([range(10), range(10)], [8, 6], score) == [2, 3]
    assert len(tried) == len(set(tried)) < 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameter_budget": "lots"}, "as in 24M"),
        ({"parameter_budget": "9"}, "Raise it"),
        ({"parameter_budget": "1M", "hidden_size": 5}, "Give one of them"),
        ({"mogrifier_rounds": -1}, "at least 0"),
        ({"mogrifier_rounds": 0, "mogrifier_variant": "no-zigzag"}, "needs rounds"),
        ({"embed_ratio": 0.0}, "above 0"),
        ({"state_dropout": 1.0}, "below 1"),
    ],
)
def test_refusals(build, options, message):
    with pytest.raises(UserError, match=message):
        build("mogrifier_lm_tiny", **options)


@pytest.mark.short
@pytest.mark.parametrize("backend", ["triton"])
def test_a_plain_encoder_hands_on_the_cells_of_padded_rows(build, backend, monkeypatch):
    model = build("mogrifier_reverse_copy", mogrifier_rounds=0, input_gate="free", hidden_size=5).eval()
    source = torch.tensor([[4, 5, 6, 2], [4, 2, 1, 1]])
    expected = model(source, source)
    monkeypatch.setenv("CAS_BACKEND", backend)  # where plain layers go to cuDNN, which keeps all but the last cells
    torch.testing.assert_close(model(source, source), expected)
