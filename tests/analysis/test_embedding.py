import pytest
import torch
from torch.testing import assert_close

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.analysis.probing import probe
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD
from tests.helpers.untrained_lms import MODELS, TEXT, WITH_STACKS, untrained

LINES = [*TEXT, ""]
TOKENS = torch.tensor([[4, 5, 6, 7, 8], [9, 10, PAD, PAD, PAD]])


def tokens_of(model, line):
    return torch.tensor([[EOS, *model.reader.read([line], ["Line 1"])[0].tokens]])


@pytest.mark.parametrize("name", MODELS)
def test_the_states_are_those_that_the_model_predicts_from(build, name):
    model = untrained(build, name)
    last = model.embed(LINES, pool="word")
    if name == "mogrifier":  # which sums its layers
        last = [top + below for top, below in zip(last, model.embed(LINES, pool="word", layer=1), strict=True)]
    for line, states in zip(LINES, last, strict=True):
        with torch.no_grad():
            features = model.models[0].decoder(tokens_of(model, line))
        assert_close(states, features[0, 1:, :16], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", WITH_STACKS)
def test_the_readings_are_those_that_the_model_goes_on_with(build, name):
    model = untrained(build, name)
    decoder = model.models[0].decoder
    readings = model.embed(LINES, pool="word", readings=True, layer=-1)[0]
    tokens = tokens_of(model, LINES[0])
    with torch.no_grad():
        if "rnn" in name:
            state = decoder.stepper(1).start(1, None)
            for column in tokens.unbind(1):
                state.step(column)
            expected = state._reading[0]
        else:
            seen = []
            decoder.layers[-1].self_attn.stack.output.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
            decoder(tokens)
            expected = seen[0][0, -1]
    assert len(readings) == 3
    assert_close(readings[-1], expected, atol=1e-5, rtol=1e-4)


def test_pooling_over_lines_and_over_the_characters_of_words(build):
    model = untrained(build, "mogrifier", "char", members=2)
    by_character = torch.cat(
        [probe(member.decoder, tokens_of(model, "the dog")[:, 1:]).layers[1][0] for member in model.models], 1
    )
    for pool, expected in (("mean", by_character.mean(0)), ("max", by_character.amax(0)), ("last", by_character[-1])):
        vectors = model.embed(["the dog", "", "a cat sees the dog"], layer=1, pool=pool)
        assert_close(vectors[:2], torch.stack([expected, torch.zeros_like(expected)]))
    words = by_character.split([3, 4])
    for word_pool, pick in (
        ("first", lambda rows: rows[0]),
        ("last", lambda rows: rows[-1]),
        ("mean", lambda rows: rows.mean(0)),
    ):
        [vectors] = model.embed(["the dog"], layer=1, pool="word", word_pool=word_pool)
        assert_close(vectors, torch.stack([pick(rows) for rows in words]))
    assert model.embed([]).shape == (0, 32)


@pytest.mark.parametrize(
    "options", [{"encoder_directions": 2, "residual": True}, {"encoder_directions": 1, "residual": False}]
)
def test_a_recurrent_encoders_last_layer_is_what_its_decoder_attends_to(build, options):
    encoder = build("cas_lstm_tiny", encoder_layers=3, decoder_layers=3, **options).eval().encoder
    layers = probe(encoder, TOKENS).layers
    assert len(layers) == 4
    assert_close(layers[-1][1, :2], encoder(torch.tensor([[9, 10, EOS]])).states[0, :2])


def test_a_transformer_encoders_last_layer_is_what_its_decoder_attends_to(build):
    encoder = build("stack_transformer_tiny").eval().encoder
    probed = probe(encoder, TOKENS)
    assert len(probed.layers) == 3 and probed.stacks[2].readings.shape[:2] == TOKENS.shape
    assert_close(probed.layers[-1][1, :2], encoder(torch.tensor([[9, 10, EOS]])).states[0, :2], atol=1e-5, rtol=1e-4)


def test_a_classifiers_last_layer_pools_to_its_sentence_vector(build):
    encoder = build("cas_classifier_tiny", task={"labels": ["a", "b"], "sides": 1}, pooling="max").eval().sentences
    assert_close(probe(encoder, TOKENS).layers[-1][1, :2].amax(0), encoder(TOKENS)[1])


def test_a_translator_embeds_its_source_words(run):
    by_word = cas_lstm_plugins.load(run).embed(["Der Hund, der rennt.", ""], pool="word", layer=0)
    assert [len(vectors) for vectors in by_word] == [4, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": -4}, "has no layer -4"),
        ({"readings": True}, "has no stack"),
        ({"pool": "sum"}, "Unknown pool"),
        ({"word_pool": "first"}, "Add --pool word"),
    ],
)
def test_refusals(build, options, message):
    with pytest.raises(UserError, match=message):
        untrained(build, "mogrifier").embed([], **options)
