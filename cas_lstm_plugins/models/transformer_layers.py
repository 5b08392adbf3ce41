"""The transformer's options and layers, in which a stack can take the place of any layer's self-attention.

The stack itself is in `nn/stack_attention.py`. Parameters have the names and the order of those in fairseq's
transformer, on which stored weights and optimiser states depend.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.base import (
    Encoded,
)
from cas_lstm_plugins.models.config import StackConfig, option
from cas_lstm_plugins.nn.linear import Linear
from cas_lstm_plugins.nn.stack_attention import ACTIVATIONS, StackAttention, StackSteps
from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.linear import kernels_pay
from cas_lstm_plugins.text.vocabularies.subwords import PAD

_MOST_QUERIES_AT_ONCE = 2048  # longer sequences go in blocks
_BLOCK = 256  # queries
_MOST_COMPILED_HEADS = 16  # each needs a lane of a vector


@dataclass
class TransformerConfig(StackConfig):
    """What the translation model and the language model share."""

    stack_layers: str = option("3", "the layers, from 1, whose self-attention is a stack: as in 3, or 1,3,5, or all")
    stack_heads: int = option(1, "independent stacks in such a layer")
    stack_activation: str = option("auto", "on pushed vectors; auto is the paper's", "auto", *ACTIVATIONS)
    embed_dim: int = option(256, "width of the model")
    ffn_dim: int = option(1024, "width of the feed-forward sublayers")
    attention_heads: int = option(8, "heads of ordinary attention")
    decoder_layers: int = option(5, "decoder layers")
    tie_embeddings: str = option(
        "auto", "auto ties all if there is one dictionary; none also adds an output bias", "auto", "decoder", "none"
    )
    dropout: float = option(0.1, "on the input and each sublayer's output, and the default of the two rates below")
    attention_dropout: float | None = option(None, "on ordinary attention's weights")
    activation_dropout: float | None = option(None, "on the feed-forward hidden units")

    def check(self) -> None:
        super().check()
        if self.embed_dim % self.attention_heads:
            raise UserError(
                f"--embed-dim {self.embed_dim} must be a multiple of --attention-heads {self.attention_heads}."
            )

    @staticmethod
    def budget_widths() -> tuple[str, ...]:
        return ("embed_dim", "ffn_dim")

    def width_step(self) -> int:
        return self.attention_heads

    def layers_with_stack(self, side: str) -> list[int]:
        """Indices, from 0, into the layers of the "encoder" or "decoder"."""
        depth = getattr(self, f"{side}_layers")
        flag = f"--{side}-stack-layers"
        text = getattr(self, f"{side}_stack_layers", None)
        if text is None:
            flag = "--stack-layers"
            text = self.stack_layers
        if self.stack == "none" or text == "none":
            return []
        names = [str(number) for number in range(1, depth + 1)]
        chosen = names if text == "all" else [name.strip() for name in str(text).split(",")]
        if not set(chosen) <= set(names):
            raise UserError(
                f"{flag} is '{text}', and the {side} has layers 1 to {depth}. "
                "Give some of those with commas between them, or all, or none."
            )
        return sorted(set(map(names.index, chosen)))

    def rate(self, specific: float | None) -> float:
        """One of the two further dropout rates, or --dropout if it was not given."""
        return self.dropout if specific is None else specific


def xavier(layer: nn.Linear, gain: float = 1.0) -> None:
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


def sinusoids(positions: Tensor, like: Tensor) -> Tensor:
    """[n] -> [n, d], for embeddings `like` [..., d]. Units 2i and 2i + 1 are sin and cos of p / 10000^(2i / d)."""
    width = like.size(-1)
    dtype = torch.promote_types(like.dtype, torch.float32)
    rates = 10000 ** (-torch.arange(0, width, 2, dtype=dtype, device=positions.device) / width)
    angles = positions.to(dtype)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width].to(like.dtype)


def padding_of(tokens: Tensor) -> Tensor | None:
    """[B, n], or None if there is no padding. Only a CPU is asked, since a GPU would have to be waited for."""
    padding = tokens.eq(PAD)
    return None if padding.is_cpu and not padding.any() else padding


def _mask(hidden: Tensor, like: Tensor) -> Tensor:
    """What is added to attention scores: minus infinity where `hidden` is true, and 0 elsewhere."""
    return torch.zeros_like(hidden, dtype=like.dtype).masked_fill_(hidden, -torch.inf)


class Remembered(NamedTuple):
    """A source as one layer attends to it. H is the number of heads."""

    keys: Tensor  # [B, H, S, d / H]
    values: Tensor
    mask: Tensor  # [B, 1, 1, S]


@dataclass
class Past:
    """What one layer's self-attention keeps of the steps so far: keys and values, or a stack."""

    keys: Tensor | None = None  # [N, H, steps, d / H]
    values: Tensor | None = None
    stack: StackSteps | None = None


