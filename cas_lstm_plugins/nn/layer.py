"""The parameters of one recurrent layer, and how they start."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError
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

    Rows of the weights and the bias are the gates i, f, u, o, and then g. An `upper` layer reads another layer.
    """

    def __init__(
        self, input_size: int, hidden_size: int, lam: float | str | None, upper: bool, bias: bool, **factory: Any
    ) -> None:
        super().__init__()
        self.hidden_size, self.lam, self.upper = hidden_size, lam, upper
        rows = (4 if lam is None else 5) * hidden_size

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, **factory))

        self.weight_ih = parameter(rows, input_size)
        self.weight_hh = parameter(4 * hidden_size if lam == "peephole" else rows, hidden_size)
        self.bias = parameter(rows) if bias else None
        self.keep_logit = parameter(hidden_size) if lam == "trainable" else None  # lambda = 1 - sigmoid(this)
        self.peepholes = parameter(2, hidden_size) if lam == "peephole" else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        d = self.hidden_size
        if self.upper:
            joint = self._orthogonal(len(self.weight_ih), 2 * d)
            self.weight_ih.copy_(joint[:, :d])
            self.weight_hh.copy_(joint[: len(self.weight_hh), d:])
        else:
            nn.init.kaiming_normal_(self.weight_ih)
            self.weight_hh.copy_(self._orthogonal(4 * d, d))
        if self.bias is not None:
            self.bias.zero_()
            if self.lam is None:
                self.bias[d : 2 * d] = 1
        for vector in (self.keep_logit, self.peepholes):
            if vector is not None:
                nn.init.normal_(vector, std=0.01)

    def _orthogonal(self, rows: int, columns: int) -> Tensor:
        # QR has no half-precision kernels.
        return nn.init.orthogonal_(self.weight_ih.new_empty(rows, columns, dtype=torch.float32))

    def weights(self) -> LayerWeights:
        """The parameters in the one form that the operators take for every variant."""
        d = self.hidden_size
        bias = self.weight_ih.new_zeros(len(self.weight_ih)) if self.bias is None else self.bias
        if self.lam is None:
            return LayerWeights(self.weight_ih, self.weight_hh, bias, None)
        one = bias.new_ones(d, dtype=torch.promote_types(bias.dtype, torch.float32))
        zero = torch.zeros_like(one)
        if self.peepholes is not None:
            mix = torch.stack([one, one, *self.peepholes])
            return LayerWeights(self.weight_ih, F.pad(self.weight_hh, (0, 0, 0, d)), bias, mix)
        if self.keep_logit is not None:
            keep = torch.sigmoid(self.keep_logit)
            lift = 1 - keep
        elif self.lam == "none":
            keep = lift = one
        else:
            keep, lift = one * (1 - float(self.lam)), one * float(self.lam)
        offsets = torch.cat([zero, one, zero, zero, one]).to(bias.dtype)  # both forget gates lean open
        return LayerWeights(self.weight_ih, self.weight_hh, bias + offsets, torch.stack([keep, lift, zero, zero]))

    def extra_repr(self) -> str:
        kind = "lstm" if self.lam is None else f"cas, lam={self.lam}"
        return f"{self.weight_ih.size(1)}, {self.hidden_size}, {kind}"
