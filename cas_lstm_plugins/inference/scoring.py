"""Log-probabilities of tokens from one language model or several, in batches or along a stream."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.batching import map_batches, mean_log_probs, padded
from cas_lstm_plugins.models.streaming import Memory, carries_state
from cas_lstm_plugins.text.vocabularies.subwords import EOS

_TOKENS_AT_ONCE = 2048


def _distributions(model: Any, previous: Tensor, memory: Memory | None) -> Iterator[Tensor]:
    """previous [B, T] -> the next token's log-probabilities [B, some steps, V], until all steps are done."""
    if not carries_state(model):
        yield model(previous).float().log_softmax(2)
        return
    decoder = model.decoder
    memory = memory or decoder.new_line(len(previous))
    steps = max(1, _TOKENS_AT_ONCE // len(previous))  # a window at a time, for lines of any length
    for window in previous.split(steps, dim=1):
        yield decoder.logits(decoder(window, memory=memory)).float().log_softmax(2)


def _pick(model: Any, previous: Tensor, target: Tensor, memory: Memory | None, token_set: Tensor | None) -> Tensor:
    """previous and target [B, T] -> [B, T, 1] for the target, or with a token set [S], [B, T, 2] for that as well."""
    parts = []
    done = 0
    for log_probs in _distributions(model, previous, memory):
        steps = log_probs.size(1)
        columns = [log_probs.gather(2, target[:, done : done + steps, None])]
        if token_set is not None:
            columns.append(log_probs.index_select(2, token_set).logsumexp(2, keepdim=True))
        parts.append(torch.cat(columns, dim=2))
        done += steps
    return torch.cat(parts, dim=1)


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
        self._device = next(models[0].parameters()).device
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

    @torch.no_grad()
    def _score(self, lines: Sequence[list[int]]) -> list[list[list[float]]]:
        previous = padded([[EOS, *line] for line in lines], self._device)
        target = padded([[*line, EOS] for line in lines], self._device)
        by_model = [
            _pick(model, previous, target, memory, self._token_set)
            for model, memory in zip(self._models, self._memories, strict=True)
        ]
        rows = mean_log_probs(by_model).transpose(1, 2).tolist()
        return [[column[: len(line) + 1] for column in row] for row, line in zip(rows, lines, strict=True)]
