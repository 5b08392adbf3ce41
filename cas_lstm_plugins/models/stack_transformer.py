"""The stack attention paper's transformer, for translation and as a language model.

Its layers are in `transformer_layers.py`, and their fast twins for a CPU are in `compiled_transformer.py`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cas_lstm_plugins.models.base import (
    DataShape,
    Decoder,
    DecoderOnly,
    DecoderState,
    Encoded,
    EncoderDecoder,
    Stepper,
    with_packed_weights,
)
from cas_lstm_plugins.models.config import LanguageModelConfig, option
from cas_lstm_plugins.models.transformer_layers import (
    Layer,
    Past,
    Remembered,
    TransformerConfig,
    TransformerLayers,
    padding_of,
    xavier,
)
from cas_lstm_plugins.ops.linear import stepwise_linear
from cas_lstm_plugins.ops.softmax_loss import OutputLayer
from cas_lstm_plugins.text.vocabularies.subwords import BOS, EOS, PAD


@dataclass
class StackTransformerLMConfig(LanguageModelConfig, TransformerConfig):
    """The options of `stack_transformer_lm`."""


@dataclass
class StackTransformerConfig(TransformerConfig):
    """The options of `stack_transformer`."""

    encoder_layers: int = option(5, "encoder layers")
    encoder_stack_layers: str | None = option(None, "--stack-layers for the encoder alone; may be none")
    decoder_stack_layers: str | None = option(None, "--stack-layers for the decoder alone; may be none")


def _embedding(symbols: int, config: TransformerConfig) -> nn.Embedding:
    embed = nn.Embedding(symbols, config.embed_dim, padding_idx=PAD)
    with torch.no_grad():
        if config.init_range:
            embed.weight.uniform_(-config.init_range, config.init_range)
        else:
            embed.weight.normal_(0, config.embed_dim**-0.5)
        embed.weight[PAD] = 0
    return embed


class TransformerEncoder(TransformerLayers):
    """The paper's encoder."""

    def __init__(self, config: StackTransformerConfig, embed: nn.Embedding) -> None:
        layers = [Layer(config, is_causal=False, has_source=False) for _ in range(config.encoder_layers)]
        super().__init__(config, embed, layers)
        self._initialise(config, "encoder")

    def forward(self, tokens: Tensor, packed: bool = True) -> Encoded:
        """tokens [B, S], padded on either side. Nothing is packed here."""
        x = self.embedded(tokens)
        padding = padding_of(tokens)
        for layer in self.layers:
            x, _ = layer(x, padding)
        return Encoded(self.layer_norm(x), tokens.eq(PAD))


