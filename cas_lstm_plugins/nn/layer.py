"""The parameters of one LSTM or cell-aware layer and of its Mogrifier rounds, and their initial values."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.ops.recurrent import VARIANTS, LayerWeights, Round

LAMBDA_NAMES = ("trainable", "none", "peephole")  # the paper's variants


def truncated_normal(tensor: Tensor, std: float) -> None:
    """Fill with a normal that is cut at twice `std`."""
    nn.init.trunc_normal_(tensor, std=std, a=-2 * std, b=2 * std)


@dataclass(frozen=True)
class Mogrification:
    """The Mogrifier's options for one layer, as `MogrifierLSTM` describes them."""

    rounds: int = 0
    rank: int = 0  # 0 for whole matrices
    variant: str = "zigzag"
    capped: bool = False

    def __post_init__(self) -> None:
        if self.rounds < 0:
            raise UserError(f"rounds is {self.rounds}; it must be at least 0.")
        if self.variant not in VARIANTS:
            raise unknown_choice("variant", self.variant, VARIANTS)

    @property
    def has_biases(self) -> bool:
        return self.variant != "mlstm"

    def sizes(self, input_size: int, hidden_size: int) -> list[tuple[int, ...]]:
        """Each round's (in, out), or (in, rank, out) if its matrix is a product."""
        if self.variant == "mlstm":
            return [(hidden_size, hidden_size), (input_size, hidden_size)]
        inner = (self.rank,) if self.rank else ()
        h_gates_x = (hidden_size, *inner, input_size)
        x_gates_h = (input_size, *inner, hidden_size)
        return [x_gates_h if index % 2 else h_gates_x for index in range(self.rounds)]


NO_ROUNDS = Mogrification()


