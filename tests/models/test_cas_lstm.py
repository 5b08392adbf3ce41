import pytest
import torch
from fairseq.data.data_utils import collate_tokens
from torch.testing import assert_close

from cas_lstm_plugins import UserError
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.plugin.calls import dictionary

SIZES = {"encoder_embed_dim": 5, "decoder_embed_dim": 5, "encoder_hidden_size": 6, "decoder_hidden_size": 7}
VARIANTS = [
    {},
    {"encoder_cell": "lstm", "state_handoff": "hidden", "tie_embeddings": "none"},
    {"decoder_cell": "lstm", "state_handoff": "none", "decoder_layers": 3, "residual": True},
    {"cas_lambda": "trainable", "encoder_directions": 1, "decoder_hidden_size": 6},
    {"cas_lambda": "peephole", "decoder_embed_dim": 7},
    {"mogrifier_rounds": 3, "mogrifier_rank": 2, "input_gate": "capped"},
]


@pytest.fixture
def small(build):
    return lambda **options: build("cas_lstm_tiny", **SIZES | options).double().eval()


def batch(left_pad=True):
    sentences = [torch.randint(4, 20, (length,)) for length in (3, 6, 1, 4)]
    source = collate_tokens(sentences, pad_idx=1, left_pad=left_pad)
    return source, torch.randint(4, 20, (4, 5))


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@pytest.mark.parametrize("left_pad", [False, True])
def test_batched_equals_single(small, options, left_pad):
    model, (source, target) = small(**options), batch(left_pad)
    features, attention = model.decoder.attend(target, model.encoder(source))
    for b, real in enumerate(source.ne(1)):
        alone, own = model.decoder.attend(target[b : b + 1], model.encoder(source[b, real][None]))
        assert_close((features[b], attention[b][:, real]), (alone[0], own[0]))


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@torch.no_grad()
def test_steps_equal_the_whole_sequence(small, options):
    model, (source, target) = small(**options), batch()
    stepper = model.decoder.stepper(len(target))
    state = stepper.start(len(target), model.encoder(source))
    steps = [stepper.logits(state.step(column)) for column in target.unbind(1)]
    assert_close(torch.stack(steps, dim=1), model(source, target))


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_training_matches_the_reference_and_reaches_every_parameter(small, options, backend, monkeypatch):
    model, inputs, results = small(dropout=0.2, **options).train(), batch(), []
    for name in (backend, "reference"):
        monkeypatch.setenv("CAS_BACKEND", name)
        torch.manual_seed(1)
        logits = model(*inputs)
        results.append((logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))))
    assert_close(*results)
    assert all(gradient.any() for gradient in results[0])


def test_with_plain_cells_it_is_fairseqs_lstm(small):
    from fairseq.models.lstm import LSTMDecoder, LSTMEncoder

    sizes = {"encoder_directions": 1, "decoder_hidden_size": 6, "decoder_embed_dim": 6, "embed_scale": 1.0}
    ours = small(encoder_cell="lstm", decoder_cell="lstm", **sizes)
    words = dictionary(range(20))
    encoder = LSTMEncoder(words, 5, 6, 2, pretrained_embed=ours.encoder.embed).double().eval()
    decoder = (
        LSTMDecoder(
            words,
            6,
            6,
            6,
            2,
            encoder_output_units=6,
            pretrained_embed=ours.decoder.embed,
            share_input_output_embed=True,
        )
        .double()
        .eval()
    )
    for n in range(2):
        pairs = [(ours.encoder.rnn.directions[0], encoder.lstm, f"_l{n}"), (ours.decoder.rnn, decoder.layers[n], "")]
        for stack, theirs, suffix in pairs:
            layer = stack.layers[n]
            values = (layer.input_weight.t(), layer.hidden_weight.t(), layer.bias, torch.zeros(24))
            for name, value in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), values, strict=True):
                getattr(theirs, name + suffix).data.copy_(value)
    keys, values = ours.decoder.attention.source_weight.chunk(2)
    decoder.attention.input_proj.weight.data.copy_(keys.t())
    decoder.attention.output_proj.weight.data.copy_(torch.cat([values, ours.decoder.attention.hidden_weight], dim=1))
    source, target = batch()
    lengths = source.ne(1).sum(1)
    assert_close(ours(source, target), decoder(target, encoder(source, lengths, enforce_sorted=False))[0])


@pytest.mark.parametrize(
    ("handoff", "used"), [("both", [True, True]), ("hidden", [True, False]), ("none", [False, False])]
)
def test_state_handoff(small, handoff, used):
    model, (source, target) = small(state_handoff=handoff), batch()
    encoded = model.encoder(source)
    plain = model.decoder(target, encoded)
    changed = [encoded._replace(final=encoded.final + one[:, None]) for one in torch.eye(2)]  # h, and then c
    assert [not torch.equal(model.decoder(target, other), plain) for other in changed] == used


def test_final_states_are_taken_at_each_directions_true_last_token(small):
    source, _ = batch(left_pad=False)
    lengths = source.ne(1).sum(1)
    encoded = small().encoder(source)
    expected = torch.cat([encoded.states[torch.arange(4), lengths - 1, :6], encoded.states[:, 0, 6:]], dim=1)
    assert_close(encoded.final[:, -1, 0], expected)


@pytest.mark.parametrize(
    "kind", ["encoder_dropout_in", "encoder_dropout_out", "decoder_dropout_in", "decoder_dropout_out"]
)
def test_each_dropout_acts_in_training_only(small, kind):
    model, inputs = small(dropout=0.0, **{kind: 0.5}), batch()
    assert torch.equal(model(*inputs), model(*inputs))
    assert not torch.equal(model.train()(*inputs), model(*inputs))


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_stays_close(build, autocast):
    model, inputs = build("cas_lstm_tiny", **SIZES).eval(), batch()
    expected = model(*inputs)
    with torch.autocast("cpu", enabled=autocast):
        logits = (model if autocast else model.bfloat16())(*inputs)
    logits.sum().backward()
    assert_close(logits.float(), expected, rtol=0, atol=0.01)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("arch", [name for name in ARCHITECTURES if name.startswith("cas_lstm")])
def test_every_architecture_builds_and_explicit_options_win(build, arch):
    with torch.device("meta"):
        model = build(arch, decoder_hidden_size=9)
    assert model.decoder.hidden_size == 9
    assert model.encoder.rnn.hidden_size == ARCHITECTURES[arch].settings["encoder_hidden_size"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder_cell": "lsmt"}, "Did you mean 'lstm'"),
        ({"decoder_layers": 3}, "--state-handoff none"),
        ({"cas_lambda": "2"}, "from 0 to 1"),
        ({"dropout": 1.0}, "--dropout"),
        ({"encoder_layers": 0}, "at least 1"),
        ({"tie_embeddings": "all", "encoder_embed_dim": 3}, "to be equal"),
    ],
)
def test_bad_options(build, options, message):
    with pytest.raises(UserError, match=message):
        build("cas_lstm_tiny", **options)
