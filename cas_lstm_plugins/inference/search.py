"""The one search: beams and seeded sampling, for any decoder or ensemble of decoders.

Shapes: B sentences with K hypotheses each, which stand side by side in N = B * K rows, and V symbols.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.inference.batching import mean_log_probs
from cas_lstm_plugins.inference.decoding import Sampling
from cas_lstm_plugins.models.base import DecoderOnly, EncoderDecoder, Stepper
from cas_lstm_plugins.text.vocabularies.subwords import BOS, EOS, PAD, UNK

# Weights are packed in two ways: for one sentence alone, where the cost of a call counts, and for a batch.
_FEW_ROWS = 8
_MANY_ROWS = 256
_BLOCK = 64  # values that share one maximum in `top_k`


class Hypothesis(NamedTuple):
    tokens: list[int]  # with no end-of-sentence
    log_prob: float  # with that of the end-of-sentence


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.topk(k)` for values [B, M], several times as fast if M is large.

    The k greatest values lie in the k blocks that have the greatest maxima, so only those blocks are ranked.
    """
    batch, width = values.shape
    blocks = width // _BLOCK
    if blocks <= 2 * k:
        return values.topk(k)
    maxima = values[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2)
    starts = _BLOCK * maxima.topk(k, sorted=False).indices
    in_blocks = (starts[..., None] + torch.arange(_BLOCK, device=values.device)).flatten(1)
    left_over = torch.arange(blocks * _BLOCK, width, device=values.device).expand(batch, -1)
    places = torch.cat([in_blocks, left_over], dim=1)
    best, chosen = values.gather(1, places).topk(k)
    return best, places.gather(1, chosen)


