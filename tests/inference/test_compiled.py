"""The compiled path of inference on a CPU, against plain torch; and int8, against its definition."""

import math
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.translation.ensemble import Ensemble
from cas_lstm_plugins.inference.batching import padded
from cas_lstm_plugins.inference.building import build_models
from cas_lstm_plugins.inference.decoding import Sampling
from cas_lstm_plugins.inference.ranking import CompiledRanking, Ranking
from cas_lstm_plugins.inference.scoring import TokenScorer
from cas_lstm_plugins.inference.search import Search
from cas_lstm_plugins.ops import linear as products
from cas_lstm_plugins.ops.linear import PackedLinear, kernels_pay
from cas_lstm_plugins.ops.stack import KINDS
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD

SOURCES = [[4, 9, 5, 7, 11, 20, 31, EOS], [6, EOS], [8, 8, 15, EOS], [12, 5, 33, 6, EOS]]
LIMITS = [40, 3, 5, 9]
SHAPES = {"embed_dim": 24, "ffn_dim": 37, "attention_heads": 3}  # nothing is a multiple of a vector or a panel
MODELS = {
    **{stack: ("stack_transformer_tiny", SHAPES | {"stack": stack, "stack_heads": 2}) for stack in ("none", *KINDS)},
    "one head": ("stack_transformer_tiny", SHAPES | {"stack": "none", "attention_heads": 1, "tie_embeddings": "none"}),
    "16 heads": ("stack_transformer_tiny", {"stack": "none", "embed_dim": 32, "attention_heads": 16}),
    "lm": ("stack_transformer_lm_tiny", SHAPES | {"stack": "superposition"}),
    "cas": ("cas_lstm_tiny", {}),
    "mogrifier": ("mogrifier_lm_tiny", {"hidden_size": 24, "softmaxes": 2}),
}


@pytest.fixture
def model(build, name):
    arch, options = MODELS[name]
    model = build(arch, 41, **options).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # fresh models are all but uniform
    return model


def source_for(model, numbers=range(4)):
    return padded([SOURCES[n] for n in numbers], torch.device("cpu")) if hasattr(model, "encoder") else None


def results(model, numbers=range(4)):
    """For each of these sentences: its beam, a sample, and the scores of a given target."""
    search = Search([model])
    source = source_for(model, numbers)
    limits = [LIMITS[n] for n in numbers]
    beams = search.beam(source, limits, 3)
    samples = search.sample(source, limits, list(map(random.Random, numbers)), Sampling(temperature=0.8))
    return list(zip(beams, samples, search.score(source, [SOURCES[n][:-1] for n in numbers]), strict=True))


