"""Dynamic evaluation (Krause, Kahembwe, Murray and Renals, 2018): learning from each window after scoring it."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.corpora.streams import Streams, Tokens
from cas_lstm_plugins.models.mogrifier.decoder import Memory, MogrifierDecoder
from cas_lstm_plugins.models.mogrifier.scoring import read

_ROWS_AT_ONCE = 64


class Adaptation(NamedTuple):
    lr: float
    decay: float
    epsilon: float
    window: int


@torch.enable_grad()
def gradient_rms(decoder: MogrifierDecoder, streams: Streams, batches: int, temperature: float) -> list[Tensor]:
    """Each weight's root mean square gradient over the first `batches` windows, for the loss of training."""
    weights, batches = list(decoder.parameters()), min(batches, len(streams))
    memories = {first: Memory() for first in range(0, streams.count, _ROWS_AT_ONCE)}
    squares = [torch.zeros_like(weight) for weight in weights]
    for index in range(batches):
        sums = [torch.zeros_like(weight) for weight in weights]
        for first, memory in memories.items():
            [window] = read(decoder, [streams.window_at(index, slice(first, first + _ROWS_AT_ONCE))], memory)
            loss = -decoder.log_probs(*window, temperature).sum() / streams.count
            torch._foreach_add_(sums, torch.autograd.grad(loss, weights))
        torch._foreach_addcmul_(squares, sums, sums)
    return [square.div_(batches).sqrt_() for square in squares]


@torch.enable_grad()
def adapting_log_probs(
    decoder: MogrifierDecoder, tokens: Tokens, temperature: float, rms: Sequence[Tensor], settings: Adaptation
) -> Tensor:
    """[1, N], for one stream. A copy of the decoder adapts; each window is scored before it is learnt from."""
    trained, decoder = [weight.detach() for weight in decoder.parameters()], copy.deepcopy(decoder)
    weights = list(decoder.parameters())
    mean = sum(part.sum().item() for part in rms) / sum(part.numel() for part in rms)
    steps = [-settings.lr / (part + settings.epsilon) for part in rms]
    decays = [(settings.decay / mean * part).clamp_(max=1) for part in rms]
    parts = []
    for window in read(decoder, Streams(tokens, 1, settings.window)):
        scores = decoder.log_probs(*window, temperature)
        parts.append(scores.detach())
        gradients = torch.autograd.grad(-scores.sum(), weights)
        with torch.no_grad():
            for weight, start, decay, step, gradient in zip(weights, trained, decays, steps, gradients, strict=True):
                weight.lerp_(start, decay).addcmul_(gradient, step)
    return torch.cat(parts, dim=1)
