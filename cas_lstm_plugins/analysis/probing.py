"""Recording what a model computes inside: its layers' states, its gates, and its stacks' actions and readings.

`recording` watches a model's own forward pass. `probe` turns that into states by token, for `embed` and `parse`, and
`casctl inspect` draws from it too.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas_lstm_plugins.models.cas_lstm import CASLSTMEncoder
from cas_lstm_plugins.models.classifier import SentenceEncoder
from cas_lstm_plugins.models.mogrifier import MogrifierDecoder
from cas_lstm_plugins.models.padded_rnn import reading_order
from cas_lstm_plugins.models.stack_rnn import StackRNNDecoder
from cas_lstm_plugins.models.stack_transformer import TransformerDecoder, TransformerEncoder
from cas_lstm_plugins.models.streaming import StreamDecoder
from cas_lstm_plugins.models.transformer_layers import StackSelfAttention
from cas_lstm_plugins.nn.multilayer_rnn import MultilayerRNN
from cas_lstm_plugins.ops import recurrent
from cas_lstm_plugins.ops.recurrent import LayerWeights, State, reference
from cas_lstm_plugins.ops.stack import run_stack
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD

# The gates of recurrent layers. The fast back ends never hand them out, so they are computed again.


class LayerTrace(NamedTuple):
    """One layer's gates at each of T steps."""

    output_gate: Tensor  # [T, d]
    vertical_gate: Tensor | None  # [T, d]; None in a plain layer
    factors: list[Tensor]  # what each Mogrifier round multiplies by: [T, m] for the input, then [T, d], and so on


@torch.no_grad()
def trace(stack: MultilayerRNN, x: Tensor, states: Sequence[State]) -> list[LayerTrace]:
    """x [T, m] and each layer's initial (h, c) [1, d] -> each layer's gates. The stack must be in eval mode."""
    traces = []

    def layer(weights: LayerWeights, x: Tensor, below: Tensor | None, state: State) -> State:
        h, c = recurrent.scan(x, below, state, weights, [1] * len(x), stack.backend)
        logits: list[Tensor] = []

        def recording_affine(round_: recurrent.Round, source: Tensor) -> Tensor:
            logits.append(reference.affine(round_, source))
            return logits[-1]

        maps = [functools.partial(recording_affine, round_) for round_ in weights.rounds]
        # With every state known, the reference can take all steps at once, as if they were a batch.
        h_before = torch.cat([state[0], h[:-1]])
        c_before = torch.cat([state[1], c[:-1]])
        gated_x, gated_h = reference.mogrify(x, h_before, maps, weights.variant)
        gates = reference.gates(gated_x, gated_h, c_before, below, weights)
        factors = [] if weights.variant == "mlstm" else [2 * torch.sigmoid(logit) for logit in logits]
        traces.append(LayerTrace(output_gate=gates.o, vertical_gate=gates.g, factors=factors))
        return h, c

    stack.run_layers(x, states, [functools.partial(layer, weights) for weights in stack.weights()])
    return traces


# The recorder.


