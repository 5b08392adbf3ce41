"""Log-probabilities of tokens from one language model or several, in batches or along a stream."""

import itertools
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.batching import inference, map_batches, mean_log_probs, padded
from cas_lstm_plugins.inference.ranking import choose_ranking
from cas_lstm_plugins.models.base import DecoderOnly, Stepper
from cas_lstm_plugins.models.streaming import Memory, StreamDecoder, carries_state
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD

_TOKENS_AT_ONCE = 2048
_TOKENS_WORTH_PACKING = 512  # of a batch; for fewer, packing a transformer's weights takes longer than it saves

# An int8 model always runs packed, and its weights never change, so all its scorers share one packing.
_int8_steppers: MutableMapping[DecoderOnly, Stepper] = weakref.WeakKeyDictionary()


def warm_start(models: Sequence[Any]) -> bool | None:
    """For the field of that name in a result."""
    return any(carries_state(model) and model.decoder.starts_warm for model in models) or None


class TokenScorer:
    """Scores lines of tokens. An ensemble averages its models' probabilities.

    Args:
        models: The language models.
        batch_size: Lines at once.
        continuous: Whether each line is read after all that this scorer was given before. The first then starts
            from the zero state, as in the evaluation of a stream.
        token_set: Tokens whose total probability at each step is wanted too.
    """

    def __init__(
        self, models: Sequence[Any], batch_size: int, continuous: bool = False, token_set: Sequence[int] | None = None
    ) -> None:
        if continuous and not all(map(carries_state, models)):
            raise UserError(
                "Only the mogrifier_lm models and stack_rnn_lm_stream carry state from line to line. "
                "Leave out --continuous."
            )
        self._models = models
        self._batch_size = batch_size
        self._weight = next(models[0].parameters())
        self._device = self._weight.device
        self._steppers: dict[DecoderOnly, Stepper] = {}
        self._memories = [Memory() if continuous else None for _ in models]
        self._continuous = continuous
        self._token_set = None if token_set is None else torch.tensor(token_set, device=self._device)

    def start_text(self) -> None:
        """Have a continuous scorer forget all that it has read, and start the next line as if it stood alone."""
        self._memories = [model.decoder.new_line(1) for model in self._models]

    def __call__(self, lines: Sequence[list[int]]) -> list[list[list[float]]]:
        """For each line, the log-probabilities of its tokens and its end; and then those of the token set, if any."""
        if not self._continuous:
            lengths = [len(line) for line in lines]
            return map_batches(lengths, self._batch_size, lambda batch: self._score([lines[n] for n in batch]))
        if not lines:
            return []
        joined = [token for line in lines for token in (*line, EOS)]
        [columns] = self._score([joined[:-1]])
        ends = itertools.accumulate(len(line) + 1 for line in lines)
        return [[column[start:end] for column in columns] for start, end in itertools.pairwise([0, *ends])]

    def _read(
        self, model: DecoderOnly, previous: Tensor, memory: Memory | None, is_compiled: bool
    ) -> Iterator[tuple[Callable[[Tensor], Tensor], Tensor]]:
        """previous [B, T] -> an output layer and its features [B, some steps, d], until all steps are done."""
        decoder = model.decoder
        if isinstance(decoder, StreamDecoder) and decoder.carries_state:
            memory = memory or decoder.new_line(len(previous))
            steps = max(1, _TOKENS_AT_ONCE // len(previous))  # a window at a time, for lines of any length
            yield from ((decoder.logits, decoder(window, memory=memory)) for window in previous.split(steps, dim=1))
        elif isinstance(decoder, StreamDecoder) or not (is_compiled and self._is_worth_packing(model, previous)):
            yield decoder.logits, decoder(previous)
        else:
            steppers = _int8_steppers if model.is_int8 else self._steppers
            if model not in steppers:
                steppers[model] = decoder.stepper(previous.numel())
            yield steppers[model].logits, (steppers[model].read or decoder)(previous, None)

    def _is_worth_packing(self, model: DecoderOnly, previous: Tensor) -> bool:
        return model.is_int8 or model in self._steppers or previous.numel() >= _TOKENS_WORTH_PACKING

    def _pick(
        self, model: DecoderOnly, previous: Tensor, target: Tensor, memory: Memory | None, is_compiled: bool
    ) -> Tensor:
        """previous and target [B, T] -> [B, T, 1] for the target, or [B, T, 2] for the token set as well."""
        picked = torch.zeros(*target.shape, 1 if self._token_set is None else 2)
        done = 0
        for output, features in self._read(model, previous, memory, is_compiled):
            steps = slice(done, done + features.size(1))
            is_real = target[:, steps] != PAD
            tokens = target[:, steps][is_real].numpy()
            real_features = features[is_real.to(self._device)]
            picked[:, steps][is_real] = choose_ranking(is_compiled).log_probs(
                output, real_features, tokens, self._token_set
            )
            done = steps.stop
        return picked

    def _score(self, lines: Sequence[list[int]]) -> list[list[list[float]]]:
        previous = padded([[EOS, *line] for line in lines], self._device)
        target = padded([[*line, EOS] for line in lines], torch.device("cpu"))
        with inference(self._weight, target.numel()) as is_compiled:
            by_model = [
                self._pick(model, previous, target, memory, is_compiled)
                for model, memory in zip(self._models, self._memories, strict=True)
            ]
        rows = mean_log_probs(by_model).transpose(1, 2).tolist()
        return [[column[: len(line) + 1] for column in row] for row, line in zip(rows, lines, strict=True)]
