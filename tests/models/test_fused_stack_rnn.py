"""The stack RNN's fused loop, against the same model a step at a time on the reference back end."""

import math
import weakref
from collections import Counter

import numpy as np
import pytest
import torch

from cas_lstm_plugins.ops.stack import KINDS, guard, stack_rnn

FIRST_SYMBOL = 4
RNS = {"symbols_only": True, "stack_value_dim": None}
every_kind = pytest.mark.parametrize("stack", KINDS)


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    monkeypatch.delenv("CAS_BACKEND", raising=False)
    monkeypatch.setattr(guard, "counts", Counter())
    return guard.counts


@pytest.fixture
def decoder_with(build):
    sizes = {"hidden_size": 7, "stack_value_dim": 3, "init_range": 1.0}
    return lambda **options: build("stack_rnn_lm_cfl", **sizes | options).decoder


def strings(batch, steps):
    return torch.randint(FIRST_SYMBOL, FIRST_SYMBOL + 2, (batch, steps), generator=torch.Generator().manual_seed(0))


def with_gradients(decoder, *outputs):
    loss = sum((number * output).sin().sum() for number, output in enumerate(outputs, 1))
    return *outputs, *torch.autograd.grad(loss, list(decoder.parameters()), materialize_grads=True)


def fused(decoder, tokens):
    scan = decoder._scan(tokens)
    return with_gradients(decoder, scan.hidden[:, 1:], scan.readings[:, 1:], scan.last_cell)


def plain(decoder, tokens, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CAS_BACKEND", "reference")
        state = decoder._first_state(len(tokens), decoder.lstm.stepper(*tokens.t().shape))
        hidden = []
        readings = []
        for column in tokens.unbind(1):
            state._read(column)
            hidden.append(state._lstm[0])
            readings.append(state._reading)
        return with_gradients(decoder, torch.stack(hidden, 1), torch.stack(readings, 1), state._lstm[1])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"stack": "superposition"}, 1),
        ({"stack": "superposition"}, 18),
        ({}, 1),
        ({}, 17),
        (RNS, 1),
        (RNS, 17),
        (RNS | {"stack_states": 3, "shortcut_gain": 2.0}, 6),
        ({"shortcut_gain": 3.0, "phase_bias": 2.0}, 6),
        ({"shortcut_gain": 3.0, "stack": "superposition"}, 6),
        ({"stack_states": 4, "stack_symbols": 1, "stack_value_dim": 1}, 6),
        ({"stack_states": 1, "stack_symbols": 1}, 6),  # three actions, like the superposition stack
    ],
    ids=str,
)
@pytest.mark.usefixtures("poisoned_buffers")
def test_outputs_final_states_and_gradients_are_the_references(decoder_with, monkeypatch, options, steps):
    decoder = decoder_with(**options).double()
    torch.nn.init.uniform_(decoder.actions.weight, -1, 1)  # with shortcuts, part of it starts at zero
    tokens = strings(3, steps)
    torch.testing.assert_close(fused(decoder, tokens), plain(decoder, tokens, monkeypatch), rtol=1e-9, atol=1e-10)


def fused_readings(decoder, actions):
    """The fused loop with an LSTM that has no say, so that its actions are the given ones."""
    batch, steps = actions.shape[:2]
    weights = stack_rnn.ControllerWeights(
        recurrent=actions.new_zeros(decoder.reading_size + 1, 4),
        control=actions.new_zeros(1, decoder.action_shape.numel()),
        bottom=decoder.bottom_vector(),
    )
    return stack_rnn.scan(
        actions.new_zeros(batch, steps, 4), actions.flatten(2), weights, decoder.action_shape
    ).readings


def stepwise_readings(decoder, actions):
    state = decoder._first_state(len(actions), None)
    readings = [state._reading]
    for controls in actions.flatten(2).split(1, dim=1):
        state._step_stack(state._stack, controls)
        readings.append(state._reading)
    return torch.stack(readings, 1)


@pytest.mark.parametrize("readings_of", [fused_readings, stepwise_readings])
def test_the_rns_rnn_has_the_readings_and_gradients_of_the_authors_code(build, shared, readings_of):
    files = sorted((shared / "vectors/rns").glob("*.npz"))
    assert files
    for file in files:
        given = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
        actions = given["actions"].requires_grad_()
        decoder = build(
            "stack_rnn_lm_rns", stack_states=actions.size(2), stack_symbols=actions.size(3)
        ).decoder.double()
        readings = readings_of(decoder, actions)
        [d_actions] = torch.autograd.grad(readings, actions, given["grad_readings"])
        torch.testing.assert_close(
            (readings, d_actions), (given["readings"], given["grad_actions"]), rtol=0, atol=1e-11
        )