def draw_tokens(log_probs: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    """log_probs [B, V], up to a constant, and uniform numbers [B] -> tokens [B]."""
    if sampling.temperature == 0:
        return log_probs.argmax(1)
    probabilities = ((log_probs.double() - log_probs.amax(1, keepdim=True)) / sampling.temperature).softmax(1)
    if sampling.top_k or sampling.top_p < 1:
        symbols = log_probs.size(1)
        ranked, order = top_k(probabilities, min(sampling.top_k or symbols, symbols))
        running = ranked.cumsum(1)
        kept = ranked.masked_fill(running - ranked >= sampling.top_p * running[:, -1:], 0)
        probabilities = torch.zeros_like(probabilities).scatter(1, order, kept)
    running = probabilities.cumsum(1)
    return torch.searchsorted(running, uniform[:, None] * running[:, -1:], right=True)[:, 0]


class _Batch:
    """The sentences that are still being decoded, with every model's state and the rules on what may come next."""

    def __init__(
        self,
        models: Sequence[DecoderOnly | EncoderDecoder],
        steppers: Sequence[Stepper],
        source: Tensor | None,
        limits: Sequence[int],
    ) -> None:
        self.device = next(models[0].parameters()).device
        self.sentences = list(range(len(limits)))  # their places in the whole batch
        self.steps = 0
        self._limits = limits
        self._may_be_empty = source is None  # a translation says something
        self._not_text = torch.tensor([BOS, PAD, UNK], device=self.device)
        self._steppers = steppers
        self._states = [
            stepper.start(len(limits), model.encoder(source) if isinstance(model, EncoderDecoder) else None)
            for model, stepper in zip(models, steppers, strict=True)
        ]

    def log_probs(self, tokens: Tensor) -> Tensor:
        """Read tokens [N] -> the next ones' log-probabilities [B, K, V], with minus infinity for any ruled out."""
        by_model = [
            stepper.logits(state.step(tokens)).log_softmax(1, dtype=torch.float32)
            for stepper, state in zip(self._steppers, self._states, strict=True)
        ]
        log_probs = mean_log_probs(by_model).unflatten(0, (len(self.sentences), -1))
        log_probs.index_fill_(2, self._not_text, -torch.inf)
        for place, sentence in enumerate(self.sentences):
            if self.steps == self._limits[sentence]:
                log_probs[place, :, :EOS] = log_probs[place, :, EOS + 1 :] = -torch.inf
            elif self.steps == 0 and not self._may_be_empty:
                log_probs[place, :, EOS] = -torch.inf
        self.steps += 1
        return log_probs

    def is_at_limit(self, sentence: int) -> bool:
        """Whether the last step could only end this sentence."""
        return self.steps > self._limits[sentence]

    def go_on(self, places: list[int], rows: Tensor) -> None:
        """Keep the sentences at these places, with the hypotheses that continue from these old rows."""
        for state in self._states:
            state.reorder(rows)
        if len(places) < len(self.sentences):
            self.sentences = [self.sentences[place] for place in places]
            for state in self._states:
                state.keep_sources(rows.new_tensor(places))


class Search:
    """Decodes batches with the mean of the models' probabilities. It never writes the unknown symbol.

    The models are in evaluation mode, on one device. Their weights are packed on first use, and must then stay as
    they are.
    """

    def __init__(self, models: Sequence[DecoderOnly | EncoderDecoder]) -> None:
        self._models = models
        self._steppers: dict[int, list[Stepper]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Search, (self._models,)  # without the packed weights

    def _start(self, source: Tensor | None, limits: Sequence[int], size: int) -> _Batch:
        rows = _FEW_ROWS if len(limits) * size <= _FEW_ROWS else _MANY_ROWS
        if rows not in self._steppers:
            self._steppers[rows] = [model.decoder.stepper(rows) for model in self._models]
        return _Batch(self._models, self._steppers[rows], source, limits)

    @torch.no_grad()
    def beam(self, source: Tensor | None, limits: Sequence[int], size: int) -> list[list[Hypothesis]]:
        """Each sentence's finished hypotheses, the likeliest first. There are `size` of them, if so many exist.

        As in fairseq, a hypothesis finishes when its end is among the `size` best continuations of a step.

        Args:
            source: Padded tokens [B, S], or None for language models.
            limits: The most tokens in each sentence's hypotheses, without the end-of-sentence.
            size: The width of the beam.
        """
        batch = self._start(source, limits, size)
        finished: list[list[Hypothesis]] = [[] for _ in limits]
        history = torch.full((len(limits), 1), EOS, device=batch.device)  # [N, 1 + steps]
        scores = torch.zeros(len(limits), 1, device=batch.device)  # [B, K]
        while True:
            totals = batch.log_probs(history[:, -1]).add_(scores[..., None])
            count, width, symbols = totals.shape
            # Each hypothesis has only one end, so at least half of these candidates go on.
            scores, choices = top_k(totals.flatten(1), min(2 * size, width * symbols))
            tokens = choices % symbols
            parents = choices // symbols + width * torch.arange(count, device=batch.device)[:, None]

            ends = tokens == EOS
            ending = (ends & ~scores.isneginf())[:, :size].nonzero(as_tuple=True)
            ended = map(Hypothesis, history[parents[ending], 1:].tolist(), scores[ending].tolist())
            for place, hypothesis in zip(ending[0].tolist(), ended, strict=True):
                finished[batch.sentences[place]].append(hypothesis)
            going = [
                place
                for place, sentence in enumerate(batch.sentences)
                if len(finished[sentence]) < size and not batch.is_at_limit(sentence)
            ]
            if not going:
                return [sorted(found[:size], key=lambda hypothesis: -hypothesis.log_prob) for found in finished]

            kept = tokens.new_tensor(going)
            scores, best = scores.masked_fill(ends, -torch.inf)[kept].topk(min(size, scores.size(1)))
            rows = parents[kept].gather(1, best).flatten()
            history = torch.cat([history[rows], tokens[kept].gather(1, best).view(-1, 1)], dim=1)
            batch.go_on(going, rows)

    @torch.no_grad()
    def sample(
        self,
        source: Tensor | None,
        limits: Sequence[int],
        generators: Sequence[random.Random],
        sampling: Sampling,
        prompts: Sequence[Sequence[int]] | None = None,
    ) -> list[Hypothesis]:
        """A random hypothesis for each sentence, with the models' log-probability whatever the temperature.

        Args:
            source: Padded tokens [B, S], or None for language models.
            limits: The most new tokens in each hypothesis, without the end-of-sentence.
            generators: Each sentence's own random numbers, so that its sample does not depend on its batch.
            sampling: Gives the temperature, top-k and top-p.
            prompts: The tokens that each hypothesis follows. They are no part of the result.
        """
        prompts = prompts or [()] * len(limits)
        lengths = [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)]
        batch = self._start(source, lengths, size=1)
        written: list[list[int]] = [[] for _ in limits]
        totals = [0.0] * len(limits)
        tokens = torch.full((len(limits),), EOS, device=batch.device)
        while True:
            step = batch.steps
            log_probs = batch.log_probs(tokens)[:, 0]
            uniform = [generators[sentence].random() for sentence in batch.sentences]
            drawn = draw_tokens(log_probs, log_probs.new_tensor(uniform, dtype=torch.float64), sampling)
            drawn_log_probs = log_probs.gather(1, drawn[:, None])[:, 0]

            going = {}  # the next token at each place
            results = zip(batch.sentences, drawn.tolist(), drawn_log_probs.tolist(), strict=True)
            for place, (sentence, token, log_prob) in enumerate(results):
                if step < len(prompts[sentence]):
                    going[place] = prompts[sentence][step]
                    continue
                totals[sentence] += log_prob
                if token != EOS:
                    going[place] = token
                    written[sentence].append(token)
            if not going:
                return list(map(Hypothesis, written, totals))

            tokens = tokens.new_tensor(list(going.values()))
            if len(going) < len(batch.sentences):
                batch.go_on(list(going), tokens.new_tensor(list(going)))
