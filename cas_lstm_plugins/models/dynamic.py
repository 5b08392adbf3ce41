"""Dynamic evaluation (Krause, Kahembwe, Murray and Renals, 2018): learning from each window after scoring it."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.corpora.streams import Streams, Tokens
from cas_lstm_plugins.models.mogrifier import MogrifierDecoder
from cas_lstm_plugins.models.streaming import Memory, StreamDecoder, on_device, read, rows_at_once
from cas_lstm_plugins.ops import graphs
from cas_lstm_plugins.ops.fast_paths import Comparison, FastPath, relative_error

REPLAY = FastPath("replay", fallback="the eager update")

_ROWS_AT_ONCE_ON_CPU = 64
_CHECKED_WINDOWS = 2  # the second shows that the state and the weights were carried on
_TOLERANCE = 2e-2

_Step = Callable[[Tensor, Tensor], Tensor]  # a window's inputs and targets [1, T] -> its log-probabilities [1, T]


class Adaptation(NamedTuple):
    """The settings of dynamic evaluation."""

    lr: float
    decay: float  # towards the trained weights
    epsilon: float
    window: int  # tokens between updates


@torch.enable_grad()
def gradient_rms(decoder: StreamDecoder, streams: Streams, batches: int, temperature: float) -> list[Tensor]:
    """Each weight's root mean square gradient over the first `batches` windows, for the loss of training."""
    weights = list(decoder.parameters())
    batches = min(batches, len(streams))
    rows = rows_at_once(decoder, streams.window, on_cpu=_ROWS_AT_ONCE_ON_CPU)
    memories = {first: Memory() for first in range(0, streams.count, rows)}
    squares = [torch.zeros_like(weight) for weight in weights]
    for index in range(batches):
        sums = [torch.zeros_like(weight) for weight in weights]
        for first, memory in memories.items():
            [window] = read(decoder, [streams.window_at(index, slice(first, first + rows))], memory)
            loss = -decoder.log_probs(*window, temperature).sum() / streams.count
            torch._foreach_add_(sums, torch.autograd.grad(loss, weights))
        torch._foreach_addcmul_(squares, sums, sums)
    return [square.div_(batches).sqrt_() for square in squares]


class _AdaptingModel:
    """A copy of a decoder that learns from one stream. Its weights and states change in place, as a graph needs."""

    def __init__(self, decoder: StreamDecoder, temperature: float, rms: Sequence[Tensor], settings: Adaptation) -> None:
        self._decoder = copy.deepcopy(decoder)
        self._temperature = temperature
        self._trained = [weight.detach() for weight in decoder.parameters()]
        self._weights: list[Tensor] = list(self._decoder.parameters())
        self._states = decoder.zero_states(1)
        mean_rms = sum(part.sum().item() for part in rms) / sum(part.numel() for part in rms)
        self._rates = [-settings.lr / (part + settings.epsilon) for part in rms]
        self._decays = [(settings.decay / mean_rms * part).clamp_(max=1) for part in rms]

    @torch.enable_grad()
    def step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Score a window, and then learn from its gradient g. w0 are the trained weights.

        w <- w - lr g / (rms + epsilon) + min(1, decay rms / mean(rms)) (w0 - w)
        """
        memory = Memory(self._states)
        features = self._decoder(inputs, memory=memory)
        scores = self._decoder.log_probs(features, targets, self._temperature)
        gradients = torch.autograd.grad(-scores.sum(), self._weights)
        with torch.no_grad():
            assert memory.states is not None
            self._states.copy_(memory.states)
            parts = zip(self._weights, self._trained, self._decays, self._rates, gradients, strict=True)
            for weight, trained, decay, rate, gradient in parts:
                weight.lerp_(trained, decay).addcmul_(gradient, rate)
        return scores.detach()

    @torch.no_grad()
    def restart(self) -> None:
        """Go back to the trained weights and the zero state."""
        torch._foreach_copy_(self._weights, self._trained)
        self._states.zero_()

    def changes(self) -> list[Tensor]:
        """What it has learnt so far."""
        return [weight.detach() - trained for weight, trained in zip(self._weights, self._trained, strict=True)]


def _capture_step(model: _AdaptingModel, recorder: graphs.GraphRecorder, example: Tensor) -> _Step:
    """`model.step` from a graph, for windows shaped like the tokens `example`."""
    graph_inputs = example.clone()
    graph_targets = example.clone()
    replay = recorder.capture(lambda: model.step(graph_inputs, graph_targets))

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        if inputs.shape != example.shape:  # the text's last window
            return model.step(inputs, targets)
        graph_inputs.copy_(inputs)
        graph_targets.copy_(targets)
        return replay().clone()

    return step


def _compare(model: _AdaptingModel, replayed_step: _Step, windows: list[tuple[Tensor, Tensor]]) -> Comparison:
    device = windows[0][0].device

    def run(step: _Step) -> list[Tensor]:
        model.restart()
        with graphs.preserved_random_state(device):
            return [step(inputs, targets) for inputs, targets in windows]

    expected_scores = run(model.step)
    expected_changes = model.changes()
    error = relative_error(run(replayed_step), expected_scores)
    if any(change.any() for change in expected_changes):  # a rate of 0 changes nothing
        error += relative_error(model.changes(), expected_changes)
    return Comparison(error, _TOLERANCE, graphs.speedup(lambda: run(model.step), lambda: run(replayed_step), device))


def _fastest_step(model: _AdaptingModel, stream: Streams, device: torch.device, case: str) -> _Step:
    """Every pass adapts weights of its own, so passes cannot share a batch. A graph at least spares each its Python."""
    recorder = graphs.new_recorder(device) if len(stream) > _CHECKED_WINDOWS and REPLAY.enabled() else None
    if recorder is None:
        return model.step
    windows = list(on_device(itertools.islice(stream, _CHECKED_WINDOWS), device))
    replayed_step = functools.cache(lambda: _capture_step(model, recorder, example=windows[0][0]))
    try:
        if REPLAY.approved(case, lambda: _compare(model, replayed_step(), windows)):
            return replayed_step()
    except Exception as failure:  # drivers raise all kinds; a fault of the model itself returns in the eager step
        REPLAY.failed(case, failure)
    finally:
        model.restart()
    return model.step


def adapting_log_probs(
    decoder: StreamDecoder, tokens: Tokens, temperature: float, rms: Sequence[Tensor], settings: Adaptation
) -> Tensor:
    """Each token's log-probability [1, N]. A copy of the decoder adapts; a window is scored before it is learnt from.

    Args:
        decoder: in training mode, it adapts with dropout.
        tokens: the text [N], which is read as one stream.
        temperature: multiplies the logits.
        rms: from `gradient_rms`.
        settings: how fast and how often the weights change.
    """
    device = decoder.temperature.device
    stream = Streams(tokens, count=1, window=settings.window)
    model = _AdaptingModel(decoder, temperature, rms, settings)
    step: _Step = model.step
    if isinstance(decoder, MogrifierDecoder):  # a stack's range check must be read before the weights change
        case = f"dynamic evaluation {'with' if decoder.training else 'without'} dropout on {device}"
        step = _fastest_step(model, stream, device, case)
    return torch.cat([step(inputs, targets) for inputs, targets in on_device(stream, device)], dim=1)