def rounded(rows):
    scales = rows.abs().amax(1, keepdim=True) / 127
    return (rows / scales).round().double() * scales


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (5, 7, 3), (15, 33, 96), (131, 66, 77)])
def test_a_packed_product_is_torchs_on_the_rounded_numbers(rows, inputs, outputs, int8):
    x = torch.randn(rows, inputs) * torch.logspace(-3, 3, rows)[:, None]
    weight = torch.randn(inputs, outputs).t()
    bias = torch.randn(outputs)
    packed = PackedLinear(weight, bias, int8)
    operands = rounded if int8 else torch.Tensor.double
    expected = F.linear(operands(x), operands(weight), bias.double())
    errors = (packed(x) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 1e-5 and errors.max() < 2e-3  # a number on the edge may be rounded either way
    assert torch.equal(packed(x), torch.cat([packed(row) for row in x.split(1)]))
    assert np.array_equal(packed.multiply(x.numpy(), relu=True), packed(x).relu())


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("int8", [False, True])
def test_a_large_product_is_the_same_on_two_threads(set_threads, int8):
    packed = PackedLinear(torch.randn(1001, 200), torch.randn(1001), int8)
    x = torch.randn(150, 200)
    set_threads(1)
    expected = packed(x)
    set_threads(2)
    assert torch.equal(packed(x), expected)


@pytest.mark.parametrize("int8", [False, True])
def test_zeros_and_nan_come_through_a_packed_product(int8):
    packed = PackedLinear(torch.tensor([[1.0, 2.0], [0.0, 0.0]]), torch.tensor([3.0, -torch.inf]), int8)
    zeros, spoilt = packed(torch.tensor([[0.0, 0.0], [torch.nan, 1.0]]))
    assert zeros.tolist() == [3, -math.inf] and spoilt[0].isnan()


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx2,+fma"), ("generic", "")])
def test_other_processors_get_the_same_results(cpu, features, tmp_path):
    if features and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs an x86 processor")
    variables = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", __file__, "-k", "packed_product or ranks or (plain_torch and none)"]
    subprocess.run(command, env=os.environ | variables, check=True)


@given(symbols=st.integers(1, 200), width=st.integers(1, 4), count=st.integers(1, 12), seed=st.integers(0, 99))
def test_the_kernels_rank_as_torch_ranks(symbols, width, count, seed):
    torch.manual_seed(seed)
    logits = (30 * torch.randn(3 * width, symbols)).masked_fill(torch.rand(symbols) < 0.3, -torch.inf)
    logits[:, -1] = torch.randn(3 * width)
    offsets = torch.randn(3, width).numpy()
    uniform = torch.rand(3 * width, dtype=torch.float64).numpy()
    ours, torchs = CompiledRanking(), Ranking()
    assert_close(ours.log_sum_exp(logits), torchs.log_sum_exp(logits))
    count = min(count, width * symbols)
    (sums, places), (expected_sums, expected_places) = (own.best_sums(logits, offsets, count) for own in (ours, torchs))
    assert np.array_equal(sums, expected_sums)
    assert np.array_equal(places[sums > -np.inf], expected_places[sums > -np.inf])
    for temperature in (1e-300, 1, 25):
        assert np.array_equal(ours.draw(logits, uniform, temperature), torchs.draw(logits, uniform, temperature))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 0.3), (None, 0.95), (7, 1.0), (50, 0.5), (9999, 1.0)])
def test_a_cut_distribution_is_drawn_from_in_proportion(top_k, top_p):
    logits = torch.randn(600)
    ranked, order = (logits.double() / 1.5).softmax(0).sort(descending=True)
    ranked = ranked[:top_k] / ranked[:top_k].sum()
    ranked = ranked[ranked.cumsum(0) - ranked < top_p]
    expected = torch.zeros(600, dtype=torch.float64).scatter(0, order[: len(ranked)], ranked / ranked.sum())
    evenly = (np.arange(2000) + 0.5) / 2000
    drawn = Ranking().sample(logits.expand(2000, -1), evenly, Sampling(temperature=1.5, top_k=top_k, top_p=top_p))
    assert np.abs(np.bincount(drawn, minlength=600) - 2000 * expected.numpy()).max() <= 1


@pytest.mark.parametrize("name", MODELS)
def test_the_compiled_search_finds_what_plain_torch_finds(model, monkeypatch):
    monkeypatch.setenv("CAS_BACKEND", "torch")
    expected = results(model)
    monkeypatch.setenv("CAS_BACKEND", "numba")
    for (beam, sample, scores), (plain_beam, plain_sample, plain_scores) in zip(results(model), expected, strict=True):
        for own, plain in zip([*beam, sample], [*plain_beam, plain_sample], strict=True):
            assert own.tokens == plain.tokens and own.log_prob == pytest.approx(plain.log_prob, abs=1e-3)
        assert scores == pytest.approx(plain_scores, abs=1e-4)


