"""The next token from those before it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cas_lstm_plugins.architectures.base import NO_LIMIT
from cas_lstm_plugins.models.mogrifier.config import MogrifierConfig
from cas_lstm_plugins.models.mogrifier.reader import Reader
from cas_lstm_plugins.models.streaming import Memory, StreamDecoder
from cas_lstm_plugins.nn.softmaxes import Softmaxes


@dataclass
class _Progress:
    states: Tensor
    step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # holds the packed weights
    position: int = 0


class MogrifierDecoder(StreamDecoder):
    """A `Reader` and the softmax over its outputs. The states that it carries are the reader's."""

    def __init__(self, config: MogrifierConfig, dictionary: Any, width: int) -> None:
        super().__init__(dictionary)
        self.config = config
        self.reader = Reader(config, len(dictionary), width)
        weight = self.reader.embed.weight
        if config.tie_embeddings == "none":
            weight = nn.Parameter(torch.randn_like(weight) * weight.size(1) ** -0.5)
        assert isinstance(weight, nn.Parameter)
        excluded = config.excluded_logits(dictionary)
        self.softmaxes = Softmaxes(width, weight, excluded, config.softmaxes, config.output_dropout)
        self.register_buffer("temperature", torch.ones(()))

    def zero_states(self, batch: int) -> Tensor:
        return self.reader.zero_states(batch)

    def values_per_token(self) -> int:
        logits = self.config.softmaxes * len(self.dictionary)
        gates = self.config.num_layers * (5 + self.config.mogrifier_rounds) * self.reader.width
        return logits + gates

    def scale_dropout(self, factor: float) -> None:
        self.reader.dropout = factor * self.config.input_dropout
        self.reader.rnn.dropout = factor * self.config.inter_layer_dropout
        self.reader.rnn.state_dropout = factor * self.config.state_dropout
        self.softmaxes.dropout = factor * self.config.output_dropout

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: Tensor | None = None,
        incremental_state: Any = None,
        memory: Memory | None = None,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        """tokens [B, T] -> features [B, T, d]. The first states are in `memory`, or `encoder_out`, or a new line's.

        With `incremental_state`, only the positions that it has not yet seen are computed and returned.
        """
        batch = len(prev_output_tokens)
        memory = memory or (self.new_line(batch) if encoder_out is None else Memory(encoder_out))
        states = self.reader.zero_states(batch) if memory.states is None else memory.states
        if incremental_state is None:
            features, states = self.reader(prev_output_tokens, states)
            memory.states = states.detach()
            return features, None
        progress = self.get_incremental_state(incremental_state, "progress")
        if progress is None:
            progress = _Progress(states, self.reader.stepper(batch))
        outputs = []
        for tokens in prev_output_tokens[:, progress.position :].unbind(1):
            output, progress.states = progress.step(tokens, progress.states)
            outputs.append(output)
        progress.position += len(outputs)
        self.set_incremental_state(incremental_state, "progress", progress)
        return torch.stack(outputs, dim=1), None

    def logits(self, features: Tensor, temperature: float | Tensor) -> Tensor:
        return self.softmaxes(features, temperature)

    def max_positions(self) -> int:
        return NO_LIMIT

    def reorder_incremental_state(self, incremental_state: Any, new_order: Tensor) -> None:
        if progress := self.get_incremental_state(incremental_state, "progress"):
            progress.states = progress.states[new_order]
