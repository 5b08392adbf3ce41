"""The paper's recurrent baselines: a one-layer LSTM on one-hot inputs, alone or driving a stack."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from fairseq.models import FairseqLanguageModel, register_model
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.budget import fit_to_budget
from cas_lstm_plugins.models.options import option
from cas_lstm_plugins.models.shared_options import LanguageModelConfig
from cas_lstm_plugins.models.stack_options import StackConfig
from cas_lstm_plugins.models.streaming import Memory, StreamDecoder
from cas_lstm_plugins.nn.multilayer_rnn import MultilayerRNN
from cas_lstm_plugins.ops.backends import choose_backend
from cas_lstm_plugins.ops.modes import is_eager
from cas_lstm_plugins.ops.precision import product_dtype, upcast
from cas_lstm_plugins.ops.recurrent import State
from cas_lstm_plugins.ops.stack import StackState, action_shape, guard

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
        if self.carry_state and self.stack != "none" and self.stack_bound() is None:
            raise UserError(f"A stack that is carried along a stream would grow for ever. Add {self.bound_flag()} 32.")


@dataclass
class _Progress:
    lstm: State
    reading: Tensor  # [B, S * m]; no columns if there is no stack
    stack: StackState | None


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


class StackRNNDecoder(StreamDecoder):
    """h_t = LSTM([symbol t; reading t - 1], h_{t-1}) gives the logits of symbol t + 1 and the stack's step t.

    With shortcuts, the stack's step also sees symbol t, and the logits also see reading t. Both are multiplied by a
    gain, so that under Adam their weights learn that many times faster than the LSTM's. The symbol is centred first:
    a fast change to the actions of all symbols alike would soon leave only pushes or only pops, and learning stalls.

    The states that it carries are float64 [B, N]: h, c, the last reading, and the saved stack.
    """

    mean_symbol: Tensor

    def __init__(self, config: StackRNNConfig, dictionary: Any) -> None:
        super().__init__(dictionary)
        self.config = config
        self.carries_state = config.carry_state
        width = config.stack_value_dim or _VALUE_DIM
        hidden = config.hidden_size
        self.action_shape = action_shape(config.stack, config.stack_states, config.stack_symbols)
        self._reading_size = 0 if config.stack == "none" else self.action_shape[:-1].numel() * width
        inputs = len(dictionary) + self._reading_size
        self.lstm = MultilayerRNN(inputs, hidden, 1, cell="lstm", lam=0.0, residual=False, dropout=0.0)
        self._gain = 0.0 if config.stack == "none" else config.shortcut_gain
        self.output = nn.Linear(hidden + (self._reading_size if self._gain else 0), len(dictionary))
        if config.stack != "none":
            control_size = hidden + (len(dictionary) if self._gain else 0)
            self.actions = nn.Linear(control_size, self.action_shape.numel())
            self.values = nn.Linear(control_size, width)
        self.bottom = nn.Parameter(torch.zeros(width)) if config.stack == "nondeterministic" else None
        self.register_buffer("excluded", config.excluded_logits(dictionary), persistent=False)
        is_ordinary = torch.arange(len(dictionary)) >= dictionary.nspecial
        self.register_buffer("mean_symbol", is_ordinary / is_ordinary.sum().clamp(min=1), persistent=False)
        self.register_buffer("temperature", torch.ones(()), persistent=config.carry_state)  # only streams tune it
        self._initialize()

    @torch.no_grad()
    def _initialize(self) -> None:
        config = self.config
        if config.init_range:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -config.init_range, config.init_range)
            for layer in (self.output, *([self.actions, self.values] if config.stack == "superposition" else [])):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        if self._gain:  # at first the actions follow the symbol alone, and the reading adds no noise to the logits
            units = config.hidden_size
            self.actions.weight[:, :units] = 0
            self.output.weight[:, units:] = 0
            for layer in (self.actions, self.values):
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

    def _with_shortcut(self, h: Tensor, shortcut: Tensor) -> Tensor:
        return torch.cat([h, self._gain * shortcut], dim=-1) if self._gain else h

    def control_input(self, h: Tensor, symbols: Tensor) -> Tensor:
        """Hidden states [..., d] and one-hot symbols [..., V] -> what the stack's actions and values are made from."""
        return self._with_shortcut(h, symbols - self.mean_symbol)

    @property
    def bound(self) -> int | None:
        """The stack's window or depth."""
        return self.config.stack_bound()

    def extract_features(
        self, prev_output_tokens: Tensor, incremental_state: Any = None, memory: Memory | None = None, **unused: Any
    ) -> tuple[Tensor, None]:
        """tokens [B, n] -> hidden states [B, n, d], or only the last when decoding. Any shortcut follows the d units.

        As in the paper, the start symbol is not read, unless the model carries its state.
        """
        keeps_state = incremental_state is not None or memory is not None or self.carries_state
        if not keeps_state and (scan := self._scan(prev_output_tokens[:, 1:])):
            return self._with_shortcut(scan.hidden, scan.readings), None
        progress = self.get_incremental_state(incremental_state, "progress")
        if progress is not None:
            hidden = self._read(prev_output_tokens[:, -1:], progress)
        elif self.carries_state:
            progress = self._start(len(prev_output_tokens), (memory or self.new_line(len(prev_output_tokens))).states)
            hidden = self._read(prev_output_tokens, progress)
        else:
            progress = self._start(len(prev_output_tokens), None)
            first = self._with_shortcut(progress.lstm[0], progress.reading)
            hidden = [first[:, None], *self._read(prev_output_tokens[:, 1:], progress)]
        self.set_incremental_state(incremental_state, "progress", progress)
        if memory is not None:
            stack = [] if progress.stack is None else [progress.stack.save()]
            parts = [*progress.lstm, progress.reading, *stack]
            memory.states = torch.cat([part.detach().double() for part in parts], dim=1)
        return torch.cat(hidden, dim=1) if incremental_state is None else hidden[-1][:, -1:], None

    def _can_fuse(self, tokens: Tensor) -> bool:
        if self.config.stack == "none" or self.bound is not None or tokens.device.type != "cpu" or not is_eager():
            return False
        # The fused loop calls no modules, so whoever watches them would see nothing.
        is_watched = self.lstm.observer or self.actions._forward_hooks or self.values._forward_hooks
        is_wide = product_dtype(self.actions.weight) in (torch.float32, torch.float64)
        has_numba = choose_backend(self.lstm.backend, tokens.device) == "numba"
        return has_numba and is_wide and not is_watched and tokens.numel() > 0

    def _scan(self, tokens: Tensor) -> "Scan | None":
        """`_start` and `_read` for tokens [B, n] as one fused loop, or None if that cannot give their result."""
        if not self._can_fuse(tokens):
            return None
        from cas_lstm_plugins.ops.stack import stack_rnn

        [lstm] = self.lstm.weights()
        from_symbol, from_reading = lstm.input.split([len(self.dictionary), self._reading_size])
        units = self.config.hidden_size
        control = torch.cat([self.actions.weight, self.values.weight]).t()
        control_inputs = torch.cat([self.actions.bias, self.values.bias]).expand(*tokens.shape, -1)
        if self._gain:
            centred = control[units:] - self.mean_symbol @ control[units:]
            control_inputs = control_inputs + F.embedding(tokens, self._gain * centred)
        gate_inputs = F.embedding(tokens, from_symbol) + lstm.bias
        weights = stack_rnn.ControllerWeights(
            recurrent=torch.cat([from_reading, lstm.hidden]),
            control=control[:units],
            bottom=torch.zeros_like(self.values.bias) if self.bottom is None else self.bottom.sigmoid(),
        )
        return stack_rnn.scan(gate_inputs, control_inputs, weights, self.action_shape)

    def _start(self, batch: int, states: Tensor | None) -> _Progress:
        h = c = upcast(self.output.weight.new_zeros(batch, self.config.hidden_size))
        bottom = None if self.bottom is None else upcast(self.bottom).sigmoid().expand(batch, -1)
        reading = h[:, :0] if bottom is None else bottom
        reading = F.pad(reading, (0, self._reading_size - reading.size(1)))
        saved_stack = None
        if states is not None:
            sizes = [h.size(1), c.size(1), reading.size(1)]
            saved_stack = states[:, sum(sizes) :]
            h, c, last_reading = (part.to(h.dtype).contiguous() for part in states[:, : sum(sizes)].split(sizes, 1))
            is_under_way = (saved_stack[:, :1] == 1).any(1, keepdim=True)
            reading = torch.where(is_under_way, last_reading, reading)
        stack = None if self.config.stack == "none" else StackState(bottom, bound=self.bound, saved=saved_stack)
        return _Progress((h, c), reading, stack)

    def _read(self, tokens: Tensor, progress: _Progress) -> list[Tensor]:
        """Advance `progress` over tokens [B, k], and return the hidden states in pieces [B, ..., units]."""
        batch, steps = tokens.shape
        if not steps:
            return []
        vocabulary = torch.arange(len(self.dictionary), device=tokens.device)
        symbols = (tokens.t().contiguous()[..., None] == vocabulary).to(progress.reading.dtype)
        if progress.stack is None:
            output, [(h, c)] = self.lstm(symbols.flatten(0, 1), [progress.lstm], [batch] * steps)
            progress.lstm = h[-batch:], c[-batch:]
            return [output.unflatten(0, (steps, batch)).transpose(0, 1)]
        step = self.lstm.stepper(steps, batch)
        hidden = []
        for symbol in symbols:
            h, [progress.lstm] = step(torch.cat([symbol, progress.reading], dim=1), [progress.lstm])
            control = self.control_input(h, symbol)[:, None].to(self.actions.weight.dtype)
            actions = upcast(self.actions(control)).unflatten(2, self.action_shape)
            if self.bottom is None:
                actions = actions.softmax(2)
            readings, _ = progress.stack.advance(actions, upcast(self.values(control)).sigmoid())
            progress.reading = readings.flatten(1)
            hidden.append(self._with_shortcut(h, progress.reading)[:, None])
        return hidden

    def logits(self, features: Tensor, temperature: float | Tensor) -> Tensor:
        return self.output(features.to(self.output.weight.dtype)) * temperature + self.excluded

    @torch.no_grad()
    def zero_states(self, batch: int) -> Tensor:
        # The size of a saved stack depends on the back end, so one step finds it out. Its range does not matter.
        memory = Memory()
        with guard.deferred_range_checks():
            self.extract_features(self.temperature.new_zeros(1, 1, dtype=torch.int64), memory=memory)
        assert memory.states is not None
        return memory.states.new_zeros(batch, memory.states.size(1))

    def without_stack(self, states: Tensor) -> Tensor:
        h_and_c = states[:, : 2 * self.config.hidden_size]
        return F.pad(h_and_c, (0, states.size(1) - h_and_c.size(1)))

    def values_per_token(self) -> int:
        column = (self.bound or 0) * self.action_shape[:-1].numel() ** 2
        return 2 * len(self.dictionary) + _GATES * self.config.hidden_size + column

    def scale_dropout(self, factor: float) -> None:
        raise UserError("A stack_rnn_lm has no dropout. Leave out --mc-dropout.")

    def reorder_incremental_state(self, incremental_state: Any, new_order: Tensor) -> None:
        if progress := self.get_incremental_state(incremental_state, "progress"):
            h, c = progress.lstm
            progress.lstm = h[new_order], c[new_order]
            progress.reading = progress.reading[new_order]
            if progress.stack:
                progress.stack.reorder(new_order)

    def max_positions(self) -> int:
        return self.config.length_limit


@register_model("stack_rnn_lm", dataclass=StackRNNConfig)
class StackRNNLanguageModel(FairseqLanguageModel):
    """An LSTM language model with a stack."""

    replayable = True

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "StackRNNLanguageModel":
        config = fit_to_budget(StackRNNConfig.checked(cfg), cls, task)
        return cls(StackRNNDecoder(config, task.target_dictionary))
