"""The paper's recurrent baselines: a one-layer LSTM on one-hot inputs, alone or driving a stack."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.base import DataShape, DecoderOnly, Encoded, Stepper
from cas_lstm_plugins.models.config import LanguageModelConfig, StackConfig, option
from cas_lstm_plugins.models.streaming import Memory, StreamDecoder, StreamState
from cas_lstm_plugins.nn.multilayer_rnn import MultilayerRNN, RunLayers
from cas_lstm_plugins.ops.backends import choose_backend
from cas_lstm_plugins.ops.linear import kernels_pay, stepwise_linear
from cas_lstm_plugins.ops.modes import is_eager
from cas_lstm_plugins.ops.precision import product_dtype, upcast
from cas_lstm_plugins.ops.stack import StackState, action_shape, guard
from cas_lstm_plugins.ops.stack.api import Stacks, empty_stacks
from cas_lstm_plugins.text.vocabularies.subwords import SPECIALS

if TYPE_CHECKING:
    from cas_lstm_plugins.ops.stack.stack_rnn import Scan

_VALUE_DIM = 5
_GATES = 4
_SHORTCUT_RANGE = 0.5  # of the logits that a symbol first gives the stack
_KEENNESS_STD = 1.5


@dataclass
class StackRNNConfig(LanguageModelConfig, StackConfig):
    """The options of `stack_rnn_lm`."""

    hidden_size: int = option(64, "LSTM units")
    carry_state: bool = option(False, "read text as one stream, in which the end of a line is a token like any other")
    symbols_only: bool = option(
        False, "the RNS-RNN: the nondeterministic stack holds no vectors, and its first push is never popped"
    )
    shortcut_gain: float = option(
        0.0, "let the stack see the symbol, and the logits the reading, times this; 0 is the paper's model"
    )
    phase_bias: float = option(
        0.0, "start the nondeterministic stack leaning, by this many nats, to runs that first push and then pop"
    )

    @staticmethod
    def budget_widths() -> tuple[str, ...]:
        return ("hidden_size",)

    def check(self) -> None:
        super().check()
        for flag, value in (("--shortcut-gain", self.shortcut_gain), ("--phase-bias", self.phase_bias)):
            if not 0 <= value <= 100:
                raise UserError(f"{flag} is {value}; it must be from 0 to 100.")
        if self.phase_bias and self.stack == "nondeterministic" and self.stack_states < 2:
            raise UserError("--phase-bias needs a state for each phase. Give --stack-states 2, or --phase-bias 0.")
        if self.symbols_only and self.stack == "nondeterministic" and (self.carry_state or self.stack_value_dim):
            raise UserError("The RNS-RNN has no --carry-state or --stack-value-dim. Use stack_rnn_lm_cfl or _stream.")
        if self.carry_state and self.stack != "none" and self.stack_bound() is None:
            raise UserError(f"A stack that is carried along a stream would grow for ever. Add {self.bound_flag()} 32.")


def _phase_log_weights(states: int, symbols: int, bias: float) -> Tensor:
    """[Q, G, 2QG + Q]. They favour pushes into the first state, pops into the last, and replacements into any between.

    Every other move, and any back to an earlier state, starts `bias` nats lower.
    """
    state = torch.arange(states)
    is_onward = state[:, None] <= state  # [from, to]
    is_first = state == 0
    is_last = state == states - 1
    push = torch.where(is_onward & is_first, 0.0, -bias).repeat_interleave(symbols, dim=1)
    replace = torch.where(is_onward & ~is_first & ~is_last, 0.0, -bias).repeat_interleave(symbols, dim=1)
    pop = torch.where(is_onward & is_last, 0.0, -bias) + math.log(symbols)  # one pop weighs as much as G pushes
    return torch.cat([push, replace, pop], dim=1)[:, None].expand(-1, symbols, -1)


def as_first_step(actions: Tensor) -> Tensor:
    """The RNS-RNN's first log-weights [..., Q, G, 2QG + Q]. It can only push, and what it pushes is the bottom."""
    states, symbols, _ = actions.shape[-3:]
    size = states * symbols
    return F.pad(actions[..., :size], (size, states), value=-torch.inf)  # pushes, in the place of the replacements


