"""The CPU's fused decoding steps, against whole sequences on the reference back end in float64."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch.testing import assert_close

from cas_lstm_plugins import UserError
from cas_lstm_plugins.architectures import find_architecture
from cas_lstm_plugins.inference.building import model_config
from cas_lstm_plugins.models import MODELS
from cas_lstm_plugins.models.base import DataShape, EncoderDecoder
from cas_lstm_plugins.models.streaming import Memory
from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.nn.multilayer_rnn import keep_packed
from cas_lstm_plugins.ops.backends import without_compiling
from cas_lstm_plugins.ops.stack import StackState, action_shape, decoding, guard
from cas_lstm_plugins.ops.stack.api import empty_stacks
from cas_lstm_plugins.ops.stack.chart import NumbaChart
from cas_lstm_plugins.ops.stack.dispatch import MANY_STEPS
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD

SYMBOLS = 23
CELLS = [
    {},
    {"cas_lambda": "trainable"},
    {"cas_lambda": "none", "input_gate": "capped"},
    {"cas_lambda": "peephole"},
    {"mogrifier_rounds": 1},
    {"mogrifier_rounds": 4, "mogrifier_rank": 3, "input_gate": "capped"},
    {"mogrifier_rounds": 3, "mogrifier_rank": 0, "mogrifier_variant": "no-zigzag"},
    {"mogrifier_rounds": 2, "mogrifier_rank": 0, "mogrifier_variant": "mlstm"},
]
TRANSLATOR = {"encoder_embed_dim": 9, "decoder_embed_dim": 9, "encoder_hidden_size": 18, "decoder_hidden_size": 35}
MOGRIFIER = {"hidden_size": 35, "embed_ratio": 0.5, "cell": "cas", "mogrifier_rounds": 0, "mogrifier_rank": 0}
MODEL_CASES = [
    *[("cas_lstm_tiny", TRANSLATOR | cell) for cell in CELLS],
    ("cas_lstm_tiny", TRANSLATOR | {"encoder_cell": "lstm", "decoder_cell": "lstm", "state_handoff": "hidden"}),
    ("cas_lstm_tiny", {"decoder_layers": 3, "residual": True, "state_handoff": "none", "encoder_directions": 1}),
    *[("mogrifier_lm_tiny", MOGRIFIER | cell) for cell in CELLS],
    ("mogrifier_lm_tiny", {"softmaxes": 2}),
    ("mogrifier_reverse_copy", {"hidden_size": 12}),
    *[
        (arch, {"stack": stack, "hidden_size": 19})
        for arch in ("stack_rnn_lm_cfl", "stack_rnn_lm_reversal")
        for stack in ("none", "superposition", "nondeterministic")
    ],
    ("stack_rnn_lm_rns", {"init_range": 1.0}),
    ("stack_rnn_lm_stream", {"stack": "superposition", "stack_depth": 3, "hidden_size": 19}),
    ("stack_rnn_lm_stream", {"stack": "nondeterministic", "stack_window": 3, "hidden_size": 19}),
]
STACKS = [
    ("superposition", None),
    ("superposition", 1),
    ("superposition", 4),
    ("nondeterministic", None),
    ("nondeterministic", 1),
    ("nondeterministic", 4),
]
every_model = pytest.mark.parametrize(("arch", "options"), MODEL_CASES, ids=str)
every_stack = pytest.mark.parametrize(("stack", "bound"), STACKS)
both_paths = pytest.mark.parametrize("backend", ["numba", "torch"])


@pytest.fixture(autouse=True)
def fused_and_without_gradients(monkeypatch):
    monkeypatch.setenv("CAS_BACKEND", "numba")
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def new_model(arch, options):
    config = dataclasses.replace(model_config(arch, options), **options)
    model = MODELS[find_architecture(arch).model].build(config, DataShape(SYMBOLS))
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.03)  # some start at zero
    return model.eval()


def sources(*lengths):
    tokens = torch.randint(4, SYMBOLS, (len(lengths), max(lengths)))
    return tokens.masked_fill(torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None], PAD)


def start(model, source):
    stepper = model.decoder.stepper(8)
    encoded = model.packed_encoder()(source) if isinstance(model, EncoderDecoder) else None
    return stepper, stepper.start(len(source), encoded)


@every_model
@both_paths
def test_hypotheses_that_branch_and_end_get_the_logits_of_their_whole_past(arch, options, backend, monkeypatch):
    monkeypatch.setenv("CAS_BACKEND", backend)
    model = new_model(arch, options)
    source = sources(5, 2, 7)
    stepper, state = start(model, source)
    history = torch.full((3, 1), EOS)
    sentences = torch.arange(3)
    for step in range(7):
        width = len(history) // len(sentences)
        state.step(history[:, -1])
        kept = torch.tensor([0, 2]) if step == 3 else torch.arange(len(sentences))
        rows = (width * kept[:, None] + torch.randint(width, (len(kept), 3))).flatten()
        state.reorder(rows)
        state.keep_sources(kept)
        sentences = sentences[kept]
        history = torch.cat([history[rows], torch.randint(4, SYMBOLS, (len(rows), 1))], dim=1)
    logits = stepper.logits(state.step(history[:, -1]))

    monkeypatch.setenv("CAS_BACKEND", "reference")
    model = copy.deepcopy(model).double()
    encoded = model.encoder(source[sentences.repeat_interleave(3)]) if isinstance(model, EncoderDecoder) else None
    features, attention = model.decoder.attend(history, encoded)
    assert_close(logits, model.decoder.logits(features[:, -1]).float(), atol=1e-4, rtol=1e-4)
    assert_close(state.attention, None if attention is None else attention[:, -1].float(), atol=1e-5, rtol=1e-4)


@every_model
def test_int8_is_near_float32_and_a_sentence_alone_gets_the_same_features(arch, options):
    model = new_model(arch, options)
    source = sources(3, 9, 6)
    tokens = torch.randint(4, SYMBOLS, (5, 3))

    def features(model, source, tokens):
        _, state = start(model, source)
        return torch.stack([state.step(column) for column in tokens])

    exact = features(model, source, tokens)
    model.use_int8()
    rounded = features(model, source, tokens)
    assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()
    assert_close(features(model, source[:1, :3], tokens[:, :1]), rounded[:, :1], atol=1e-6, rtol=0)
    assert features(pickle.loads(pickle.dumps(model)), source, tokens).equal(rounded)


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_whole_sequences_in_int8_are_their_steps(cell):
    model = new_model("mogrifier_lm_tiny", MOGRIFIER | cell)
    model.use_int8()
    tokens = torch.randint(4, SYMBOLS, (3, 6))
    _, state = start(model, tokens)
    assert model.decoder(tokens).equal(torch.stack([state.step(column) for column in tokens.unbind(1)], dim=1))


def test_weights_that_change_are_packed_again():
    model = new_model("mogrifier_lm_tiny", {})
    unpacked = copy.deepcopy(model)
    keep_packed(model)
    tokens = torch.randint(4, SYMBOLS, (2, 5))
    before = model(tokens)
    for changed in (model, unpacked):
        changed.decoder.reader.rnn.layers[1].hidden_weight.neg_()
    assert not torch.allclose(model(tokens), before)
    assert_close(model(tokens), unpacked(tokens))


def stack_layer(stack, bound, **options):
    bounds = {"depth" if stack == "superposition" else "window": bound}
    return StackAttention(12, stack, states=2, symbols=3, value_dim=17, **bounds, **options)


def branch(steps, inputs, parents=(1, 3, 3, 4, 2)):
    """Take a step for each of `inputs`, reordering before all but the first. Gives each row's past and last output."""
    past = []
    for step, draw in enumerate(inputs):
        rows = parents[step % len(parents)]
        if past:
            order = torch.randint(len(past[0][0]), (rows,))
            steps.reorder(order)
            past = [[part[order] for part in parts] for parts in past]
        past.append(draw(rows))
        output = steps.step(*past[-1])
    return [torch.stack(parts, dim=1) for parts in zip(*past, strict=True)], output


