"""The one search: beams and seeded sampling, for any decoder or ensemble of decoders.

Shapes: B sentences with K hypotheses each, which stand side by side in N = B * K rows, and V symbols.
Only the models' states and the logits are on the device. The host keeps the hypotheses.
"""

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.inference.batching import inference, map_batches, mean_log_probs, padded
from cas_lstm_plugins.inference.decoding import Sampling
from cas_lstm_plugins.inference.ranking import Array, Ranking, choose_ranking
from cas_lstm_plugins.models.base import DecoderOnly, Encoded, EncoderDecoder, Stepper
from cas_lstm_plugins.ops.linear import kernels_pay
from cas_lstm_plugins.text.vocabularies.subwords import BOS, EOS, PAD, UNK

# For torch, weights are packed in two ways: for one sentence alone, where the cost of a call counts, and for a batch.
_FEW_ROWS = 8
_MANY_ROWS = 256
_Item = TypeVar("_Item")


class Hypothesis(NamedTuple):
    tokens: list[int]  # with no end-of-sentence
    log_prob: float  # with that of the end-of-sentence


class _Packed(NamedTuple):
    """A model with its weights packed."""

    encoder: Callable[[Tensor], Encoded] | None
    stepper: Stepper

    def encode(self, source: Tensor | None) -> Encoded | None:
        return None if self.encoder is None or source is None else self.encoder(source)

    def read(self, tokens: Tensor, source: Tensor | None) -> Tensor:
        """tokens [B, T], padded on the right -> the decoder's features [B, T, d]."""
        if self.stepper.read:
            return self.stepper.read(tokens, self.encode(source))
        state = self.stepper.start(len(tokens), self.encode(source))
        return torch.stack([state.step(column) for column in tokens.t().contiguous()], dim=1)


class _Batch:
    """The sentences that are still being decoded, with every model's state and the rules on what may come next."""

    def __init__(
        self,
        models: Sequence[_Packed],
        ranking: Ranking,
        source: Tensor | None,
        limits: Sequence[int],
        device: torch.device,
    ) -> None:
        self.ranking = ranking
        self.sentences = np.arange(len(limits))  # their places in the whole batch
        self.steps = 0
        self._device = device
        self._limits = np.array(limits)
        self._shortest_limit = min(limits)
        self._may_be_empty = source is None  # a translation says something
        self._outputs = [model.stepper.logits for model in models]
        self._states = [model.stepper.start(len(limits), model.encode(source)) for model in models]

    def _on_device(self, indices: Array) -> Tensor:
        return torch.from_numpy(indices).to(self._device)

    def step(self, tokens: Array) -> tuple[Tensor, Array]:
        """Read tokens [N] -> the next ones' logits [N, V], and what to subtract [N] for log-probabilities.

        A token that is ruled out has minus infinity, and the others keep their probabilities.
        """
        read = self._on_device(tokens)
        by_model = [output(state.step(read)).float() for output, state in zip(self._outputs, self._states, strict=True)]
        if len(by_model) == 1:
            logits = by_model[0].contiguous()
            log_totals = self.ranking.log_sum_exp(logits)
        else:  # the logarithm of the sum of their probabilities
            logits = functools.reduce(torch.logaddexp, (own.log_softmax(1) for own in by_model))
            log_totals = np.full(len(logits), np.log(len(by_model)), np.float32)

        self._rule_out(logits.numpy() if logits.is_cpu else logits)  # NumPy's indexing costs far less
        self.steps += 1
        return logits, log_totals

    def _rule_out(self, logits: Tensor | Array) -> None:
        for symbol in (BOS, PAD, UNK):
            logits[:, symbol] = -np.inf
        if self.steps == 0 and not self._may_be_empty:
            logits[np.flatnonzero(self._limits).tolist(), EOS] = -np.inf
        if self.steps >= self._shortest_limit:
            width = len(logits) // len(self._limits)
            for place in np.flatnonzero(self._limits == self.steps).tolist():
                own = logits[place * width : (place + 1) * width]
                own[:, :EOS] = own[:, EOS + 1 :] = -np.inf

    def has_room(self) -> Array:
        """For each sentence, whether the last step could do more than end it."""
        return self.steps <= self._limits

    def go_on(self, places: Array, rows: Array) -> None:
        """Keep the sentences at these places, with the hypotheses that continue from these old rows."""
        order = self._on_device(rows)
        for state in self._states:
            state.reorder(order)
        if len(places) < len(self.sentences):
            self.sentences = self.sentences[places]
            self._limits = self._limits[places]
            for state in self._states:
                state.keep_sources(self._on_device(places))