class StackRNNDecoder(StreamDecoder):
    """h_t = LSTM([symbol t; reading t - 1], h_{t-1}) gives the logits of symbol t + 1 and the stack's step t.

    With shortcuts, the stack's step also sees symbol t, and the logits also see reading t. Both are multiplied by a
    gain, so that under Adam their weights learn that many times faster than the LSTM's. The symbol is centred first:
    a fast change to the actions of all symbols alike would soon leave only pushes or only pops, and learning stalls.

    The states that it carries are float64 [B, N]: h, c, the last reading, and the saved stack.
    """

    excluded: Tensor
    mean_symbol: Tensor

    def __init__(self, config: StackRNNConfig, symbols: int) -> None:
        super().__init__()
        self.symbols = symbols
        self.config = config
        self.carries_state = config.carry_state
        self.symbols_only = config.symbols_only and config.stack == "nondeterministic"
        self.width = width = 1 if self.symbols_only else config.stack_value_dim or _VALUE_DIM
        hidden = config.hidden_size
        self.action_shape = action_shape(config.stack, config.stack_states, config.stack_symbols)
        self.reading_size = 0 if config.stack == "none" else self.action_shape[:-1].numel() * width
        inputs = symbols + self.reading_size
        self.lstm = MultilayerRNN(inputs, hidden, 1, cell="lstm", lam=0.0, residual=False, dropout=0.0)
        self._gain = 0.0 if config.stack == "none" else config.shortcut_gain
        self.output = nn.Linear(hidden + (self.reading_size if self._gain else 0), symbols)
        self._heads: list[nn.Linear] = []  # they give the stack's actions, and then any vector
        control_size = hidden + (symbols if self._gain else 0)
        if config.stack != "none":
            self.actions = nn.Linear(control_size, self.action_shape.numel())
            self._heads.append(self.actions)
        if config.stack != "none" and not self.symbols_only:
            self.values = nn.Linear(control_size, width)
            self._heads.append(self.values)
        has_bottom = config.stack == "nondeterministic" and not self.symbols_only
        self.bottom = nn.Parameter(torch.zeros(width)) if has_bottom else None
        self.register_buffer("excluded", config.excluded_logits(symbols), persistent=False)
        is_ordinary = torch.arange(symbols) >= SPECIALS
        self.register_buffer("mean_symbol", is_ordinary / is_ordinary.sum().clamp(min=1), persistent=False)
        self.register_buffer("temperature", torch.ones(()), persistent=config.carry_state)  # only streams tune it
        self._initialize()

    @torch.no_grad()
    def _initialize(self) -> None:
        config = self.config
        if config.init_range:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -config.init_range, config.init_range)
            for layer in (self.output, *(self._heads if config.stack == "superposition" else [])):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        if self._gain:  # at first the actions follow the symbol alone, and the reading adds no noise to the logits
            units = config.hidden_size
            self.actions.weight[:, :units] = 0
            self.output.weight[:, units:] = 0
            for layer in self._heads:
                layer.weight[:, units:].uniform_(-_SHORTCUT_RANGE / self._gain, _SHORTCUT_RANGE / self._gain)
        if config.phase_bias and config.stack == "nondeterministic":
            self._lean_to_phases()

    def _lean_to_phases(self) -> None:
        states, symbols, _ = self.action_shape
        self.actions.bias.add_(_phase_log_weights(states, symbols, self.config.phase_bias).flatten())
        if not self._gain:
            return
        # An input starts as keen to pop each stack symbol as to push it. Otherwise some seeds never pair the two.
        from_input = self.actions.weight[:, self.config.hidden_size :].unflatten(0, self.action_shape)
        keenness = torch.empty_like(from_input[0, :, 0]).normal_(std=_KEENNESS_STD / self._gain)  # [G, V]
        from_input[:, :, :symbols] += keenness  # by the symbol that is pushed into the first state
        from_input[:, :, -1] += keenness  # by the symbol that is popped into the last

    def with_shortcut(self, h: Tensor, shortcut: Tensor) -> Tensor:
        """[..., d], followed by the shortcut if the model has those."""
        return torch.cat([h, self._gain * shortcut], dim=-1) if self._gain else h

    def bottom_vector(self) -> Tensor | None:
        """[m], for a nondeterministic stack. With every vector the number 1, a reading is a distribution."""
        if self.symbols_only:
            return upcast(self.output.bias.new_ones(1))
        return None if self.bottom is None else upcast(self.bottom).sigmoid()

    def controls(self, h: Tensor, symbols: Tensor) -> Tensor:
        """Hidden states [B, k, d] and one-hot symbols [B, k, V] -> the logits of the actions and of any vector."""
        inputs = self.with_shortcut(h, symbols - self.mean_symbol).to(self.actions.weight.dtype)
        return upcast(torch.cat([head(inputs) for head in self._heads], dim=-1))

    def stack_inputs(self, controls: Tensor, from_start: bool) -> tuple[Tensor, Tensor]:
        """The `controls` [B, k, ...] of k steps -> their actions' logits [B, k, ...] and their vectors [B, k, m]."""
        actions = controls[..., : self.action_shape.numel()].unflatten(2, self.action_shape)
        if not self.symbols_only:
            return actions, controls[..., self.action_shape.numel() :].sigmoid()
        if from_start:
            actions = torch.cat([as_first_step(actions[:, :1]), actions[:, 1:]], dim=1)
        return actions, torch.ones_like(controls[..., :1])

    def normalised(self, actions: Tensor) -> Tensor:
        """Logits as the stack takes them."""
        return actions.softmax(-1) if self.config.stack == "superposition" else actions

    @property
    def bound(self) -> int | None:
        """The stack's window or depth."""
        return self.config.stack_bound()

    def one_hot(self, tokens: Tensor) -> Tensor:
        """[...] -> [..., V]. `F.one_hot` would wait for a GPU."""
        return upcast((tokens[..., None] == torch.arange(self.symbols, device=tokens.device)).to(self.output.weight))

    def _first_state(self, batch: int, run_lstm: RunLayers | None, memory: Memory | None = None) -> "_DecoderState":
        return _DecoderState(self, run_lstm, batch, self._saved(batch, memory))

    def _saved(self, batch: int, memory: Memory | None = None) -> Tensor | None:
        return (memory or self.new_line(batch)).states if self.carries_state else None

    def forward(self, tokens: Tensor, source: Encoded | None = None, memory: Memory | None = None) -> Tensor:
        """tokens [B, n] -> hidden states [B, n, d]. Any shortcut follows the d units.

        As in the paper, the start symbol is not read, unless the model carries its state.
        """
        if memory is None and not self.carries_state and (scan := self._scan(tokens[:, 1:])):
            return self.with_shortcut(scan.hidden, scan.readings)
        batch, steps = tokens.shape
        if self.config.stack == "none":
            state = self._first_state(batch, None, memory)
            hidden = state.read_all(tokens)
        else:
            state = self._first_state(batch, self.lstm.stepper(steps, batch), memory)
            hidden = torch.stack([state.step(column) for column in tokens.unbind(1)], dim=1)
        if memory is not None:
            memory.states = state.save()
        return hidden

    def start_output(self, log_frequencies: Tensor) -> None:
        self.output.bias.copy_(log_frequencies)

    def stepper(self, rows: int) -> Stepper:
        packed = _PackedWeights(
            run_lstm=self.lstm.decoding_stepper(rows, skipped=self.symbols),
            gates_by_symbol=self.lstm.weights()[0].input[: self.symbols],
            fused=kernels_pay(self.output.weight),
        )
        if self.config.stack != "none":
            from_hidden, bias, by_symbol = self._control_weights()
            control = stepwise_linear(from_hidden.t(), bias, steps=1, rows=rows)
            packed = packed._replace(control=control, control_by_symbol=by_symbol)
        output = stepwise_linear(self.output.weight, self.output.bias + self.excluded, steps=1, rows=rows)
        return Stepper(
            start=lambda batch, source: _DecodingState(self, packed, batch, self._saved(batch)),
            logits=lambda features: output(features) * self.temperature,
        )

    def _control_weights(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """For `controls`: the weights on h [d, ...], the bias, and any shortcut's term [V, ...]."""
        units = self.config.hidden_size
        control = torch.cat([head.weight for head in self._heads]).t()
        bias = torch.cat([head.bias for head in self._heads])
        if not self._gain:
            return control, bias, None
        centred = control[units:] - self.mean_symbol @ control[units:]
        return control[:units], bias, self._gain * centred

    def _can_fuse(self, tokens: Tensor) -> bool:
        if self.config.stack == "none" or self.bound is not None or tokens.device.type != "cpu" or not is_eager():
            return False
        # The fused loop calls no modules, so whoever watches them would see nothing.
        is_watched = self.lstm.observer or any(head._forward_hooks for head in self._heads)
        is_wide = product_dtype(self.actions.weight) in (torch.float32, torch.float64)
        has_numba = choose_backend(self.lstm.backend, tokens.device) == "numba"
        return has_numba and is_wide and not is_watched and tokens.numel() > 0

    def _scan(self, tokens: Tensor) -> "Scan | None":
        """`_DecoderState`'s steps for tokens [B, n] as one fused loop, or None if that cannot give their result."""
        if not self._can_fuse(tokens):
            return None
        from cas_lstm_plugins.ops.stack import stack_rnn

        [lstm] = self.lstm.weights()
        from_symbol, from_reading = lstm.input.split([self.symbols, self.reading_size])
        control, bias, control_by_symbol = self._control_weights()
        control_inputs = bias.expand(*tokens.shape, -1)
        if control_by_symbol is not None:
            control_inputs = control_inputs + F.embedding(tokens, control_by_symbol)
        gate_inputs = F.embedding(tokens, from_symbol) + lstm.bias
        bottom = self.bottom_vector()
        weights = stack_rnn.ControllerWeights(
            recurrent=torch.cat([from_reading, lstm.hidden]),
            control=control,
            bottom=bias.new_zeros(self.width) if bottom is None else bottom,
        )
        return stack_rnn.scan(gate_inputs, control_inputs, weights, self.action_shape)

    def logits_at(self, features: Tensor, temperature: float | Tensor) -> Tensor:
        return self.output(features.to(self.output.weight.dtype)) * temperature + self.excluded

    @torch.no_grad()
    def zero_states(self, batch: int) -> Tensor:
        # The size of a saved stack depends on the back end, so one step finds it out. Its range does not matter.
        memory = Memory()
        with guard.deferred_range_checks():
            self(self.temperature.new_zeros(1, 1, dtype=torch.int64), memory=memory)
        assert memory.states is not None
        return memory.states.new_zeros(batch, memory.states.size(1))

    def with_empty_stack(self, states: Tensor) -> Tensor:
        return F.pad(states, (0, self.zero_states(1).size(1) - states.size(1)))

    def values_per_token(self) -> int:
        column = (self.bound or 0) * self.action_shape[:-1].numel() ** 2
        return 2 * self.symbols + _GATES * self.config.hidden_size + column

    def scale_dropout(self, factor: float) -> None:
        raise UserError("A stack_rnn_lm has no dropout. Leave out --mc-dropout.")


class _DecoderState(StreamState):
    """The LSTM's state, the stack, and its last reading. Training goes through here too, unless it can be fused."""

    def __init__(self, decoder: StackRNNDecoder, run_lstm: RunLayers | None, batch: int, saved: Tensor | None) -> None:
        self._decoder = decoder
        self._run_lstm = run_lstm  # `read_all` needs none
        self._skips_next = not decoder.carries_state  # the start symbol
        self._is_at_start = True
        h = c = upcast(decoder.output.weight.new_zeros(batch, decoder.config.hidden_size))
        bottom = decoder.bottom_vector()
        bottom = None if bottom is None else bottom.expand(batch, -1)
        reading = h[:, :0] if bottom is None else bottom
        reading = F.pad(reading, (0, decoder.reading_size - reading.size(1)))
        saved_stack = None
        if saved is not None:
            sizes = [h.size(1), c.size(1), reading.size(1)]
            saved_stack = saved[:, sum(sizes) :]
            h, c, last_reading = (part.to(h.dtype).contiguous() for part in saved[:, : sum(sizes)].split(sizes, 1))
            is_under_way = (saved_stack[:, :1] == 1).any(1, keepdim=True)
            reading = torch.where(is_under_way, last_reading, reading)
        self._bottom = bottom
        self._lstm = h, c
        self._reading = reading  # [N, readings * m]; no columns if there is no stack
        has_stack = decoder.config.stack != "none"
        self._stack = StackState(bottom, bound=decoder.bound, saved=saved_stack) if has_stack else None

    def step(self, tokens: Tensor) -> Tensor:
        if self._skips_next:
            self._skips_next = False
        else:
            self._read(tokens)
        return self._decoder.with_shortcut(self._lstm[0], self._reading)

    def _read(self, tokens: Tensor) -> None:
        assert self._run_lstm is not None
        decoder = self._decoder
        symbols = decoder.one_hot(tokens)
        h, [self._lstm] = self._run_lstm(torch.cat([symbols, self._reading], dim=1), [self._lstm])
        if self._stack is None:
            return
        self._step_stack(self._stack, decoder.controls(h[:, None], symbols[:, None]))

    def _step_stack(self, stacks: Stacks, controls: Tensor) -> None:
        """One step, from its controls [N, 1, ...]."""
        actions, values = self._decoder.stack_inputs(controls, from_start=self._is_at_start)
        self._is_at_start = False
        self._reading = stacks.step(self._decoder.normalised(actions[:, 0]), values[:, 0]).flatten(1)

    def read_all(self, tokens: Tensor) -> Tensor:
        """Every `step` for tokens [B, n] as one scan, which is possible only with no stack."""
        batch = len(tokens)
        hidden = self._lstm[0][:0]
        if self._skips_next:
            hidden = self.step(tokens[:, 0])
            tokens = tokens[:, 1:]
        if steps := tokens.size(1):
            symbols = self._decoder.one_hot(tokens.t().flatten())
            output, [(h, c)] = self._decoder.lstm(symbols, [self._lstm], [batch] * steps)
            self._lstm = h[-batch:], c[-batch:]
            hidden = torch.cat([hidden, output])
        return hidden.unflatten(0, (-1, batch)).transpose(0, 1)

    def recurrent_states(self) -> Tensor:
        return torch.cat(self._lstm, dim=1).double()

    def save(self) -> Tensor:
        """The states [N, ...] as `Memory` holds them."""
        parts = [*self._lstm, self._reading, *([] if self._stack is None else [self._stack.save()])]
        return torch.cat([part.detach().double() for part in parts], dim=1)

    def reorder(self, rows: Tensor) -> None:
        h, c = self._lstm
        self._lstm = h[rows], c[rows]
        self._reading = self._reading[rows]
        if self._stack is not None:
            self._stack.reorder(rows)


class _PackedWeights(NamedTuple):
    """What a `_DecodingState` multiplies by. A product with a one-hot symbol is a row of a table."""

    run_lstm: RunLayers
    gates_by_symbol: Tensor  # [V, 4d]
    fused: bool  # whether the stack's step is one kernel
    control: Callable[[Tensor], Tensor] | None = None  # h -> the actions and then the values; None with no stack
    control_by_symbol: Tensor | None = None


class _DecodingState(_DecoderState):
    """The same steps with no gradient, for lines that start with an empty stack."""

    def __init__(self, decoder: StackRNNDecoder, packed: _PackedWeights, batch: int, saved: Tensor | None) -> None:
        super().__init__(decoder, None, batch, saved)
        self._packed = packed
        if packed.control is not None:
            shape, width = decoder.action_shape, decoder.width
            self._stacks = empty_stacks(
                batch, shape, width, self._bottom, decoder.bound, backend="auto", fused=packed.fused
            )
        self._stack = None

    def _read(self, tokens: Tensor) -> None:
        packed = self._packed
        known = packed.gates_by_symbol.detach().index_select(0, tokens)
        h, [self._lstm] = packed.run_lstm(self._reading, [self._lstm], known)
        if packed.control is None:
            return
        control = packed.control(h)
        if packed.control_by_symbol is not None:
            control += packed.control_by_symbol.index_select(0, tokens)
        self._step_stack(self._stacks, control[:, None])

    def reorder(self, rows: Tensor) -> None:
        super().reorder(rows)
        if self._packed.control is not None:
            self._stacks.reorder(rows)


class StackRNN(DecoderOnly):
    """The model `stack_rnn_lm`: an LSTM language model with a stack."""

    config_type = StackRNNConfig

    def __init__(self, config: StackRNNConfig, data: DataShape) -> None:
        super().__init__()
        self.config = config
        self.decoder = StackRNNDecoder(config, data.symbols)