@every_stack
@both_paths
@pytest.mark.parametrize("heads", [1, 2])
def test_a_stack_layer_decodes_as_its_reference_reads(stack, bound, heads, backend, monkeypatch):
    monkeypatch.setenv("CAS_BACKEND", backend)
    layer = stack_layer(stack, bound, heads=heads)
    [x], output = branch(layer.stepper(4)(1), [lambda rows: [torch.randn(rows, 12)]] * 39)  # outgrows the first buffer
    monkeypatch.setenv("CAS_BACKEND", "reference")
    assert_close(output, layer.double()(x.double())[:, -1].float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("cause", ["underflow", "huge values", "length"])
def test_the_guarded_stack_takes_over_where_the_kernel_cannot_vouch(window, cause, monkeypatch):
    if cause == "length":
        monkeypatch.setattr(decoding, "_MOST_BOUNDED_STEPS", 5)
    shape = action_shape("nondeterministic", 2, 2)
    bottom = torch.rand(1, 3)

    def tame(rows):
        return [torch.randn(rows, *shape), torch.rand(rows, 3)]

    def wild(rows):
        actions, values = tame(rows)
        return [actions * (900 if cause == "underflow" else 1), values * (1e30 if cause == "huge values" else 1)]

    stacks = empty_stacks(1, shape, 3, bottom, window, "auto", fused=True)
    before = guard.counts["sequences"]
    (actions, values), readings = branch(stacks, [tame] * 3 + [wild] * 9 + [tame] * 2)
    assert (guard.counts["sequences"] > before) == (cause != "length" or window is not None)
    expected, _ = StackState(bottom.expand(len(actions), -1), "reference", window).advance(actions, values)
    assert_close(readings, expected[:, -1], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("length", "is_compiled"), [(MANY_STEPS, False), (MANY_STEPS + 3, True)])
def test_only_a_long_line_alone_starts_the_nondeterministic_kernels(length, is_compiled, monkeypatch):
    monkeypatch.delenv("CAS_BACKEND")
    layer = stack_layer("nondeterministic", None)
    with without_compiling():
        steps = layer.stepper(4)(1)
        [x], output = branch(steps, [lambda rows: [torch.randn(rows, 12)]] * length)
        _, state = layer.step(x)
        assert isinstance(steps._stacks._stacks, decoding.SharedCharts) == is_compiled
        assert isinstance(state._reader._chart._fast, NumbaChart) == is_compiled
        assert_close(output, layer(x)[:, -1], atol=1e-4, rtol=1e-4)


def test_decoding_keeps_to_the_length_limit():
    steps = stack_layer("superposition", None, length_limit=2).stepper(1)(1)
    for _ in range(2):
        steps.step(torch.randn(1, 12))
    with pytest.raises(UserError, match="length limit of 2"):
        steps.step(torch.randn(1, 12))


@pytest.mark.parametrize("arch", ["mogrifier_lm_tiny", "stack_rnn_lm_stream"])
def test_the_line_start_waits_for_a_line_and_is_the_same_however_it_is_asked_for(arch):
    plain = new_model(arch, {"hidden_size": 12})
    plain.decoder.starts_warm = True
    noisy = copy.deepcopy(plain).train()
    rounded = copy.deepcopy(plain)
    rounded.use_int8()
    tokens = torch.randint(4, SYMBOLS, (2, 3))
    plain.decoder(tokens, memory=Memory())
    assert plain.decoder._line_start is None
    states = plain.decoder.new_line(2).states
    assert states.any() and states.shape == plain.decoder.zero_states(2).shape
    assert noisy.decoder.new_line(2).states.equal(states) and noisy.training
    assert rounded.decoder.new_line(2).states.equal(states)
