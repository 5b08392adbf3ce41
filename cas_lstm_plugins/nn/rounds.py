"""The options and parameters of a layer's Mogrifier rounds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.ops.recurrent import VARIANTS, Round


def truncated_normal(tensor: Tensor, std: float) -> None:
    """Fill with a normal that is cut at twice `std`."""
    nn.init.trunc_normal_(tensor, std=std, a=-2 * std, b=2 * std)


@dataclass(frozen=True)
class Mogrification:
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

    def sizes(self, m: int, d: int) -> list[tuple[int, ...]]:
        """Each round's (in, out) or (in, rank, out), in a layer of m inputs and d units."""
        if self.variant == "mlstm":
            return [(d, d), (m, d)]
        inner = (self.rank,) if self.rank else ()
        return [(m, *inner, d) if z % 2 else (d, *inner, m) for z in range(self.rounds)]


NO_ROUNDS = Mogrification()


class RoundWeights(nn.Module):
    def __init__(self, sizes: Sequence[int], bias: bool, **factory: Any) -> None:
        super().__init__()
        self.matrices = nn.ParameterList(torch.empty(shape, **factory) for shape in itertools.pairwise(sizes))
        self.bias = nn.Parameter(torch.empty(sizes[-1], **factory)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan_in, rank = self.matrices[0].shape
        for matrix in self.matrices:
            truncated_normal(matrix, (fan_in * rank) ** -0.25 if len(self.matrices) > 1 else (1.3 / fan_in) ** 0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def weights(self) -> Round:
        last = self.matrices[-1]
        return Round(tuple(self.matrices), last.new_zeros(last.size(1)) if self.bias is None else self.bias)