class _Attention(nn.Module):
    """Multi-head attention. Each head reads softmax(q k^T / sqrt(d / H)) v, and `out_proj` joins their readings."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads = config.attention_heads
        self.dropout = config.rate(config.attention_dropout)
        self.k_proj = Linear(config.embed_dim, config.embed_dim)
        self.v_proj = Linear(config.embed_dim, config.embed_dim)
        self.q_proj = Linear(config.embed_dim, config.embed_dim)
        self.out_proj = Linear(config.embed_dim, config.embed_dim)
        for projection in (self.k_proj, self.v_proj, self.q_proj):
            nn.init.xavier_uniform_(projection.weight, gain=1 / math.sqrt(2))
        xavier(self.out_proj)

    def _by_head(self, x: Tensor) -> Tensor:
        """[B, n, d] -> [B, H, n, d / H]."""
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _join(self, readings: Tensor) -> Tensor:
        return self.out_proj(readings.transpose(1, 2).flatten(2))

    def _read(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, with_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Readings [B, H, queries, d / H], and if they are wanted, the heads' mean weights [B, queries, keys]."""
        rate = self.dropout if self.training else 0.0
        # On a CPU, torch has no fused attention with dropout, and draws its masks slowly.
        if not (with_weights or (rate and queries.is_cpu)):
            return F.scaled_dot_product_attention(queries, keys, values, mask, dropout_p=rate), None
        scores = (queries * queries.size(-1) ** -0.5) @ keys.mT
        weights = (scores if mask is None else scores + mask).softmax(-1)
        return dropout(weights, rate, self.training) @ values, weights.mean(1) if with_weights else None


class SourceAttention(_Attention):
    """From the decoder to the encoder's states."""

    def remember(self, source: Encoded) -> Remembered:
        keys = self._by_head(self.k_proj(source.states)).contiguous()
        values = self._by_head(self.v_proj(source.states)).contiguous()
        return Remembered(keys, values, _mask(source.padding[:, None, None], keys))

    def forward(self, x: Tensor, source: Remembered, with_weights: bool) -> tuple[Tensor, Tensor | None]:
        """x [N, n, d] -> [N, n, d] and any weights [B, K * n, S]. A sentence's hypotheses are so many more queries."""
        queries = self.q_proj(x).reshape(len(source.keys), -1, x.size(2))
        readings, weights = self._read(self._by_head(queries), *source, with_weights)
        return self._join(readings).reshape(x.shape), weights


