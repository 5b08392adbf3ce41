"""What `cas_lstm_plugins.load` returns for a language model."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from cas_lstm_plugins.corpora.subwords import EOS, PAD, UNK
from cas_lstm_plugins.corpora.units import Vocabulary, prepare, prepare_prompt
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.sampling import sample
from cas_lstm_plugins.pipeline.batching import checked_lines, in_order, windows
from cas_lstm_plugins.pipeline.decoding import Decoding, Sampling, ScoredLine
from cas_lstm_plugins.pipeline.notices import Notices


class LanguageModel:
    """Each line stands alone: no state runs from one to the next. Several models average their probabilities."""

    def __init__(self, models: Sequence[Any], vocabulary: Vocabulary, unit: str, closed: bool) -> None:
        self._models, self._vocabulary, self._unit, self._closed = models, vocabulary, unit, closed
        self._device = next(models[0].parameters()).device
        self._limit = min(model.max_positions() for model in models)

    def score(self, lines: Iterable[str], *, batch_size: int = Decoding.batch_size) -> list[ScoredLine]:
        """The probability of each line, and of each of its tokens."""
        blocks = self._score_blocks([checked_lines(lines, self._unit == "byte")], Decoding(batch_size=batch_size))
        return list(itertools.chain.from_iterable(blocks))

    def generate(self, prompts: Iterable[str] = ("",), **options: Any) -> list[str]:
        """Each prompt with a continuation, to the end of the line. The keyword options are the fields of `Sampling`."""
        blocks = self._generate_blocks([checked_lines(prompts, self._unit == "byte")], Sampling(**options))
        return list(itertools.chain.from_iterable(blocks))

    def _encoded(
        self, blocks: Iterable[Iterable[str]], warn: bool, prompts: bool = False
    ) -> Iterator[list[tuple[int, str, list[int]]]]:
        """Windows of (number, line, tokens). Each block is answered before the next is read."""
        numbers = itertools.count(1)
        with Notices() as notices:
            for window in itertools.chain.from_iterable(map(windows, blocks)):
                lines = [(prepare_prompt if prompts else prepare)(line, self._unit) for line in window]
                rows = [(next(numbers), *row) for row in zip(window, self._vocabulary.encode(lines), strict=True)]
                for (number, _, tokens), line in zip(rows, lines, strict=True):
                    if len(tokens) >= self._limit:
                        raise UserError(
                            f"Line {number} has {len(tokens) + 1} tokens with its end, above the model's limit of "
                            f"{self._limit}. Split it, or raise --length-limit; time is cubic in length."
                        )
                    if UNK not in tokens:
                        continue
                    listing = ", ".join(map(repr, self._vocabulary.unknown(line)[:10]))
                    if self._closed:
                        raise UserError(f"Line {number} has {listing}, which this model cannot give. Remove that.")
                    if warn and listing:
                        notices.warn(
                            number, "has text that is not in the vocabulary", f"it reads {listing} as unknown."
                        )
                yield rows

    def _log_probs(self, sentences: Sequence[list[int]]) -> list[list[float]]:
        width = max(map(len, sentences))
        padded = torch.tensor([[EOS, *row, EOS, *[PAD] * (width - len(row))] for row in sentences], device=self._device)
        target = padded[:, 1:]
        previous = padded[:, :-1].masked_fill(target == PAD, PAD)
        each = [
            model(previous)[0].float().log_softmax(2).gather(2, target[..., None])[..., 0] for model in self._models
        ]
        mean = (torch.stack(each).logsumexp(0) - math.log(len(each))).tolist()
        return [row[: len(sentence) + 1] for row, sentence in zip(mean, sentences, strict=True)]

    def _score_blocks(
        self, blocks: Iterable[Iterable[str]], decoding: Decoding, warn: bool = True
    ) -> Iterator[list[ScoredLine]]:
        """`score` for a stream."""
        return (self._score_window(rows, decoding) for rows in self._encoded(blocks, warn))

    def _score_window(self, rows: list[tuple[int, str, list[int]]], decoding: Decoding) -> list[ScoredLine]:
        lengths = [len(tokens) for _, _, tokens in rows]
        found = in_order(lengths, decoding.batch_size, lambda batch: self._log_probs([rows[n][2] for n in batch]))
        results = []
        for (_, line, tokens), log_probs in zip(rows, found, strict=True):
            pieces = [self._vocabulary.pieces[token] for token in (*tokens, EOS)]
            surprisals = [abs(log_prob) / math.log(2) for log_prob in log_probs]
            results.append(ScoredLine(line, math.fsum(log_probs), len(pieces), tokens.count(UNK), pieces, surprisals))
        return results

    def _generate_blocks(self, blocks: Iterable[Iterable[str]], sampling: Sampling) -> Iterator[list[str]]:
        """`generate` for a stream."""
        seed = random.SystemRandom().getrandbits(64) if sampling.seed is None else sampling.seed
        with Notices() as notices:
            for rows in self._encoded(blocks, warn=True, prompts=True):
                for jobs in windows(itertools.product(rows, range(sampling.samples))):
                    draws = [random.Random(f"{seed} {number} {n}") for (number, _, _), n in jobs]
                    yield self._continue([row for row, _ in jobs], draws, sampling, notices)

    def _continue(
        self, rows: list[tuple[int, str, list[int]]], draws: list[random.Random], sampling: Sampling, notices: Notices
    ) -> list[str]:
        prompts = [tokens for _, _, tokens in rows]
        room = [self._limit - 1 - len(prompt) for prompt in prompts]
        limits = [min(most, sampling.max_tokens or most) for most in room]

        def work(batch: list[int]) -> list[list[int]]:
            own: list[Any] = [[part[n] for n in batch] for part in (prompts, limits, draws)]
            return sample(self._models, own[0], own[1], own[2], sampling.temperature, sampling.top_k, sampling.top_p)

        # Few lines run to the limit, so batches are sized for half of it.
        lengths = [len(prompt) + limit // 2 for prompt, limit in zip(prompts, limits, strict=True)]
        texts = []
        for (number, line, _), new, most in zip(rows, in_order(lengths, sampling.batch_size, work), room, strict=True):
            if len(new) == most:
                notices.warn(number, "reached the model's length limit", "it is cut short. --length-limit raises that.")
            text = prepare(prepare_prompt(line, self._unit) + self._vocabulary.surface(new), self._unit)
            texts.append(text.encode(errors="surrogateescape").decode(errors="replace"))
        return texts
