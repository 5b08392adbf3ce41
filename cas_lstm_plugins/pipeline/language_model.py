"""What `cas_lstm_plugins.load` returns for a language model."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cas_lstm_plugins.corpora.streams import Tokens
from cas_lstm_plugins.corpora.subwords import EOS, UNK
from cas_lstm_plugins.corpora.units import Vocabulary, prepare, prepare_prompt
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.mogrifier.decoder import Memory, MogrifierDecoder
from cas_lstm_plugins.models.mogrifier.scoring import log_probs
from cas_lstm_plugins.models.sampling import sample
from cas_lstm_plugins.pipeline.batching import in_order, mean_log_probs, padded
from cas_lstm_plugins.pipeline.decoding import Decoding, Sampling, ScoredLine
from cas_lstm_plugins.pipeline.lines import checked_lines, windows
from cas_lstm_plugins.pipeline.notices import Notices

_TOKENS_AT_ONCE = 2048
_UNASKED_TOKENS = 1000  # where a line ends if neither the model nor the caller has a limit


class LanguageModel:
    """Each line stands alone unless `continuous` is asked for. Several models average their probabilities.

    `score` and `generate` are the public interface. The rest serves casctl, and may change.
    """

    def __init__(self, models: Sequence[Any], vocabulary: Vocabulary, unit: str, closed: bool) -> None:
        self.models, self._vocabulary, self._unit, self._closed = models, vocabulary, unit, closed
        self._device = next(models[0].parameters()).device
        self._limit = min(model.max_positions() for model in models)
        self._carries_state = all(isinstance(model.decoder, MogrifierDecoder) for model in models)

    def score(
        self, lines: Iterable[str], *, batch_size: int = Decoding.batch_size, continuous: bool = False
    ) -> list[ScoredLine]:
        """The probability of each line, and of each of its tokens. With `continuous`, given all lines before it."""
        blocks = [checked_lines(lines, self._unit == "byte")]
        return list(
            itertools.chain.from_iterable(self.score_blocks(blocks, Decoding(batch_size=batch_size), continuous))
        )

    def generate(self, prompts: Iterable[str] = ("",), **options: Any) -> list[str]:
        """Each prompt with a continuation, to the end of the line. The keyword options are the fields of `Sampling`."""
        blocks = self.generate_blocks([checked_lines(prompts, self._unit == "byte")], Sampling(**options))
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
                    if UNK not in tokens or not (warn or self._closed):
                        continue
                    listing = ", ".join(map(repr, self._vocabulary.unknown(line)[:10]))
                    if self._closed:
                        raise UserError(f"Line {number} has {listing}, which this model cannot give. Remove that.")
                    if listing:
                        notices.warn(
                            number, "has text that is not in the vocabulary", f"it reads {listing} as unknown."
                        )
                yield rows

    def stream(self, lines: Iterable[str]) -> Tokens:
        """All lines' tokens end to end, each line with its end-of-sentence."""
        rows = itertools.chain.from_iterable(self._encoded([lines], warn=False))
        return np.fromiter((token for _, _, tokens in rows for token in (*tokens, EOS)), np.int32)

    def _log_probs(self, sentences: Sequence[list[int]], memories: Sequence[Memory] | None = None) -> list[list[float]]:
        previous = padded([[EOS, *row] for row in sentences], self._device)
        target = padded([[*row, EOS] for row in sentences], self._device)
        each = []
        for n, model in enumerate(self.models):
            if isinstance(decoder := model.decoder, MogrifierDecoder):  # a window at a time, for lines of any length
                steps = max(1, _TOKENS_AT_ONCE // len(target))
                pieces = zip(previous.split(steps, dim=1), target.split(steps, dim=1), strict=True)
                each.append(
                    log_probs(decoder, pieces, [decoder.temperature.item()], memories[n] if memories else None)[0]
                )
            else:
                each.append(model(previous)[0].float().log_softmax(2).gather(2, target[..., None])[..., 0])
        return [row[: len(own) + 1] for row, own in zip(mean_log_probs(each).tolist(), sentences, strict=True)]

    def score_blocks(
        self, blocks: Iterable[Iterable[str]], decoding: Decoding, continuous: bool = False, warn: bool = True
    ) -> Iterator[list[ScoredLine]]:
        """`score` for a stream."""
        if continuous and not self._carries_state:
            raise UserError("Only the mogrifier_lm models carry state from line to line. Leave out --continuous.")
        memories = [Memory() for _ in self.models] if continuous else None
        return (self._score_window(rows, decoding, memories) for rows in self._encoded(blocks, warn))

    def _score_window(
        self, rows: list[tuple[int, str, list[int]]], decoding: Decoding, memories: Sequence[Memory] | None
    ) -> list[ScoredLine]:
        lengths = [len(tokens) for _, _, tokens in rows]
        if memories:
            whole = iter(self._log_probs([[token for row in rows for token in (*row[2], EOS)][:-1]], memories)[0])
            found = [list(itertools.islice(whole, length + 1)) for length in lengths]
        else:
            found = in_order(lengths, decoding.batch_size, lambda batch: self._log_probs([rows[n][2] for n in batch]))
        results = []
        for (_, line, tokens), own in zip(rows, found, strict=True):
            pieces = [self._vocabulary.pieces[token] for token in (*tokens, EOS)]
            surprisals = [abs(log_prob) / math.log(2) for log_prob in own]
            results.append(ScoredLine(line, math.fsum(own), len(pieces), tokens.count(UNK), pieces, surprisals))
        return results

    def generate_blocks(self, blocks: Iterable[Iterable[str]], sampling: Sampling) -> Iterator[list[str]]:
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
        cut_short = ("reached the model's length limit", "it is cut short. --length-limit raises that.")
        if self._carries_state and not sampling.max_tokens:
            room = [_UNASKED_TOKENS] * len(prompts)
            cut_short = (f"reached {_UNASKED_TOKENS} new tokens", "it is cut short. --max-tokens raises that.")
        limits = [min(most, sampling.max_tokens or most) for most in room]

        def work(batch: list[int]) -> list[list[int]]:
            own: list[Any] = [[part[n] for n in batch] for part in (prompts, limits, draws)]
            return sample(self.models, own[0], own[1], own[2], sampling.temperature, sampling.top_k, sampling.top_p)

        # Few lines run to the limit, so batches are sized for half of it. A recurrent state does not grow at all.
        lengths = [
            len(own) + limit // 2 * (not self._carries_state) for own, limit in zip(prompts, limits, strict=True)
        ]
        texts = []
        for (number, line, _), new, most in zip(rows, in_order(lengths, sampling.batch_size, work), room, strict=True):
            if len(new) == most:
                notices.warn(number, *cut_short)
            text = prepare(prepare_prompt(line, self._unit) + self._vocabulary.surface(new), self._unit)
            texts.append(text.encode(errors="surrogateescape").decode(errors="replace"))
        return texts
