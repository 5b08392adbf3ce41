"""Stacked recurrent layers behind the interface of `torch.nn.LSTM`, and the conversion of a trained one."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.nn.layer import RecurrentLayer, RoundWeights
from cas_lstm_plugins.nn.multilayer_rnn import MultilayerRNN, check_probability
from cas_lstm_plugins.ops.packing import DenseLayout, PackedLayout
from cas_lstm_plugins.ops.precision import under_autocast
from cas_lstm_plugins.ops.recurrent import State

Module = TypeVar("Module", bound="StackedLSTM")


class StackedLSTM(nn.Module):
    """What `CASLSTM` and `MogrifierLSTM` share: a `MultilayerRNN` for each direction, which takes the `options`."""

    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        if proj_size != 0:
            raise UserError(
                f"proj_size is {proj_size}, but {type(self).__name__} has no projection inside its layers. "
                "Use proj_size=0, and put a torch.nn.Linear after it for a narrower output."
            )
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.bidirectional = bidirectional
        self.directions = nn.ModuleList(
            MultilayerRNN(input_size, hidden_size, num_layers, dropout=dropout, bias=bias, **options)
            for _ in range(2 if bidirectional else 1)
        )

    @property
    def dropout(self) -> float:
        """The rate of dropout between layers. A new value takes effect at the next call."""
        return self._rnns()[0].dropout

    @dropout.setter
    def dropout(self, rate: float) -> None:
        check_probability("dropout", rate)
        for rnn in self._rnns():
            rnn.dropout = rate

    def reset_parameters(self) -> None:
        """Draw all parameters afresh."""
        for module in self.modules():
            if isinstance(module, RecurrentLayer | RoundWeights):
                module.reset_parameters()

    def flatten_parameters(self) -> None:
        """Do nothing. Code written for `torch.nn.LSTM` calls this."""

    def forward(self, input: Tensor | PackedSequence, hx: State | None = None) -> tuple[Any, State]:
        """Run all layers over a batch of sequences.

        Shapes: T steps, B sequences, m = `input_size`, d = `hidden_size`, L layers and D directions.

        Args:
            input: [T, B, m], or [B, T, m] with `batch_first`; [T, m] for one sequence; or a `PackedSequence`.
            hx: the initial states (h_0, c_0), each [L * D, B, d], or [L * D, d] for one sequence. Zeros by default.

        Returns:
            The top layer's output, laid out like `input` with D * d features, and the states (h_n, c_n) after each
            sequence's last step, shaped like `hx`.
        """
        if torch.jit.is_tracing() and isinstance(input, tuple):  # the tracer may make a plain tuple of it
            raise UserError(
                "torch.jit.trace would fix the number of sequences in a PackedSequence. Trace with a padded tensor."
            )
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        if input.dim() == 2:
            return self._forward_unbatched(input, hx)
        if input.dim() != 3:
            raise UserError(f"The input has shape {tuple(input.shape)}; give 2 or 3 dimensions, none of them empty.")
        x = input.transpose(0, 1) if self.batch_first else input
        self._check(input, hx, batch_shape=(x.size(1),))
        output, final = self._run_dense(x, hx)
        return output.transpose(0, 1) if self.batch_first else output, final

    def _forward_unbatched(self, x: Tensor, hx: State | None) -> tuple[Tensor, State]:
        self._check(x, hx, batch_shape=())
        output, (h_n, c_n) = self._run_dense(x.unsqueeze(1), hx)
        return output.squeeze(1), (h_n.squeeze(1), c_n.squeeze(1))

    def _forward_packed(self, packed: PackedSequence, hx: State | None) -> tuple[PackedSequence, State]:
        layout = PackedLayout(packed.batch_sizes, packed.data.device)
        self._check(packed.data, hx, batch_shape=(layout.batch,))
        if hx is not None:
            hx = _reorder(hx, packed.sorted_indices)
        rows, final = self._run(packed.data, layout, hx)
        output = PackedSequence(rows, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices)
        return output, _reorder(final, packed.unsorted_indices)

    def _run_dense(self, x: Tensor, hx: State | None) -> tuple[Tensor, State]:
        layout = DenseLayout(steps=x.size(0), batch=x.size(1))
        rows, final = self._run(layout.to_rows(x), layout, hx)
        return layout.to_steps(rows), final

    def _run(self, x: Tensor, layout: DenseLayout | PackedLayout, hx: State | None) -> tuple[Tensor, State]:
        """Rows x [N, m] -> the output's rows [N, D * d] and the final states."""
        directions = len(self.directions)
        shape = (self.num_layers * directions, layout.batch, self.hidden_size)
        h_0, c_0 = (x.new_zeros(shape),) * 2 if hx is None else hx
        # As in torch.nn.LSTM, the states are ordered by layer and then by direction.
        initial = list(zip(h_0.reshape(shape).unbind(), c_0.reshape(shape).unbind(), strict=True))
        output, states = self.directions[0](x, initial[::directions], layout.batch_sizes)
        if self.bidirectional:
            reverse_output, reverse_states = self.directions[1](layout.reverse(x), initial[1::2], layout.batch_sizes)
            output = torch.cat([output, layout.reverse(reverse_output)], dim=1)
            states = [state for pair in zip(states, reverse_states, strict=True) for state in pair]
        h_n = torch.stack([layout.last(h) for h, _ in states])
        c_n = torch.stack([layout.last(c) for _, c in states])
        return output.to(x.dtype), (h_n.to(x.dtype), c_n.to(x.dtype))

    def _check(self, x: Tensor, hx: State | None, batch_shape: tuple[int, ...]) -> None:
        if torch.jit.is_tracing():  # a trace keeps no checks, and warns about each one
            return
        if x.numel() == 0:
            raise UserError(f"The input has shape {tuple(x.shape)}; give 2 or 3 dimensions, none of them empty.")
        if x.size(-1) != self.input_size:
            raise UserError(f"The input has {x.size(-1)} features, but input_size is {self.input_size}.")
        shape = (self.num_layers * len(self.directions), *batch_shape, self.hidden_size)
        if hx is not None and [part.shape for part in hx] != [shape, shape]:
            raise UserError(f"hx must be a pair (h_0, c_0), each {shape}, not {[tuple(part.shape) for part in hx]}.")
        weight = next(self.parameters(), x)
        for tensor in (x, *(hx or ())):
            if tensor.device != weight.device or (tensor.dtype != weight.dtype and not under_autocast(x)):
                raise UserError(
                    f"An input is {tensor.dtype} on {tensor.device}, but the weights are {weight.dtype} on "
                    f"{weight.device}. Convert one of them with .to()."
                )

    def _rnns(self) -> list[MultilayerRNN]:
        return [rnn for rnn in self.directions if isinstance(rnn, MultilayerRNN)]