def test_the_rns_rnn_reads_a_distribution_and_has_no_weights_for_vectors(build):
    decoder = build("stack_rnn_lm_rns", init_range=1.0).decoder.double()
    readings = decoder._scan(strings(2, 9)).readings
    torch.testing.assert_close(readings.sum(2), torch.ones(2, 10, dtype=torch.float64))
    assert {name.split(".")[0] for name, _ in decoder.named_parameters()} == {"lstm", "actions", "output"}


@every_kind
def test_float32_at_the_papers_size_is_close_to_float64(build, stack):
    decoder = build("stack_rnn_lm_cfl", stack=stack, init_range=0.3).decoder
    tokens = strings(2, 80)
    narrow = fused(decoder, tokens)
    for ours, expected in zip(narrow, fused(decoder.double(), tokens), strict=True):
        assert (ours - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.slow
@every_kind
def test_threads_change_nothing(decoder_with, stack):
    decoder = decoder_with(stack=stack).double()
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(fused(decoder, strings(5, 20)))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


@torch.no_grad()
def racing_decoder(decoder_with):
    """Runs choose a state on "a" and keep to it. Those in state 1 lose 250 nats on "b", and gain as much on "c"."""
    decoder = decoder_with(stack_symbols=1).double()
    lstm = decoder.lstm.layers[0]
    state_before = torch.arange(2)[:, None]
    state_after = torch.arange(6) % 2
    for unit, gain in enumerate((-250.0, 250.0)):  # these two units are tanh(1) on their symbol, and otherwise 0
        gates = slice(unit, None, decoder.config.hidden_size)
        lstm.input_weight[:, gates] = 0
        lstm.hidden_weight[:, gates] = 0
        lstm.bias[gates] = torch.tensor([50.0, -50.0, 0.0, 50.0])
        lstm.input_weight[FIRST_SYMBOL + 1 + unit, gates][2] = 50
        log_weights = torch.where(state_before == state_after, gain * state_before, -5000)
        decoder.actions.weight[:, unit] = log_weights.flatten() / math.tanh(1)
    return decoder


@pytest.mark.parametrize(
    ("string", "checked", "redone"),
    [("abbccc", 0, 0), ("abbccbbcc", 1, 0), ("abbbbcccccc", 1, 1)],
    ids=["bounded", "checked", "redone"],
)
def test_a_run_that_falls_behind_and_wins_is_not_lost(decoder_with, monkeypatch, counts, string, checked, redone):
    decoder = racing_decoder(decoder_with)
    tokens = torch.tensor([[ord(symbol) - ord("a") for symbol in "a" + text] for text in ("a" * len(string), string)])
    tokens += FIRST_SYMBOL
    ours = with_gradients(decoder, decoder(tokens))
    assert (counts["sequences"], counts["checked"], counts["redone"]) == (2, checked, redone)
    assert (decoder._scan(tokens[:, 1:]) is None) == bool(redone)
    with guard.deferred_range_checks() as checks:
        decoder(tokens)
    assert checks.any_doubtful() == bool(checked)

    monkeypatch.setenv("CAS_BACKEND", "reference")
    expected = with_gradients(decoder, decoder(tokens))
    torch.testing.assert_close(ours, expected, rtol=1e-7, atol=1e-7)


@every_kind
def test_nan_comes_through(decoder_with, stack):
    decoder = decoder_with(stack=stack).double()
    decoder.actions.bias.data[0] = torch.nan
    assert decoder(strings(2, 5))[:, 2:].isnan().all()


def test_hooks_see_every_step(decoder_with):
    decoder = decoder_with().double()
    tokens = strings(2, 6)
    unwatched = decoder(tokens)
    actions = []
    decoder.actions.register_forward_hook(lambda module, inputs, output: actions.append(output))
    torch.testing.assert_close(decoder(tokens), unwatched)
    assert len(actions) == 5


def test_the_backward_pass_can_be_repeated_and_the_charts_go_with_the_result(decoder_with):
    decoder = decoder_with().double()
    hidden = decoder._scan(strings(2, 6)).hidden
    first, second = (torch.autograd.grad(hidden.sum(), decoder.bottom, retain_graph=True) for _ in range(2))
    assert torch.equal(first[0], second[0])
    charts = weakref.ref(hidden._base.grad_fn.stacks.cells)
    del hidden
    assert charts() is None