@dataclass
class Part:
    """What one module was given and gave, at each call. A decoder may call it a step at a time."""

    path: str
    module: Any
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # a stack's are its actions [B, T, ...]
    states: Sequence[State] = ()  # an RNN's first

    def keep_call(self, module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        self.inputs.append(arguments[0])
        self.outputs.append(output)

    def keep_rnn_input(self, x: Tensor, states: Sequence[State]) -> None:
        self.inputs.append(x)
        self.states = self.states or states

    def keep_rnn_output(self, module: nn.Module, arguments: object, output: tuple[Tensor, list[State]]) -> None:
        self.outputs.append([h for h, _ in output[1]])

    @property
    def backwards(self) -> bool:
        return ".directions.1" in self.path

    @functools.cached_property
    def layers(self) -> Sequence[LayerTrace]:
        """An RNN's gates and rounds, in a batch of one."""
        return trace(self.module, torch.cat(self.inputs), self.states) if self.states else ()

    @property
    def actions(self) -> Tensor:
        """A stack's [B, H, T, ...], where H is its number of heads."""
        logits = torch.cat(self.outputs, dim=1)
        if isinstance(self.module, StackRNNDecoder):  # its first step may be special
            return self.module.stack_inputs(logits, from_start=True)[0][:, None]
        return logits.unflatten(2, (-1, *self.module.action_shape)).transpose(1, 2)

    @property
    def heads(self) -> Sequence[Tensor]:
        """A stack's actions [T, ...] for each head, in a batch of one."""
        return () if self.states else self.actions[0].unbind()

    @property
    def steps(self) -> int:
        """How many tokens it has read, in a batch of one."""
        return sum(map(len, self.inputs)) if self.states else self.actions.size(2)

    def name(self, has_sides: bool, *suffixes: str) -> str:
        """Such as "encoder, layer 3"."""
        words = [self.path.partition(".")[0]] if has_sides else []
        if self.backwards:
            words.append("right to left")
        if layer := re.search(r"layers\.(\d+)", self.path):
            words.append(f"layer {int(layer[1]) + 1}")
        return ", ".join([*words, *suffixes])


@contextlib.contextmanager
def recording(model: nn.Module, others: Collection[nn.Module] = ()) -> Iterator[list[Part]]:
    """A part for each multilayer RNN and each stack, and for the `others`, which fill up while the model runs."""
    for module in model.modules():
        if isinstance(module, StreamDecoder):
            module.new_line(1)  # finding where a line starts runs the model, which must not be recorded
    parts = []
    with torch.no_grad(), contextlib.ExitStack() as undo:
        for path, module in model.named_modules():
            part = Part(path, module)
            if isinstance(module, MultilayerRNN):
                module.observer = part.keep_rnn_input
                undo.callback(setattr, module, "observer", None)
                undo.enter_context(module.register_forward_hook(part.keep_rnn_output))
            elif hasattr(module, "action_shape") and hasattr(module, "actions"):
                undo.enter_context(part.module.actions.register_forward_hook(part.keep_call))
            elif module in others:
                undo.enter_context(module.register_forward_hook(part.keep_call))
            else:
                continue
            parts.append(part)
        yield parts


# States by token, for each kind of model.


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


def _recurrent_layers(reader: nn.Module, tokens: Tensor, **options: object) -> list[Tensor]:
    """Run `reader` on tokens [B, T] -> its RNN's input, and each layer's output with the directions side by side."""
    with recording(reader) as directions:
        reader(tokens, **options)
    by_direction = []
    for part in directions:
        [embedded], [outputs] = part.inputs, part.outputs
        if part.module.residual:
            outputs = itertools.accumulate(outputs)
        by_token = reading_order(tokens.eq(PAD), part.backwards).argsort()
        by_direction.append([rows[by_token].unflatten(0, tokens.shape) for rows in (embedded, *outputs)])
    embeddings, *layers = zip(*by_direction, strict=True)
    return [embeddings[0], *(torch.cat(layer, dim=2) for layer in layers)]


@probe.register
def _probe_mogrifier(reader: MogrifierDecoder, tokens: Tensor) -> Probe:
    layers = _recurrent_layers(reader, _after_start(tokens), memory=reader.new_line(len(tokens)))
    return Probe(layers=[layer[:, 1:] for layer in layers], stacks={})


@probe.register
def _probe_cas_encoder(reader: CASLSTMEncoder, tokens: Tensor) -> Probe:
    layers = _recurrent_layers(reader, _with_end(tokens), packed=False)
    return Probe(layers=[layer[:, :-1] for layer in layers], stacks={})


@probe.register
def _probe_classifier(reader: SentenceEncoder, tokens: Tensor) -> Probe:
    return Probe(layers=_recurrent_layers(reader, tokens, packed=False), stacks={})


@probe.register
def _probe_stack_rnn(reader: StackRNNDecoder, tokens: Tensor) -> Probe:
    tokens = _after_start(tokens)
    hidden = reader(tokens)[..., : reader.config.hidden_size]  # without any shortcut
    symbols = reader.one_hot(tokens)
    layers = [symbols[:, 1:], hidden[:, 1:]]
    if reader.config.stack == "none":
        return Probe(layers=layers, stacks={})
    # Recording would slow its fused loop down. The hidden states fix the stack's steps, so it takes them again at once.
    lead = int(reader.carries_state)
    actions, values = reader.stack_inputs(reader.controls(hidden, symbols)[:, 1 - lead :], from_start=True)
    readings, _ = run_stack(reader.normalised(actions), values, reader.bottom_vector(), bound=reader.bound)
    trace = StackTrace(actions=actions[:, None], readings=readings.flatten(2)[:, lead:], lead=lead, bound=reader.bound)
    return Probe(layers=layers, stacks={1: trace})


def _probe_transformer(reader: TransformerEncoder | TransformerDecoder, tokens: Tensor, lead: int) -> Probe:
    """The tokens have one more than the line: `lead` is 1 if it is the start symbol, and 0 if it is the end."""
    layers = reader.each_layer()
    attentions = {number: layer.self_attn for number, layer in enumerate(layers, 1)}
    stacks = {number: own.stack for number, own in attentions.items() if isinstance(own, StackSelfAttention)}
    with recording(reader, [*layers, reader.layer_norm, *(stack.output for stack in stacks.values())]) as parts:
        reader(tokens)
    seen = {part.module: part for part in parts}

    end = lead + tokens.size(1) - 1
    traces = {
        number: StackTrace(
            actions=seen[stack].actions[:, :, :end],
            readings=seen[stack.output].inputs[0][:, lead:end],
            lead=lead,
            bound=stack.bound,
        )
        for number, stack in stacks.items()
    }
    states = [*(seen[layer].inputs[0] for layer in layers), seen[reader.layer_norm].outputs[0]]
    return Probe(layers=[state[:, lead:end] for state in states], stacks=traces)


def stack_actions(reader: nn.Module, tokens: Tensor, number: int) -> Tensor:
    """`probe(reader, tokens).stacks[number].actions`, for which a transformer runs only the layers below that one."""
    if not isinstance(reader, TransformerDecoder):
        return probe(reader, tokens).stacks[number].actions
    tokens = _after_start(tokens)
    *below, layer = reader.each_layer()[:number]
    x = reader.embedded(tokens)
    for lower in below:
        x, _ = lower(x, tokens.eq(PAD))
    assert isinstance(layer.self_attn, StackSelfAttention)
    stack = layer.self_attn.stack
    return stack.actions(layer.self_attn_layer_norm(x)).unflatten(2, (-1, *stack.action_shape)).transpose(1, 2)


@probe.register
def _probe_transformer_decoder(reader: TransformerDecoder, tokens: Tensor) -> Probe:
    return _probe_transformer(reader, _after_start(tokens), lead=1)


@probe.register
def _probe_transformer_encoder(reader: TransformerEncoder, tokens: Tensor) -> Probe:
    return _probe_transformer(reader, _with_end(tokens), lead=0)
