"""Each token's log-probability with the weights held still: with no dropout, or averaged over many masks."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from cas_lstm_plugins.corpora.streams import Streams
from cas_lstm_plugins.models.mogrifier.decoder import Memory, MogrifierDecoder

Windows = Iterable[tuple[Tensor, Tensor]]  # inputs and targets [B, T]
_PASSES_AT_ONCE = 16


def read(decoder: MogrifierDecoder, windows: Windows, memory: Memory | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Each window's features [B, T, d] and targets, with the state carried through."""
    memory, device = memory or Memory(), decoder.temperature.device
    for inputs, targets in windows:
        yield decoder.extract_features(inputs.to(device), memory=memory)[0], targets.to(device)


@torch.no_grad()
def log_probs(
    decoder: MogrifierDecoder, windows: Windows, temperatures: Sequence[float], memory: Memory | None = None
) -> Tensor:
    """[temperatures, B, all steps]."""
    parts = [
        torch.stack([decoder.log_probs(*window, temperature) for temperature in temperatures])
        for window in read(decoder, windows, memory)
    ]
    return torch.cat(parts, dim=2)


def with_dropout(decoder: MogrifierDecoder, scale: float) -> MogrifierDecoder:
    """A copy that drops at `scale` times the rates of training."""
    noisy = copy.deepcopy(decoder).train()
    noisy.scale_dropout(scale)
    return noisy


def mean_probability(passes: Iterable[Tensor]) -> Tensor:
    """Log-probabilities [any, N] of the same N tokens -> the logarithm of each token's mean probability [N]."""
    total, count = None, 0
    for part in passes:
        own = part.double().logsumexp(0)
        total, count = own if total is None else total.logaddexp(own), count + len(part)
    assert total is not None
    return total - math.log(count)


def dropout_passes(noisy: MogrifierDecoder, stream: Streams, temperature: float, passes: int) -> Iterator[Tensor]:
    """Whole passes over one stream, a few [rows, N] at a time, each with its own masks and state."""
    for done in range(0, passes, _PASSES_AT_ONCE):
        rows = min(_PASSES_AT_ONCE, passes - done)
        windows = ((inputs.expand(rows, -1), targets.expand(rows, -1)) for inputs, targets in stream)
        yield log_probs(noisy, windows, [temperature])[0]