class RoundWeights(nn.Module):
    """The affine map of one round, for `sizes` from `Mogrification.sizes`."""

    def __init__(self, sizes: Sequence[int], bias: bool, **factory: Any) -> None:
        super().__init__()
        self.matrices = nn.ParameterList(torch.empty(shape, **factory) for shape in itertools.pairwise(sizes))
        self.bias = nn.Parameter(torch.empty(sizes[-1], **factory)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the paper's starting weights."""
        fan_in, rank = self.matrices[0].shape
        std = (fan_in * rank) ** -0.25 if len(self.matrices) > 1 else (1.3 / fan_in) ** 0.5
        for matrix in self.matrices:
            truncated_normal(matrix, std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @torch.no_grad()
    def make_neutral(self) -> None:
        """Make freshly drawn weights map everything to zero, so that the round multiplies by 2 sigmoid(0) = 1.

        In a product, each inner unit loses either its incoming or its outgoing weights. Those that it keeps give the
        others a gradient, so both matrices learn from the first update on.
        """
        if len(self.matrices) == 1:
            self.matrices[0].zero_()
            return
        first, second = self.matrices
        half = first.size(1) // 2
        first[:, :half] = 0
        second[half:] = 0

    def weights(self) -> Round:
        """The parameters in the form that the operators take."""
        last = self.matrices[-1]
        bias = last.new_zeros(last.size(1)) if self.bias is None else self.bias
        return Round(matrices=tuple(self.matrices), bias=bias)


def check_lambda(lam: float | str, names: Sequence[str] = LAMBDA_NAMES) -> float | str:
    """A constant in [0, 1], given as a number or as text, or one of `names`."""
    if lam in names:
        return lam
    try:
        if 0 <= float(lam) <= 1:
            return float(lam)
    except (TypeError, ValueError):
        pass
    raise UserError(f"Lambda is {lam!r}. Give a number from 0 to 1, or one of: {', '.join(names)}.")


class RecurrentLayer(nn.Module):
    """The parameters of one layer. The columns of its weights [in, out] and bias are the gates i, f, u, o and then g.

    Args:
        input_size, hidden_size: m and d.
        lam: None for a plain LSTM layer, which has no g. Otherwise the cell-aware variant, as for `CASLSTM`.
        upper: whether the layer reads another layer.
        bias: whether the gates and rounds have biases.
        mogrification: the Mogrifier's options.
        init: the paper whose starting weights the gates get, "cas" or "mogrifier".
        factory: the parameters' `device` and `dtype`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        lam: float | str | None,
        upper: bool,
        bias: bool,
        mogrification: Mogrification = NO_ROUNDS,
        init: str = "cas",
        **factory: Any,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.lam = lam
        self.upper = upper
        self.mogrification = mogrification
        self.init = init
        width = (4 if lam is None else 5) * hidden_size

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, **factory))

        self.input_weight = parameter(input_size, width)
        self.hidden_weight = parameter(hidden_size, 4 * hidden_size if lam == "peephole" else width)
        self.bias = parameter(width) if bias else None
        self.keep_logit = parameter(hidden_size) if lam == "trainable" else None  # its sigmoid is keep, or 1 - λ
        self.peepholes = parameter(2, hidden_size) if lam == "peephole" else None
        if lam == "scaled":
            self.lift_scale = parameter(hidden_size)
        self.reset_parameters()
        self.rounds = nn.ModuleList(
            RoundWeights(sizes, bias and mogrification.has_biases, **factory)
            for sizes in mogrification.sizes(input_size, hidden_size)
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the gates' parameters afresh. The rounds reset their own."""
        self._reset_matrices()
        d = self.hidden_size
        if self.bias is not None:
            self.bias.zero_()
            if self.init == "mogrifier":
                truncated_normal(self.bias, (1.3 / d) ** 0.5)
            if self.lam in (None, "scaled"):  # the forget gate starts mostly open
                self.bias[d : 2 * d] += 1
        for vector in (self.keep_logit, self.peepholes):
            if vector is not None:
                nn.init.normal_(vector, std=0.01)
        if self.lam == "scaled":
            self.lift_scale.zero_()

    def _reset_matrices(self) -> None:
        d = self.hidden_size
        if self.init == "mogrifier":
            for weight in (self.input_weight, self.hidden_weight):
                truncated_normal(weight, (1.3 / len(weight)) ** 0.5)
        elif self.upper:
            joint = self._orthogonal(2 * d, self.input_weight.size(1))
            self.input_weight.copy_(joint[:d])
            self.hidden_weight.copy_(joint[d:, : self.hidden_weight.size(1)])
        else:
            nn.init.normal_(self.input_weight, std=(2 / len(self.input_weight)) ** 0.5)
            self.hidden_weight.copy_(self._orthogonal(d, 4 * d))

    def _orthogonal(self, rows: int, columns: int) -> Tensor:
        # QR has no half-precision kernels.
        return nn.init.orthogonal_(self.input_weight.new_empty(rows, columns, dtype=torch.float32))

    def weights(self) -> LayerWeights:
        """The parameters in the one form that the operators take for every variant."""
        hidden_weight: Tensor = self.hidden_weight
        if self.lam == "peephole":  # g reads the cells in place of h
            hidden_weight = F.pad(hidden_weight, (0, self.hidden_size))
        return LayerWeights(
            input=self.input_weight,
            hidden=hidden_weight,
            bias=self._full_bias(),
            mix=self._mix(),
            capped=self.mogrification.capped,
            rounds=tuple(round_.weights() for round_ in self.rounds if isinstance(round_, RoundWeights)),
            variant=self.mogrification.variant,
        )

    def _full_bias(self) -> Tensor:
        """The bias [G * d], with the fixed offset of 1 by which the paper's two forget gates, f and g, lean open."""
        bias = self.input_weight.new_zeros(self.input_weight.size(1)) if self.bias is None else self.bias
        if self.lam in (None, "peephole", "scaled"):
            return bias
        one = bias.new_ones(self.hidden_size)
        zero = torch.zeros_like(one)
        return bias + torch.cat([zero, one, zero, zero, one])

    def _mix(self) -> Tensor | None:
        """The four vectors [4, d] that select the cell-aware variant. See `LayerWeights`.

        In the paper's main variants, `keep` is 1 - λ and `lift` is λ.
        """
        if self.lam is None:
            return None
        dtype = torch.promote_types(self.input_weight.dtype, torch.float32)
        one = self.input_weight.new_ones(self.hidden_size, dtype=dtype)
        if self.peepholes is not None:
            return torch.stack([one, one, self.peepholes[0], self.peepholes[1]])
        keep = one
        lift = one
        if self.keep_logit is not None:
            keep = torch.sigmoid(self.keep_logit)
            lift = 1 - keep
        elif self.lam == "scaled":
            lift = self.lift_scale
        elif self.lam != "none":
            keep = one * (1 - float(self.lam))
            lift = one * float(self.lam)
        zero = torch.zeros_like(one)
        return torch.stack([keep, lift, zero, zero])

    def extra_repr(self) -> str:
        kind = "lstm" if self.lam is None else f"cas, lam={self.lam}"
        return f"{len(self.input_weight)}, {self.hidden_size}, {kind}{', capped' if self.mogrification.capped else ''}"
