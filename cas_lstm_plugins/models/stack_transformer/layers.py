"""The parts that take the place of fairseq's own."""

from typing import Any

import torch
from fairseq.incremental_decoding_utils import FairseqIncrementalState
from fairseq.modules import FairseqDropout, MultiheadAttention
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase, TransformerEncoderLayerBase
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.ops.dropout import dropout

_MOST_QUERIES_AT_ONCE = 2048  # longer sequences go in blocks
_BLOCK = 256  # queries


class BlockwiseSelfAttention(MultiheadAttention):
    """fairseq's self-attention, in memory that is linear in length. It makes its own causal mask.

    A long sequence is taken a block of queries at a time, and each block again in the backward pass.
    """

    def __init__(self, embed_dim: int, heads: int, dropout: float, is_causal: bool) -> None:
        super().__init__(embed_dim, heads, dropout=dropout, self_attention=True)
        self.is_causal = is_causal

    def forward(
        self, query: Tensor, key_padding_mask: Tensor | None = None, incremental_state: Any = None, **unused: Any
    ) -> tuple[Tensor, None]:
        """query [n, B, d] -> [n, B, d]."""
        if incremental_state is not None:
            return super().forward(query, query, query, key_padding_mask, incremental_state, need_weights=False)
        if len(query) <= _MOST_QUERIES_AT_ONCE:
            return self._attend(query, key_padding_mask, 0, len(query)), None
        blocks = [
            checkpoint(self._attend, query, key_padding_mask, start, start + _BLOCK, use_reentrant=False)
            for start in range(0, len(query), _BLOCK)
        ]
        return torch.cat(blocks), None

    def _attend(self, x: Tensor, padding_mask: Tensor | None, start: int, end: int) -> Tensor:
        """The output for the queries from `start` to `end`."""
        queries = x if end - start == len(x) else x[start:end]
        future = None
        if self.is_causal:
            if end < len(x):
                x = x[:end]
                padding_mask = None if padding_mask is None else padding_mask[:, :end]
            future = x.new_full((len(queries), len(x)), -torch.inf).triu_(start + 1)
        if x.is_cpu and self.training and self.dropout_module.p:
            return self._attend_with_fast_dropout(queries, x, padding_mask, future)
        return super().forward(queries, x, x, padding_mask, need_weights=False, attn_mask=future)[0]

    def _attend_with_fast_dropout(
        self, queries: Tensor, x: Tensor, padding_mask: Tensor | None, future: Tensor | None
    ) -> Tensor:
        """As fairseq's forward. On a CPU, torch has no fused attention with dropout, and draws masks slowly."""
        q = self._split_heads(self.q_proj(queries) * self.scaling)
        k = self._split_heads(self.k_proj(x))
        v = self._split_heads(self.v_proj(x))
        scores = q @ k.mT  # [B, heads, queries, keys]
        if future is not None:
            scores = scores + future
        if padding_mask is not None:
            # Not minus infinity: padding on the left has no key to attend to, and would give NaN.
            scores = scores.masked_fill(padding_mask[:, None, None], torch.finfo(scores.dtype).min)
        weights = dropout(scores.softmax(-1), self.dropout_module.p, training=True)
        return self.out_proj((weights @ v).permute(2, 0, 1, 3).flatten(2))

    def _split_heads(self, x: Tensor) -> Tensor:
        """[n, B, d] -> [B, heads, n, d / heads]."""
        return x.unflatten(2, (self.num_heads, -1)).permute(1, 2, 0, 3).contiguous()


class EncoderLayer(TransformerEncoderLayerBase):
    """fairseq's, with `BlockwiseSelfAttention`."""

    def build_self_attention(self, embed_dim: int, cfg: Any) -> BlockwiseSelfAttention:
        return BlockwiseSelfAttention(embed_dim, cfg.encoder.attention_heads, cfg.attention_dropout, is_causal=False)


class DecoderLayer(TransformerDecoderLayerBase):
    """fairseq's, with `BlockwiseSelfAttention`."""

    def build_self_attention(self, embed_dim: int, cfg: Any, **unused: Any) -> BlockwiseSelfAttention:
        return BlockwiseSelfAttention(embed_dim, cfg.decoder.attention_heads, cfg.attention_dropout, is_causal=True)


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
    """fairseq's dropout on the faster CPU masks."""

    def forward(self, x: Tensor, inplace: bool = False) -> Tensor:
        return dropout(x, self.p, self.training or self.apply_during_inference)


class Positions(nn.Module):
    """The paper's sinusoids: sines and cosines alternate, and real tokens count from 0."""

    def __init__(self, embed: Any, max_positions: int) -> None:
        super().__init__()
        self.max_positions = max_positions
        self._pad = embed.padding_idx
        self._width = embed.embedding_dim
        self.register_buffer("_like", torch.empty(0), persistent=False)  # follows the model's dtype

    def forward(self, tokens: Tensor, incremental_state: Any = None) -> Tensor:
        """tokens [B, n] -> [B, n, d], or only the last position when decoding."""
        positions = tokens.ne(self._pad).cumsum(1).sub(1).clamp(min=0)
        if incremental_state is not None:
            return self._sinusoids(positions[:, -1])[:, None]
        return self._sinusoids(torch.arange(tokens.size(1), device=tokens.device))[positions]

    def _sinusoids(self, positions: Tensor) -> Tensor:
        """[N] -> [N, d]."""
        model_dtype = self.get_buffer("_like").dtype
        dtype = torch.promote_types(model_dtype, torch.float32)
        rates = 10000 ** (-torch.arange(0, self._width, 2, dtype=dtype, device=positions.device) / self._width)
        angles = positions.to(dtype)[:, None] * rates
        return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, : self._width].to(model_dtype)
