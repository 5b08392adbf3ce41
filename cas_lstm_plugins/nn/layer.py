"""The parameters of one recurrent layer, and how they start."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.nn.rounds import NO_ROUNDS, Mogrification, RoundWeights, truncated_normal
from cas_lstm_plugins.ops.recurrent import LayerWeights

VARIANTS = ("trainable", "none", "peephole")


def check_lambda(lam: float | str) -> float | str:
    """A constant in [0, 1], given as a number or as text, or one of `VARIANTS`."""
    if lam in VARIANTS:
        return lam
    try:
        if 0 <= float(lam) <= 1:
            return float(lam)
    except (TypeError, ValueError):
        pass
    raise UserError(f"Lambda is {lam!r}. Give a number from 0 to 1, or one of: {', '.join(VARIANTS)}.")


class RecurrentLayer(nn.Module):
    """A plain LSTM layer if `lam` is None, and otherwise that variant of the cell-aware layer.

    Columns of the weights [in, out] and of the bias are the gates i, f, u, o, and then g. An `upper` layer reads
    another layer. `init` names the paper whose starting weights the gates get, "cas" or "mogrifier".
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
        self.hidden_size, self.lam, self.upper = hidden_size, lam, upper
        self.mogrification, self.init = mogrification, init
        width = (4 if lam is None else 5) * hidden_size

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, **factory))

        self.input_weight = parameter(input_size, width)
        self.hidden_weight = parameter(hidden_size, 4 * hidden_size if lam == "peephole" else width)
        self.bias = parameter(width) if bias else None
        self.keep_logit = parameter(hidden_size) if lam == "trainable" else None  # lambda = 1 - sigmoid(this)
        self.peepholes = parameter(2, hidden_size) if lam == "peephole" else None
        self.reset_parameters()
        self.rounds = nn.ModuleList(
            RoundWeights(sizes, bias and mogrification.has_biases, **factory)
            for sizes in mogrification.sizes(input_size, hidden_size)
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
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
        if self.bias is not None:
            self.bias.zero_()
            if self.init == "mogrifier":
                truncated_normal(self.bias, (1.3 / d) ** 0.5)
            if self.lam is None:
                self.bias[d : 2 * d] += 1
        for vector in (self.keep_logit, self.peepholes):
            if vector is not None:
                nn.init.normal_(vector, std=0.01)

    def _orthogonal(self, rows: int, columns: int) -> Tensor:
        # QR has no half-precision kernels.
        return nn.init.orthogonal_(self.input_weight.new_empty(rows, columns, dtype=torch.float32))

    def weights(self) -> LayerWeights:
        """The parameters in the one form that the operators take for every variant."""
        rounds = tuple(one.weights() for one in self.rounds if isinstance(one, RoundWeights))
        options = self.mogrification
        return self._gate_weights()._replace(capped=options.capped, rounds=rounds, variant=options.variant)

    def _gate_weights(self) -> LayerWeights:
        d = self.hidden_size
        bias = self.input_weight.new_zeros(self.input_weight.size(1)) if self.bias is None else self.bias
        if self.lam is None:
            return LayerWeights(self.input_weight, self.hidden_weight, bias, None)
        one = bias.new_ones(d, dtype=torch.promote_types(bias.dtype, torch.float32))
        zero = torch.zeros_like(one)
        if self.peepholes is not None:
            mix = torch.stack([one, one, *self.peepholes])
            return LayerWeights(self.input_weight, F.pad(self.hidden_weight, (0, d)), bias, mix)
        if self.keep_logit is not None:
            keep = torch.sigmoid(self.keep_logit)
            lift = 1 - keep
        elif self.lam == "none":
            keep = lift = one
        else:
            keep, lift = one * (1 - float(self.lam)), one * float(self.lam)
        offsets = torch.cat([zero, one, zero, zero, one]).to(bias.dtype)  # both forget gates lean open
        return LayerWeights(
            self.input_weight, self.hidden_weight, bias + offsets, torch.stack([keep, lift, zero, zero])
        )

    def extra_repr(self) -> str:
        kind = "lstm" if self.lam is None else f"cas, lam={self.lam}"
        return f"{len(self.input_weight)}, {self.hidden_size}, {kind}{', capped' if self.mogrification.capped else ''}"
