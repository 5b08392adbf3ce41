"""Language models that carry a state along a stream: their base class, and scoring with the weights held still."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cas_lstm_plugins.corpora.streams import Streams
from cas_lstm_plugins.models.base import Decoder, DecoderOnly, DecoderState, Encoded
from cas_lstm_plugins.ops.backends import without_compiling
from cas_lstm_plugins.ops.precision import no_autocast
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD

Windows = Iterable[tuple[Tensor, Tensor]]  # inputs and targets [B, T]
_PASSES_AT_ONCE_ON_CPU = 16  # more would only overflow the caches
_BYTES_PER_VALUE = 16  # a float32 logit or gate, and three copies on the way to its score
_SHARE_OF_MEMORY = 0.25
_TEMPERATURES = [round(1.06 - 0.02 * step, 2) for step in range(14)]
_TRIES_WITHOUT_GAIN = 2
_SAMPLED_STREAMS = 8
_SAMPLED_STEPS = 128


@dataclass
class Memory:
    """Carries states from one call to the next. No gradient crosses it."""

    states: Tensor | None = None  # [B, ...]; a row of zeros is the start of a stream, and None is all zeros


class StreamState(DecoderState):
    """What the `Stepper` of a `StreamDecoder` starts."""

    @abstractmethod
    def recurrent_states(self) -> Tensor:
        """The states [N, ...] as `Memory` holds them, but for any stack and its reading."""


class StreamDecoder(Decoder):
    """A decoder whose `forward(tokens, memory=...)` can go on from where its last call ended."""

    carries_state = True  # False if this model's options rule that out
    temperature: Tensor  # multiplies the logits, outside training
    starts_warm = False  # whether a line on its own is read from the mean state at a line's end, or else from zeros
    _line_start: Tensor | None  # that state [1, ...], once a line has needed it

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_line_start", None, persistent=False)

    @abstractmethod
    def forward(self, tokens: Tensor, source: Encoded | None = None, memory: Memory | None = None) -> Tensor:
        """tokens [B, T] -> features [B, T, d]. It starts from any `memory`, and leaves its last states there."""

    @abstractmethod
    def zero_states(self, batch: int) -> Tensor:
        """The states [B, ...] at the start of a stream."""

    def new_line(self, batch: int) -> Memory:
        """The memory with which lines start on their own. A call that is given no memory uses this."""
        if not self.starts_warm:
            return Memory()
        if self._line_start is None:
            # On a copy and on the portable back end, so that precision, dropout, hooks and earlier work cannot sway it.
            with torch.inference_mode(False), torch.no_grad(), no_autocast(self.temperature), without_compiling():
                writer = copy.deepcopy(self).eval()
                writer.starts_warm = False
                self._line_start = self.with_empty_stack(writer._mean_state_at_line_end())
        return Memory(self._line_start.repeat_interleave(batch, dim=0))

    def with_empty_stack(self, states: Tensor) -> Tensor:
        """What `StreamState.recurrent_states` gave -> states as `Memory` holds them. Stacks have no mean."""
        return states

    def _mean_state_at_line_end(self) -> Tensor:
        """[1, ...], for a model that was trained on a stream.

        Such a model has seldom seen the zero state, from which a first word costs it bits too many. A stored model
        has no training text, so it writes some, from a fixed seed. Each state counts by the probability that the line
        ends there. The start symbol, which is the end of a line, is then read as it was in training.
        """
        generator = torch.Generator().manual_seed(0)
        device = self.temperature.device
        stepper = self.stepper(_SAMPLED_STREAMS)
        state = stepper.start(_SAMPLED_STREAMS, None)
        assert isinstance(state, StreamState)
        tokens = torch.full((_SAMPLED_STREAMS,), EOS)
        states = []
        end_log_probs = []
        for _ in range(_SAMPLED_STEPS):
            log_probs = stepper.logits(state.step(tokens.to(device))).float().log_softmax(1)
            states.append(state.recurrent_states())
            end_log_probs.append(log_probs[:, EOS].clone())  # a view would keep the whole distribution
            tokens = torch.multinomial(log_probs.exp().cpu(), 1, generator=generator)[:, 0]  # alike on every device
        shares = torch.cat(end_log_probs).softmax(0).to(states[0].dtype)
        return torch.tensordot(shares, torch.cat(states), dims=1)[None]

    @abstractmethod
    def values_per_token(self) -> int:
        """About how many numbers the model holds for each token of a window."""

    @abstractmethod
    def scale_dropout(self, factor: float) -> None:
        """Set every rate to `factor` times the one that the model was trained with."""

    @abstractmethod
    def logits_at(self, features: Tensor, temperature: float | Tensor) -> Tensor:
        """[..., d] -> logits [..., V], times `temperature`."""

    def logits(self, features: Tensor) -> Tensor:
        return self.logits_at(features, 1.0 if self.training else self.temperature)

    def log_probs(self, features: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """features [B, T, d], targets [B, T] -> each target's log-probability [B, T]; 0 for padding."""
        log_probs = self.logits_at(features, temperature).float().log_softmax(2)
        scores = log_probs.gather(2, targets[..., None])[..., 0]
        return scores.masked_fill(targets == PAD, 0)


