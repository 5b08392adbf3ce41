"""The parts that take the place of fairseq's own."""

from typing import Any

import torch
from fairseq.incremental_decoding_utils import FairseqIncrementalState
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.ops.dropout import dropout


class StackSelfAttention(FairseqIncrementalState, nn.Module):
    """`StackAttention`, called as fairseq's layers call their self-attention."""

    get_incremental_state: Any
    set_incremental_state: Any

    def __init__(self, stack: StackAttention) -> None:
        super().__init__()
        self.stack = stack

    def forward(
        self, query: Tensor, key_padding_mask: Tensor | None = None, incremental_state: Any = None, **unused: Any
    ) -> tuple[Tensor, None]:
        """query [n, B, d] -> [n, B, d]. A stack is causal by itself, so it needs no attention mask."""
        x = query.transpose(0, 1)
        if incremental_state is None:
            return self.stack(x, key_padding_mask).transpose(0, 1), None
        output, state = self.stack.step(x, self.get_incremental_state(incremental_state, "stack"))
        self.set_incremental_state(incremental_state, "stack", state)
        return output.transpose(0, 1), None

    def reorder_incremental_state(self, incremental_state: Any, new_order: Tensor) -> None:
        if state := self.get_incremental_state(incremental_state, "stack"):
            self.stack.reorder(state, new_order)

    def _get_input_buffer(self, incremental_state: Any) -> dict[str, Any]:
        """fairseq's decoder layer asks for its cached keys and values."""
        return {}


class FastDropout(FairseqDropout):
    def forward(self, x: Tensor, inplace: bool = False) -> Tensor:
        return dropout(x, self.p, self.training or self.apply_during_inference)


class Positions(nn.Module):
    """The paper's sinusoids: sines and cosines alternate, and real tokens count from 0."""

    def __init__(self, embed: Any, max_positions: int) -> None:
        super().__init__()
        self.max_positions, self._pad, self._width = max_positions, embed.padding_idx, embed.embedding_dim
        self.register_buffer("_like", torch.empty(0), persistent=False)  # follows the model's dtype

    def forward(self, tokens: Tensor, incremental_state: Any = None) -> Tensor:
        """tokens [B, n] -> [B, n, d], or only the last position when decoding."""
        positions = tokens.ne(self._pad).cumsum(1).sub(1).clamp(min=0)
        first = 0 if incremental_state is None else tokens.size(1) - 1
        dtype = torch.promote_types(self.get_buffer("_like").dtype, torch.float32)
        rates = 10000 ** (-torch.arange(0, self._width, 2, dtype=dtype, device=tokens.device) / self._width)
        angles = torch.arange(tokens.size(1), dtype=dtype, device=tokens.device)[:, None] * rates
        table = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, : self._width]
        return table.to(self.get_buffer("_like").dtype)[positions[:, first:]]