@pytest.mark.parametrize("name", ["none", "one head", "16 heads", *KINDS])
@torch.no_grad()
def test_compiled_steps_give_the_features_and_attention_of_a_whole_pass(model, monkeypatch):
    monkeypatch.setenv("CAS_BACKEND", "numba")
    source = torch.tensor([[PAD, PAD, 5, 6, EOS], [7, 8, 9, 10, EOS], [4, EOS, PAD, PAD, PAD]])
    tokens = torch.randint(4, 40, (3, 21)).index_fill(1, torch.tensor([0]), EOS)
    features, attention = model.decoder.attend(tokens, model.encoder(source))
    stepper = model.decoder.stepper(3)
    assert stepper.read is not model.decoder
    state = stepper.start(3, model.packed_encoder()(source))
    for step, column in enumerate(tokens.unbind(1)):
        assert_close(state.step(column), features[:, step], atol=1e-4, rtol=1e-4)
        assert_close(state.attention, attention[:, step], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_int8_is_near_float32_and_owes_nothing_to_the_batch(model):
    exact = torch.tensor([score for *_, scores in results(model) for score in scores])
    model.use_int8()
    together = results(model)
    assert 1e-5 < (torch.tensor([score for *_, scores in together for score in scores]) - exact).abs().mean() < 0.05
    assert together == [results(model, [n])[0] for n in range(4)]
    assert together == results(pickle.loads(pickle.dumps(model)))


@pytest.mark.parametrize("name", ["lm", "mogrifier"])
def test_lines_are_scored_as_by_a_whole_pass_and_in_int8_as_if_alone(model, monkeypatch):
    monkeypatch.setenv("CAS_BACKEND", "numba")
    lines = [torch.randint(4, 45, (length,)).tolist() for length in (300, 0, 17, 420, 1, 350)]
    for line, scores in zip(lines, TokenScorer([model], 500, token_set=[EOS, 7, 9])(lines), strict=True):
        log_probs = model(torch.tensor([[EOS, *line]]))[0].log_softmax(1)
        expected = [log_probs[range(len(line) + 1), [*line, EOS]], log_probs[:, [EOS, 7, 9]].logsumexp(1)]
        assert_close(torch.tensor(scores), torch.stack(expected), atol=1e-3, rtol=1e-4)
    model.use_int8()
    assert TokenScorer([model], 500)(lines) == TokenScorer([model], 1)(lines)


@pytest.mark.parametrize("name", ["none"])
def test_threads_share_out_batches_and_leave_torchs_count_alone(model, monkeypatch, set_threads):
    monkeypatch.setenv("CAS_BACKEND", "numba")
    sources = [source[:-1] for source in SOURCES] * 2
    found = {}
    for count in (1, 2):
        set_threads(count)
        found[count] = Ensemble([model]).search(sources, beam=5, batch_size=2)
        assert torch.get_num_threads() == count
    assert found[1] == found[2]


@pytest.mark.parametrize("name", ["none"])
def test_a_model_that_gives_nan_still_ends_every_sentence(model, monkeypatch):
    monkeypatch.setenv("CAS_BACKEND", "numba")
    model.decoder.layer_norm.weight.data.fill_(torch.nan)
    for beam, limit in zip(Search([model]).beam(source_for(model), LIMITS, 2), LIMITS, strict=True):
        assert beam and all(len(own.tokens) <= limit and math.isnan(own.log_prob) for own in beam)


def test_kernels_wait_until_the_work_adds_up(monkeypatch):
    monkeypatch.delenv("CAS_BACKEND", raising=False)
    monkeypatch.setattr(products, "_tokens_announced", 0)
    weight = torch.zeros(2, 2)
    with torch.no_grad():
        assert [kernels_pay(weight, tokens) for tokens in (60, 60, 1000, 0)] == [False, False, True, True]
        assert not kernels_pay(weight.double())
    assert not kernels_pay(weight)


@pytest.mark.parametrize(("device", "precision", "message"), [("cuda:1", "int8", "CPU only"), ("cpu", "int4", "int8")])
def test_a_precision_that_cannot_run_is_refused(device, precision, message):
    with pytest.raises(UserError, match=message):
        build_models([], device, precision=precision)