def _beam_search(batch: _Batch, size: int) -> list[list[Hypothesis]]:
    finished: list[list[Hypothesis]] = [[] for _ in batch.sentences]
    missing = np.full(len(finished), size)  # [B]: the hypotheses that are still to finish
    history = np.full((len(finished), 1), EOS)  # [N, 1 + steps]
    scores = np.zeros((len(finished), 1), np.float32)  # [B, K]
    while True:
        logits, log_totals = batch.step(history[:, -1].copy())
        width = scores.shape[1]
        symbols = logits.size(1)
        # Each hypothesis has only one end, so at least half of these candidates go on.
        count = min(2 * size, width * symbols)
        scores, choices = batch.ranking.best_sums(logits, scores - log_totals.reshape(scores.shape), count)
        parents, tokens = np.divmod(choices, symbols)

        ends = tokens == EOS
        for place, rank in zip(*np.nonzero(ends[:, :size]), strict=True):
            if scores[place, rank] != -np.inf:
                written = history[place * width + parents[place, rank], 1:].tolist()
                finished[batch.sentences[place]].append(Hypothesis(written, float(scores[place, rank])))
                missing[place] -= 1
        [going] = np.nonzero((missing > 0) & batch.has_room())
        if not len(going):
            return [sorted(found[:size], key=lambda hypothesis: -hypothesis.log_prob) for found in finished]

        scores[ends] = -np.inf
        kept = going[:, None], ends[going].argsort(axis=1, kind="stable")[:, :size]  # the best that do not end
        rows = (parents[kept] + width * going[:, None]).ravel()
        history = np.concatenate([history[rows], tokens[kept].reshape(-1, 1)], axis=1)
        scores = scores[kept]
        missing = missing[going]
        batch.go_on(going, rows)


def _sample(
    batch: _Batch, generators: Sequence[random.Random], sampling: Sampling, prompts: Sequence[Sequence[int]]
) -> list[Hypothesis]:
    written: list[list[int]] = [[] for _ in prompts]
    totals = [0.0] * len(prompts)
    tokens = np.full(len(prompts), EOS)
    while True:
        step = batch.steps
        sentences = batch.sentences.tolist()
        logits, log_totals = batch.step(tokens)
        drawn = batch.ranking.sample(logits, np.array([generators[n].random() for n in sentences]), sampling)
        log_probs = batch.ranking.pick(logits, drawn) - log_totals

        going = {}  # the next token at each place
        results = zip(sentences, drawn.tolist(), log_probs.tolist(), batch.has_room().tolist(), strict=True)
        for place, (sentence, token, log_prob, has_room) in enumerate(results):
            if step < len(prompts[sentence]):
                going[place] = prompts[sentence][step]
                continue
            totals[sentence] += log_prob
            if token != EOS and has_room:
                going[place] = token
                written[sentence].append(token)
        if not going:
            return list(map(Hypothesis, written, totals))

        tokens = np.array(list(going.values()))
        if len(going) < len(sentences):
            places = np.array(list(going))
            batch.go_on(places, places)


class Search:
    """Decodes batches with the mean of the models' probabilities. It never writes the unknown symbol.

    The models are in evaluation mode, on one device. Their weights are packed on first use, and must then stay as
    they are. Several threads may search at once.
    """

    def __init__(self, models: Sequence[DecoderOnly | EncoderDecoder]) -> None:
        self._models = models
        self._weight = next(models[0].parameters())
        self._packed: dict[tuple[bool, int], list[_Packed]] = {}
        self._packing = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Search, (self._models,)  # without the packed weights

    def _pack(self, is_compiled: bool, rows: int) -> list[_Packed]:
        form = (is_compiled, _FEW_ROWS if rows <= _FEW_ROWS and not is_compiled else _MANY_ROWS)
        with self._packing:
            if form not in self._packed:
                if is_compiled:
                    self._packed.clear()  # the others have served their turn
                self._packed[form] = [
                    _Packed(
                        model.packed_encoder() if isinstance(model, EncoderDecoder) else None,
                        model.decoder.stepper(form[1]),
                    )
                    for model in self._models
                ]
            return self._packed[form]

    @contextlib.contextmanager
    def _batch(self, source: Tensor | None, limits: Sequence[int], size: int) -> Iterator[_Batch]:
        with inference(self._weight, sum(limits)) as is_compiled:
            models = self._pack(is_compiled, len(limits) * size)
            yield _Batch(models, choose_ranking(is_compiled), source, limits, self._weight.device)

    def map_batches(
        self, lengths: Sequence[int], batch_size: int, run_batch: Callable[[list[int]], list[_Item]]
    ) -> list[_Item]:
        """`batching.map_batches`, for a function that calls this search. With compiled kernels, it uses threads."""
        with torch.no_grad():
            is_compiled = kernels_pay(self._weight, sum(lengths))
        return map_batches(lengths, batch_size, run_batch, threaded=is_compiled)

    def score(self, source: Tensor | None, targets: Sequence[Sequence[int]]) -> list[list[float]]:
        """The log-probability of each token of each target, and then that of its end."""
        device = self._weight.device
        previous = padded([[EOS, *target] for target in targets], device)
        following = np.array([token for target in targets for token in (*target, EOS)])
        with inference(self._weight, len(following)) as is_compiled:
            ranking = choose_ranking(is_compiled)
            by_model = [
                ranking.log_probs(model.stepper.logits, model.read(previous, source)[previous != PAD], following)[:, 0]
                for model in self._pack(is_compiled, len(following))
            ]
        return [part.tolist() for part in mean_log_probs(by_model).split([len(target) + 1 for target in targets])]

    def beam(self, source: Tensor | None, limits: Sequence[int], size: int) -> list[list[Hypothesis]]:
        """Each sentence's finished hypotheses, the likeliest first. There are `size` of them, if so many exist.

        As in fairseq, a hypothesis finishes when its end is among the `size` best continuations of a step.

        Args:
            source: Padded tokens [B, S], or None for language models.
            limits: The most tokens in each sentence's hypotheses, without the end-of-sentence.
            size: The width of the beam.
        """
        with self._batch(source, limits, size) as batch:
            return _beam_search(batch, size)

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
        with self._batch(source, lengths, size=1) as batch:
            return _sample(batch, generators, sampling, prompts)