class TransformerDecoder(TransformerLayers, Decoder):
    """The paper's decoder, for translation or alone as a language model."""

    excluded: Tensor | None

    def __init__(self, config: TransformerConfig, embed: nn.Embedding) -> None:
        symbols, width = embed.weight.shape
        excluded = config.excluded_logits(symbols) if isinstance(config, LanguageModelConfig) else None
        layers = [Layer(config, is_causal=True, has_source=excluded is None) for _ in range(config.decoder_layers)]
        super().__init__(config, embed, layers)
        self.register_buffer("excluded", excluded, persistent=False)
        self.output_projection = nn.Linear(width, symbols, bias=False)
        if config.tie_embeddings == "none":
            nn.init.normal_(self.output_projection.weight)  # replaced below; it keeps the weights that a seed gives
        else:
            self.output_projection.weight = embed.weight
        self._initialise(config, "decoder")
        if config.tie_embeddings == "none":
            self.output_projection = nn.Linear(width, symbols)
            xavier(self.output_projection)

    def embedded(self, tokens: Tensor, step: int | None = None) -> Tensor:
        # The paper starts a sentence with a symbol of its own, which tying keeps distinct from the end symbol.
        return super().embedded(tokens.masked_fill(tokens == EOS, BOS), step)

    def remember(self, source: Encoded | None) -> list[Remembered | None]:
        """Each layer's keys and values of the source."""
        return [None if source is None else layer.encoder_attn.remember(source) for layer in self.each_layer()]

    def attend(self, tokens: Tensor, source: Encoded | None, aligning: bool = False) -> tuple[Tensor, Tensor | None]:
        # The last layer but one aligns best, unless that is the first.
        watched = self.layers[-2 if aligning and len(self.layers) > 2 else -1]
        x = self.embedded(tokens)
        padding = padding_of(tokens)
        attention = None
        for layer, memory in zip(self.layers, self.remember(source), strict=True):
            x, weights = layer(x, padding, memory, with_weights=layer is watched)
            attention = weights if layer is watched else attention
        return self.layer_norm(x), attention

    def forward(self, tokens: Tensor, source: Encoded | None = None) -> Tensor:
        return self.attend(tokens, source)[0]

    def _output_bias(self) -> Tensor | None:
        biases = [bias for bias in (self.output_projection.bias, self.excluded) if bias is not None]
        return sum(biases[1:], biases[0]) if biases else None

    def output_layer(self, features: Tensor) -> OutputLayer:
        return OutputLayer(features, self.output_projection.weight, self._output_bias())

    def logits(self, features: Tensor) -> Tensor:
        return self.output_layer(features).logits()

    def start_output(self, log_frequencies: Tensor) -> None:
        if self.output_projection.bias is not None:
            self.output_projection.bias.copy_(log_frequencies)
            return
        # With tied embeddings the first guess is the token just read. To unlearn that, a model drowns out its input.
        self.layer_norm.weight[::2] = -1

    def stepper(self, rows: int) -> Stepper:
        output = stepwise_linear(self.output_projection.weight, self._output_bias(), steps=1, rows=rows)
        if self.suits_kernels():
            from cas_lstm_plugins.models.compiled_transformer import CompiledDecoder

            compiled = CompiledDecoder(self)
            return Stepper(compiled.start, output, compiled.read)
        layers = [with_packed_weights(layer, rows) for layer in self.each_layer()]
        return Stepper(functools.partial(_DecoderState, self, layers), output, self)


class _DecoderState(DecoderState):
    def __init__(self, decoder: TransformerDecoder, layers: list[Layer], batch: int, source: Encoded | None) -> None:
        self._decoder = decoder
        self._layers = layers
        self._sources = decoder.remember(source)
        self._pasts = [Past() for _ in layers]
        self._steps = 0

    def step(self, tokens: Tensor) -> Tensor:
        x = self._decoder.embedded(tokens[:, None], self._steps)
        for layer, source, past in zip(self._layers, self._sources, self._pasts, strict=True):
            x, weights = layer(x, source=source, past=past, with_weights=layer is self._layers[-1])
        self.attention = None if weights is None else weights.flatten(0, 1)
        self._steps += 1
        return self._decoder.layer_norm(x[:, 0])

    def reorder(self, rows: Tensor) -> None:
        for layer, past in zip(self._layers, self._pasts, strict=True):
            layer.self_attn.reorder(past, rows)

    def keep_sources(self, sentences: Tensor) -> None:
        self._sources = [
            None if source is None else Remembered(*(part.index_select(0, sentences) for part in source))
            for source in self._sources
        ]


class StackTransformer(EncoderDecoder):
    """The translation model, `stack_transformer`."""

    config_type = StackTransformerConfig
    encoder: TransformerEncoder

    def __init__(self, config: StackTransformerConfig, data: DataShape) -> None:
        super().__init__()
        self.config = config
        source_embed = _embedding(data.source_symbols or data.symbols, config)
        is_shared = config.tie_embeddings == "auto" and not data.source_symbols
        target_embed = source_embed if is_shared else _embedding(data.symbols, config)
        self.encoder = TransformerEncoder(config, source_embed)
        self.decoder = TransformerDecoder(config, target_embed)

    def packed_encoder(self) -> Callable[[Tensor], Encoded]:
        if not self.encoder.suits_kernels():
            return self.encoder
        from cas_lstm_plugins.models.compiled_transformer import CompiledEncoder

        return CompiledEncoder(self.encoder)


class StackTransformerLM(DecoderOnly):
    """The language model, `stack_transformer_lm`."""

    config_type = StackTransformerLMConfig

    def __init__(self, config: StackTransformerLMConfig, data: DataShape) -> None:
        super().__init__()
        self.config = config
        self.decoder = TransformerDecoder(config, _embedding(data.symbols, config))