def carries_state(model: nn.Module) -> bool:
    """Whether this is a language model that can read a stream a window at a time."""
    return isinstance(model, DecoderOnly) and isinstance(model.decoder, StreamDecoder) and model.decoder.carries_state


def read(decoder: StreamDecoder, windows: Windows, memory: Memory | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Each window's features [B, T, d] and targets, with the state carried through."""
    memory = memory or Memory()
    for inputs, targets in on_device(windows, decoder.temperature.device):
        yield decoder(inputs, memory=memory), targets


def on_device(windows: Windows, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Without waiting for the device, so that the host prepares one window while the last is being read."""
    for inputs, targets in windows:
        yield inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True)


@torch.no_grad()
def log_probs(
    decoder: StreamDecoder, windows: Windows, temperatures: Sequence[float], memory: Memory | None = None
) -> Tensor:
    """Each target's log-probability at each temperature: [temperatures, B, all steps]. A window is one scan."""
    parts = [
        torch.stack([decoder.log_probs(*window, temperature) for temperature in temperatures])
        for window in read(decoder, windows, memory)
    ]
    return torch.cat(parts, dim=2)


def with_dropout(decoder: StreamDecoder, scale: float) -> StreamDecoder:
    """A copy that drops at `scale` times the rates of training."""
    noisy = copy.deepcopy(decoder).train()
    noisy.scale_dropout(scale)
    return noisy


def mean_probability(passes: Iterable[Tensor]) -> Tensor:
    """Log-probabilities [any, N] of the same N tokens -> the logarithm of each token's mean probability [N]."""
    total = None
    count = 0
    for rows in passes:
        summed = rows.double().logsumexp(0)
        total = summed if total is None else total.logaddexp(summed)
        count += len(rows)
    assert total is not None
    return total - math.log(count)


def rows_at_once(decoder: StreamDecoder, window: int, on_cpu: int) -> int:
    """How many rows of `window` tokens to put in a batch. A GPU gets as many as a share of its memory holds.

    The share is of all its memory, not of what is free, so that a seed always gives the same masks on one card.
    """
    device = decoder.temperature.device
    if device.type != "cuda":
        return on_cpu
    budget = _SHARE_OF_MEMORY * torch.cuda.get_device_properties(device).total_memory
    return max(1, int(budget / (window * decoder.values_per_token() * _BYTES_PER_VALUE)))


def dropout_passes(noisy: StreamDecoder, stream: Streams, temperature: float, passes: int) -> Iterator[Tensor]:
    """Whole passes over one stream, as the rows of a batch [rows, N], each with its own masks and state."""
    at_once = rows_at_once(noisy, stream.window, on_cpu=_PASSES_AT_ONCE_ON_CPU)
    for done in range(0, passes, at_once):
        rows = min(at_once, passes - done)
        windows = on_device(stream, noisy.temperature.device)
        repeated = ((inputs.expand(rows, -1), targets.expand(rows, -1)) for inputs, targets in windows)
        yield log_probs(noisy, repeated, [temperature])[0]


@torch.no_grad()
def best_temperature(decoder: StreamDecoder, streams: Streams) -> float:
    """The factor on the logits that suits these streams, for a decoder in evaluation mode.

    It tries 1.06, 1.04 and so on down to 0.80, and stops after two in a row that bring no gain.
    """
    windows = list(read(decoder, streams))
    best = 1.0
    highest_total = -math.inf
    misses = 0
    for temperature in _TEMPERATURES:
        sums = [decoder.log_probs(features, targets, temperature).sum() for features, targets in windows]
        total = torch.stack(sums).double().sum().item()  # one wait for the device, not one for each window
        if total > highest_total:
            best = temperature
            highest_total = total
            misses = 0
        else:
            misses += 1
        if misses == _TRIES_WITHOUT_GAIN:
            break
    return best
