"""Attention from a recurrent decoder to the source."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cas_lstm_plugins.ops.linear import linear, stepwise_linear


class SourceAttention(nn.Module):
    """Luong's "general" attention: a = softmax(h . K s) over source states s, and output tanh(V sum(a s) + W h).

    K and V are applied to the source once, ahead of the decoder's loop.
    """

    def __init__(self, source_size: int, hidden_size: int) -> None:
        super().__init__()
        self.source_weight = nn.Parameter(torch.empty(2 * hidden_size, source_size).uniform_(-0.1, 0.1))  # K over V
        self.hidden_weight = nn.Parameter(torch.empty(hidden_size, hidden_size).uniform_(-0.1, 0.1))

    def remember(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Source states [B, S, e] -> keys and values [B, S, d]."""
        keys, values = linear(source, self.source_weight).chunk(2, dim=-1)
        return keys.contiguous(), values.contiguous()

    def stepper(self, steps: int, rows: int) -> Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
        """A function (h [B, d], keys, values, padding [B, S]) -> output [B, d], weights [B, S], for `steps` calls."""
        project = stepwise_linear(self.hidden_weight, None, steps, rows)

        def step(h: Tensor, keys: Tensor, values: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
            scores = torch.bmm(h[:, None].to(keys.dtype), keys.transpose(1, 2))[:, 0]
            weights = torch.softmax(scores.masked_fill(padding, -torch.inf), dim=1, dtype=h.dtype)
            context = torch.bmm(weights[:, None].to(values.dtype), values)[:, 0]
            return torch.tanh(project(h) + context), weights

        return step
