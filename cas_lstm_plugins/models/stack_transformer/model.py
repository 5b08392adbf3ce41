"""The translation model and the language model."""

import math
from typing import Any

import torch
from fairseq.models import FairseqLanguageModel, register_model
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase, TransformerModelBase
from fairseq.modules import FairseqDropout
from torch import Tensor, nn

from cas_lstm_plugins.models.stack_transformer.config import (
    StackTransformerConfig,
    StackTransformerLMConfig,
    TransformerOptions,
)
from cas_lstm_plugins.models.stack_transformer.layers import FastDropout, Positions, StackSelfAttention
from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.nn.linear import Linear
from cas_lstm_plugins.ops.linear import linear


def _embedding(dictionary: Any, config: TransformerOptions) -> nn.Embedding:
    embed = nn.Embedding(len(dictionary), config.embed_dim, padding_idx=dictionary.pad())
    with torch.no_grad():
        if config.init_range:
            embed.weight.uniform_(-config.init_range, config.init_range)
        else:
            embed.weight.normal_(0, config.embed_dim**-0.5)
        embed.weight[dictionary.pad()] = 0
    return embed


def _xavier(layer: nn.Linear, gain: float = 1.0) -> None:
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


def _rewire(side: Any, config: TransformerOptions, stack_layers: list[int]) -> None:
    """Turn a stock encoder or decoder into the paper's. The baseline gets the same faster parts."""
    side.embed_positions = Positions(side.embed_tokens, config.length_limit)
    for layer in side.layers:
        layer.fc1, layer.fc2 = (Linear(old.in_features, old.out_features) for old in (layer.fc1, layer.fc2))
    for module in (side, *side.layers):
        for name, child in module.named_children():
            if isinstance(child, FairseqDropout):
                setattr(module, name, FastDropout(child.p, child.module_name))
    if bound := config.init_range:
        for module in side.layers.modules():
            for parameter in module.parameters() if isinstance(module, nn.Linear) else ():
                nn.init.uniform_(parameter, -bound, bound)
    for layer in (side.layers[index] for index in stack_layers):
        stack = StackAttention(
            config.embed_dim,
            config.stack,
            value_dim=config.stack_value_dim,
            states=config.stack_states,
            symbols=config.stack_symbols,
            heads=config.stack_heads,
            activation=config.stack_activation,
            length_limit=config.length_limit,
        )
        layer.self_attn = StackSelfAttention(stack)
        if bound:
            _xavier(layer.fc1, math.sqrt(2))
            _xavier(layer.fc2)
            if stack.bottom is not None:
                nn.init.uniform_(stack.bottom, -bound, bound)


class StackTransformerEncoder(TransformerEncoderBase):
    def __init__(self, config: TransformerOptions, dictionary: Any, embed: nn.Embedding) -> None:
        super().__init__(config.for_fairseq(), dictionary, embed)
        _rewire(self, config, config.layers_with_stack("encoder"))


class StackTransformerDecoder(TransformerDecoderBase):
    def __init__(self, config: TransformerOptions, dictionary: Any, embed: nn.Embedding) -> None:
        alone = isinstance(config, StackTransformerLMConfig)
        super().__init__(config.for_fairseq(), dictionary, embed, no_encoder_attn=alone)
        _rewire(self, config, config.layers_with_stack("decoder"))
        if config.tie_embeddings == "none":
            self.output_projection = nn.Linear(config.embed_dim, len(dictionary))
            _xavier(self.output_projection)
        excluded = config.excluded_logits(dictionary) if isinstance(config, StackTransformerLMConfig) else None
        self.register_buffer("excluded", excluded, persistent=False)

    def extract_features(self, prev_output_tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
        # fairseq starts a sentence with the end symbol. The paper has a start symbol, which tying keeps distinct.
        tokens = prev_output_tokens.masked_fill(prev_output_tokens == self.dictionary.eos(), self.dictionary.bos())
        return super().extract_features(tokens, *args, **kwargs)

    def output_layer(self, features: Tensor) -> Tensor:
        biases = [bias for bias in (self.output_projection.bias, self.excluded) if bias is not None]
        return linear(features, self.output_projection.weight, sum(biases[1:], biases[0]) if biases else None)


@register_model("stack_transformer", dataclass=StackTransformerConfig)
class StackTransformerModel(TransformerModelBase):
    @classmethod
    def add_args(cls, parser: Any) -> None:
        super(TransformerModelBase, cls).add_args(parser)  # our options, in place of the stock transformer's

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "StackTransformerModel":
        config = StackTransformerConfig.checked(cfg)
        source, target = task.source_dictionary, task.target_dictionary
        source_embed = _embedding(source, config)
        target_embed = (
            source_embed if config.tie_embeddings == "auto" and source == target else _embedding(target, config)
        )
        encoder = StackTransformerEncoder(config, source, source_embed)
        return cls(encoder.cfg, encoder, StackTransformerDecoder(config, target, target_embed))


@register_model("stack_transformer_lm", dataclass=StackTransformerLMConfig)
class StackTransformerLanguageModel(FairseqLanguageModel):
    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "StackTransformerLanguageModel":
        config, dictionary = StackTransformerLMConfig.checked(cfg), task.target_dictionary
        return cls(StackTransformerDecoder(config, dictionary, _embedding(dictionary, config)))