def _reorder(state: State, order: Tensor | None) -> State:
    if order is None:
        return state
    return state[0].index_select(1, order), state[1].index_select(1, order)


def convert_lstm(lstm: nn.LSTM, module_class: type[Module], **options: Any) -> Module:
    """A `module_class` that computes the same function as `lstm`, and shares no memory with it.

    `options` go to the constructor, and must leave the new gates a way to start with no effect.
    """
    _check_convertible(lstm)
    module = module_class(
        input_size=lstm.input_size,
        hidden_size=lstm.hidden_size,
        num_layers=lstm.num_layers,
        bias=lstm.bias,
        batch_first=lstm.batch_first,
        dropout=lstm.dropout,
        bidirectional=lstm.bidirectional,
        lam="scaled",
        device=lstm.weight_ih_l0.device,
        dtype=lstm.weight_ih_l0.dtype,
        **options,
    )
    for rnn, direction in zip(module.directions, ("", "_reverse"), strict=False):
        for index, layer in enumerate(rnn.get_submodule("layers").children()):
            assert isinstance(layer, RecurrentLayer)
            _copy_gates(lstm, f"_l{index}{direction}", layer)
    for part in module.modules():
        if isinstance(part, RoundWeights):
            part.make_neutral()
    return module.train(lstm.training)


def _check_convertible(lstm: nn.LSTM) -> None:
    if not isinstance(lstm, nn.LSTM):
        kind = type(lstm)
        raise UserError(f"from_lstm takes a torch.nn.LSTM, not a {kind.__module__}.{kind.__qualname__}.")
    if lstm.proj_size:
        raise UserError(
            f"The LSTM has proj_size={lstm.proj_size}, and these cells have no projection inside their layers. "
            "Only an LSTM with proj_size=0 can be converted."
        )
    if lstm.bidirectional and lstm.num_layers > 1:
        raise UserError(
            f"The LSTM is bidirectional with {lstm.num_layers} layers, so its upper layers read both directions; here "
            "each reads only its own. Split it into bidirectional LSTMs of one layer, and convert each of them."
        )


@torch.no_grad()
def _copy_gates(lstm: nn.LSTM, suffix: str, layer: RecurrentLayer) -> None:
    """Fill the four gates that an LSTM has, from its parameters whose names end in `suffix`."""
    columns = slice(4 * lstm.hidden_size)
    layer.input_weight[:, columns] = getattr(lstm, f"weight_ih{suffix}").t()
    layer.hidden_weight[:, columns] = getattr(lstm, f"weight_hh{suffix}").t()
    if layer.bias is not None:
        layer.bias[columns] = getattr(lstm, f"bias_ih{suffix}") + getattr(lstm, f"bias_hh{suffix}")