class SelfAttention(_Attention):
    """In memory that is linear in length: a long sequence goes in blocks of queries, which are computed twice."""

    def __init__(self, config: TransformerConfig, is_causal: bool) -> None:
        super().__init__(config)
        self.is_causal = is_causal

    def forward(self, x: Tensor, padding: Tensor | None, past: Past | None) -> Tensor:
        """x [B, n, d] -> [B, n, d]. With a `past`, x is the one step after it."""
        queries, keys, values = (self._by_head(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        if past is not None:
            past.keys = keys if past.keys is None else torch.cat([past.keys, keys], dim=2)
            past.values = values if past.values is None else torch.cat([past.values, values], dim=2)
            return self._join(self._read(queries, past.keys, past.values, mask=None)[0])
        if x.size(1) <= _MOST_QUERIES_AT_ONCE:
            return self._join(self._read_block(queries, keys, values, padding, start=0))
        blocks = [
            checkpoint(self._read_block, block, keys, values, padding, number * _BLOCK, use_reentrant=False)
            for number, block in enumerate(queries.split(_BLOCK, dim=2))
        ]
        return self._join(torch.cat(blocks, dim=2))

    def _read_block(self, queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor | None, start: int) -> Tensor:
        """The readings of the queries from position `start` on."""
        hidden = None if padding is None else padding[:, None, None]
        if self.is_causal:
            end = start + queries.size(2)
            if end < keys.size(2):
                keys, values = keys[:, :, :end], values[:, :, :end]
            positions = torch.arange(end, device=keys.device)
            ahead = positions - positions[start:, None]  # [queries, keys]
            # Padding may see itself: on the left it has nothing else, and would give NaN.
            hidden = ahead > 0 if hidden is None else (ahead > 0) | (hidden[..., :end] & (ahead < 0))
        return self._read(queries, keys, values, None if hidden is None else _mask(hidden, queries))[0]

    def reorder(self, past: Past, rows: Tensor) -> None:
        if past.keys is not None and past.values is not None:
            past.keys = past.keys.index_select(0, rows)
            past.values = past.values.index_select(0, rows)


class StackSelfAttention(nn.Module):
    """A stack, called as `SelfAttention` is. It reads from left to right, in an encoder too."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.stack = StackAttention(
            config.embed_dim,
            config.stack,
            value_dim=config.stack_value_dim,
            states=config.stack_states,
            symbols=config.stack_symbols,
            heads=config.stack_heads,
            activation=config.stack_activation,
            window=config.stack_window if config.stack == "nondeterministic" else None,
            depth=config.stack_depth if config.stack == "superposition" else None,
            length_limit=config.length_limit,
        )

    def forward(self, x: Tensor, padding: Tensor | None, past: Past | None) -> Tensor:
        if past is None:
            return self.stack(x, padding)
        if past.stack is None:
            past.stack = self.stack.stepper(len(x))(len(x))
        return past.stack.step(x[:, 0])[:, None]

    def reorder(self, past: Past, rows: Tensor) -> None:
        if past.stack is not None:
            past.stack.reorder(rows)


class Layer(nn.Module):
    """Self-attention or a stack, any attention to a source, and a feed-forward network. Each of these sublayers f is

    x <- x + Dropout(f(LayerNorm(x)))
    """

    def __init__(self, config: TransformerConfig, is_causal: bool, has_source: bool) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.activation_dropout = config.rate(config.activation_dropout)
        self.self_attn: SelfAttention | StackSelfAttention = SelfAttention(config, is_causal)
        self.self_attn_layer_norm = nn.LayerNorm(config.embed_dim)
        if has_source:
            self.encoder_attn = SourceAttention(config)
            self.encoder_attn_layer_norm = nn.LayerNorm(config.embed_dim)
        self.fc1 = Linear(config.embed_dim, config.ffn_dim)
        self.fc2 = Linear(config.ffn_dim, config.embed_dim)
        self.final_layer_norm = nn.LayerNorm(config.embed_dim)

    def forward(
        self,
        x: Tensor,
        padding: Tensor | None = None,
        source: Remembered | None = None,
        past: Past | None = None,
        with_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """x [N, n, d] -> [N, n, d], and the weights on the source if they are wanted."""
        x = self._add(x, self.self_attn(self.self_attn_layer_norm(x), padding, past))
        weights = None
        if source is not None:
            context, weights = self.encoder_attn(self.encoder_attn_layer_norm(x), source, with_weights)
            x = self._add(x, context)
        hidden = self.fc1(self.final_layer_norm(x)).relu()
        return self._add(x, self.fc2(dropout(hidden, self.activation_dropout, self.training))), weights

    def _add(self, x: Tensor, sublayer_output: Tensor) -> Tensor:
        return x + dropout(sublayer_output, self.dropout, self.training)


class TransformerLayers(nn.Module):
    """What the encoder and the decoder share: embeddings, positions, layers, and a last norm."""

    def __init__(self, config: TransformerConfig, embed: nn.Embedding, layers: list[Layer]) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.heads = config.attention_heads
        self.register_buffer("version", torch.tensor([3.0]))  # never read, but part of every stored state dict
        self.embed_tokens = embed
        self.layers = nn.ModuleList(layers)
        self.layer_norm = nn.LayerNorm(config.embed_dim)

    def each_layer(self) -> list[Layer]:
        """`layers`, with their type."""
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def suits_kernels(self) -> bool:
        """Whether `compiled_transformer.py` should stand in for these layers."""
        return not self.training and self.heads <= _MOST_COMPILED_HEADS and kernels_pay(self.embed_tokens.weight)

    def _initialise(self, config: TransformerConfig, side: str) -> None:
        """Start the layers as the paper does, and put in the stacks. The order fixes which weights a seed gives."""
        layers = self.each_layer()
        for layer in layers:
            layer.fc1.reset_parameters()
            layer.fc2.reset_parameters()
        if config.init_range:
            for module in self.layers.modules():
                if isinstance(module, nn.Linear):
                    for parameter in module.parameters():
                        nn.init.uniform_(parameter, -config.init_range, config.init_range)
        for index in config.layers_with_stack(side):
            layers[index].self_attn = attention = StackSelfAttention(config)
            if config.init_range:
                xavier(layers[index].fc1, gain=math.sqrt(2))
                xavier(layers[index].fc2)
                if attention.stack.bottom is not None:
                    nn.init.uniform_(attention.stack.bottom, -config.init_range, config.init_range)

    def embedded(self, tokens: Tensor, step: int | None = None) -> Tensor:
        """tokens [B, n] -> the first layer's input [B, n, d]. Real tokens count from 0, or all stand at `step`."""
        x = math.sqrt(self.embed_tokens.embedding_dim) * self.embed_tokens(tokens)
        if step is None:
            positions = tokens.ne(PAD).cumsum(1).sub(1).clamp(min=0)
            x = x + sinusoids(torch.arange(tokens.size(1), device=tokens.device), x)[positions]
        else:
            x = x + sinusoids(tokens.new_full((1,), step), x)
        return dropout(x, self.dropout, self.training)
