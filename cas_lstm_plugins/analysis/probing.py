"""What a model computes at each token of a batch: every layer's states, and every stack's actions and readings."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas_lstm_plugins.models.cas_lstm import CASLSTMEncoder
from cas_lstm_plugins.models.classifier import SentenceEncoder
from cas_lstm_plugins.models.mogrifier import MogrifierDecoder, by_layer
from cas_lstm_plugins.models.padded_rnn import reading_order
from cas_lstm_plugins.models.stack_rnn import StackRNNDecoder
from cas_lstm_plugins.models.stack_transformer import StackSelfAttention, TransformerDecoder, TransformerEncoder
from cas_lstm_plugins.ops.stack import run_stack
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD


@dataclass(frozen=True, kw_only=True)
class StackTrace:
    """One layer's stacks. H is their number."""

    actions: Tensor  # [B, H, lead + T, ...]: logits, or log-weights
    readings: Tensor  # [B, T, r]
    lead: int  # 1 if the stack takes a step on the start symbol
    bound: int | None  # the window or the depth


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Position t is the state after token t has been read. What stands at padding is arbitrary."""

    layers: list[Tensor]  # each [B, T, d]; the embeddings come first
    stacks: dict[int, StackTrace]  # by the number of the layer


@functools.singledispatch
def probe(reader: nn.Module, tokens: Tensor) -> Probe:
    """Run an encoder, or a language model's decoder, on tokens [B, T] that are padded on the right."""
    raise NotImplementedError(type(reader).__name__)


def _after_start(tokens: Tensor) -> Tensor:
    return F.pad(tokens, (1, 0), value=EOS)


def _with_end(tokens: Tensor) -> Tensor:
    lengths = tokens.ne(PAD).sum(1, keepdim=True)
    return F.pad(tokens, (0, 1), value=PAD).scatter(1, lengths, EOS)


def _recurrent_layers(
    directions: Sequence[Any], x: Tensor, padding: Tensor, states: Tensor | None = None
) -> list[Tensor]:
    """x [B, T, m] -> x, and each layer's output with the directions, each a `MultilayerRNN`, side by side.

    `states` [B, L, 2, d] are each layer's first h and c, if those are not zeros.
    """
    batch, length = padding.shape
    by_direction = []
    for index, rnn in enumerate(directions):
        order = reading_order(padding, backwards=index == 1)
        zeros = x.new_zeros(batch, rnn.layers[0].hidden_size)
        first = [(zeros, zeros)] * len(rnn.layers) if states is None else by_layer(states)
        _, layers = rnn(x.flatten(0, 1)[order], first, [batch] * length)
        outputs = [h for h, _ in layers]
        if rnn.residual:
            outputs = list(itertools.accumulate(outputs))
        by_direction.append([rows[order.argsort()].unflatten(0, (batch, length)) for rows in outputs])
    return [x, *(torch.cat(parts, dim=2) for parts in zip(*by_direction, strict=True))]


@probe.register
def _probe_mogrifier(reader: MogrifierDecoder, tokens: Tensor) -> Probe:
    tokens = _after_start(tokens)
    states = reader.new_line(len(tokens)).states
    layers = _recurrent_layers([reader.reader.rnn], reader.reader.embed(tokens), tokens.eq(PAD), states)
    return Probe(layers=[layer[:, 1:] for layer in layers], stacks={})


@probe.register
def _probe_cas_encoder(reader: CASLSTMEncoder, tokens: Tensor) -> Probe:
    tokens = _with_end(tokens)
    layers = _recurrent_layers(list(reader.rnn.directions), reader.embed_scale * reader.embed(tokens), tokens.eq(PAD))
    return Probe(layers=[layer[:, :-1] for layer in layers], stacks={})


@probe.register
def _probe_classifier(reader: SentenceEncoder, tokens: Tensor) -> Probe:
    embedded = reader.config.embed_scale * reader.embed(tokens)
    return Probe(layers=_recurrent_layers(list(reader.rnn.directions), embedded, tokens.eq(PAD)), stacks={})


@probe.register
def _probe_stack_rnn(reader: StackRNNDecoder, tokens: Tensor) -> Probe:
    tokens = _after_start(tokens)
    hidden = reader(tokens)[..., : reader.config.hidden_size]  # without any shortcut
    symbols = reader.one_hot(tokens)
    layers = [symbols[:, 1:], hidden[:, 1:]]
    if reader.config.stack == "none":
        return Probe(layers=layers, stacks={})
    # The hidden states fix all of the stack's steps, so it can take them again in one go.
    lead = int(reader.carries_state)
    control = reader.control_input(hidden, symbols)[:, 1 - lead :]
    actions = reader.actions(control).unflatten(2, reader.action_shape)
    bottom = None if reader.bottom is None else reader.bottom.sigmoid()
    weights = actions.softmax(2) if bottom is None else actions
    readings, _ = run_stack(weights, reader.values(control).sigmoid(), bottom, bound=reader.bound)
    trace = StackTrace(actions=actions[:, None], readings=readings.flatten(2)[:, lead:], lead=lead, bound=reader.bound)
    return Probe(layers=layers, stacks={1: trace})


def _probe_transformer(reader: TransformerEncoder | TransformerDecoder, tokens: Tensor, lead: int) -> Probe:
    """The tokens have one more than the line: `lead` is 1 if it is the start symbol, and 0 if it is the end."""
    layers = reader.each_layer()
    attentions = {number: layer.self_attn for number, layer in enumerate(layers, 1)}
    stacks = {number: own.stack for number, own in attentions.items() if isinstance(own, StackSelfAttention)}
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        inputs[module] = arguments[0]
        outputs[module] = output

    projections = [projection for stack in stacks.values() for projection in (stack.actions, stack.output)]
    with contextlib.ExitStack() as hooks:
        for module in (*layers, reader.layer_norm, *projections):
            hooks.enter_context(module.register_forward_hook(keep))
        reader(tokens)

    end = lead + tokens.size(1) - 1
    traces = {}
    for number, stack in stacks.items():
        actions = outputs[stack.actions][:, :end].unflatten(2, (stack.heads, *stack.action_shape)).transpose(1, 2)
        readings = inputs[stack.output][:, lead:end]
        traces[number] = StackTrace(actions=actions, readings=readings, lead=lead, bound=stack.bound)
    states = [*(inputs[layer] for layer in layers), outputs[reader.layer_norm]]
    return Probe(layers=[state[:, lead:end] for state in states], stacks=traces)


@probe.register
def _probe_transformer_decoder(reader: TransformerDecoder, tokens: Tensor) -> Probe:
    return _probe_transformer(reader, _after_start(tokens), lead=1)


@probe.register
def _probe_transformer_encoder(reader: TransformerEncoder, tokens: Tensor) -> Probe:
    return _probe_transformer(reader, _with_end(tokens), lead=0)
