"""What the recurrent language models share, so that one task trains them on a stream and one reader scores it."""

from dataclasses import dataclass
from typing import Any

import torch
from fairseq.models import FairseqIncrementalDecoder
from torch import Tensor

from cas_lstm_plugins.corpora.subwords import EOS

_SAMPLED_STREAMS = 8
_SAMPLED_STEPS = 128


@dataclass
class Memory:
    """Carries states from one call to the next. No gradient crosses it."""

    states: Tensor | None = None  # [B, ...]; a row of zeros is the start of a stream, and None is all zeros


class StreamDecoder(FairseqIncrementalDecoder):
    """A decoder whose `extract_features(tokens, memory=...)` can go on from where its last call ended."""

    carries_state = True  # False if this model's options rule that out
    temperature: Tensor  # multiplies the logits, outside training
    line_start: Tensor | None = None  # the states [1, ...] from which a line on its own is read; None is zeros

    def zero_states(self, batch: int) -> Tensor:
        """The states [B, ...] at the start of a stream."""
        raise NotImplementedError

    def new_line(self, batch: int) -> Memory:
        """The memory with which lines start on their own. A call that is given no memory uses this."""
        return Memory(None if self.line_start is None else self.line_start.repeat_interleave(batch, dim=0))

    def without_stack(self, states: Tensor) -> Tensor:
        """states [B, ...] with any stack emptied, since stacks have no mean."""
        return states

    @torch.no_grad()
    def find_line_start(self) -> None:
        """For a model that was trained on a stream: set `line_start` to its mean state where a line ends.

        Such a model has seldom seen the zero state, from which a first word costs it bits too many. A stored model
        has no training text, so it writes some, from a fixed seed. Each state counts by the probability that the line
        ends there. The start symbol, which is the end of a line, is then read as it was in training.
        """
        generator = torch.Generator().manual_seed(0)
        device = self.temperature.device
        tokens = torch.full((_SAMPLED_STREAMS, 1), EOS)
        memory = Memory()
        states = []
        end_log_probs = []
        for _ in range(_SAMPLED_STEPS):
            features, _ = self.extract_features(tokens.to(device), memory=memory)
            log_probs = self.logits(features[:, 0], self.temperature).float().log_softmax(1)
            assert memory.states is not None
            states.append(self.without_stack(memory.states))
            end_log_probs.append(log_probs[:, EOS].clone())  # a view would keep the whole distribution
            tokens = torch.multinomial(log_probs.exp().cpu(), 1, generator=generator)  # alike on every device
        shares = torch.cat(end_log_probs).softmax(0).to(states[0].dtype)
        self.line_start = torch.tensordot(shares, torch.cat(states), dims=1)[None]

    def values_per_token(self) -> int:
        """About how many numbers the model holds for each token of a window."""
        raise NotImplementedError

    def scale_dropout(self, factor: float) -> None:
        """Set every rate to `factor` times the one that the model was trained with."""
        raise NotImplementedError

    def logits(self, features: Tensor, temperature: float | Tensor) -> Tensor:
        """[..., d] -> logits [..., V], times `temperature`."""
        raise NotImplementedError

    def forward(self, prev_output_tokens: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        """As `extract_features`, with logits [B, T, V] in place of the features."""
        features, _ = self.extract_features(prev_output_tokens, *args, **kwargs)
        return self.output_layer(features), None

    def output_layer(self, features: Tensor, **unused: Any) -> Tensor:
        """[..., d] -> logits [..., V]."""
        return self.logits(features, 1.0 if self.training else self.temperature)

    def log_probs(self, features: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """features [B, T, d], targets [B, T] -> each target's log-probability [B, T]; 0 for padding."""
        log_probs = self.logits(features, temperature).float().log_softmax(2)
        scores = log_probs.gather(2, targets[..., None])[..., 0]
        return scores.masked_fill(targets == self.dictionary.pad(), 0)


def carries_state(model: Any) -> bool:
    """Whether this is a language model that can read a stream a window at a time."""
    decoder = getattr(model, "decoder", None)
    return not hasattr(model, "encoder") and isinstance(decoder, StreamDecoder) and decoder.carries_state
