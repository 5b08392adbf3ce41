"""Scoring a text as one stream from the zero state, by each of the methods that were asked for."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.corpora.streams import Streams, Tokens
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.lm.options import StreamOptions
from cas_lstm_plugins.models import dynamic, streaming
from cas_lstm_plugins.models.streaming import StreamDecoder, best_temperature
from cas_lstm_plugins.ops.graphs import preserved_random_state

logger = logging.getLogger(__name__)

_PASSES = 3  # over all the axes

# The paper's are 0.6 to 0.9, for 200 passes. With few passes, the noise of those costs more than averaging gains.
_MC_SCALES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_DYNAMIC_RATES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3)
_DYNAMIC_DECAYS = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
_DYNAMIC_EPSILONS = (1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_DIVERGED = 50.0  # nats a token: far worse than a guess among any vocabulary
_TOLERATED_LOSS = 1.5  # times the loss without adapting; above that, a rate that the search chose has diverged
_TEMPERATURE_TOKENS = 50_000
_TEMPERATURE_STREAMS = 16
RMS_STREAMS = 1024


def coordinate_search(axes: Sequence[Sequence[Any]], start: Sequence[int], score: Callable[..., float]) -> list[Any]:
    """A cheap search of a grid, for a score that has one peak along each axis.

    From the indices `start`, it moves along each axis in turn for as long as `score(*values)` rises. NaN is lowest.
    """

    def values_at(point: tuple[int, ...]) -> list[Any]:
        return [axis[index] for axis, index in zip(axes, point, strict=True)]

    @functools.cache
    def score_at(point: tuple[int, ...]) -> float:
        result = score(*values_at(point))
        return -math.inf if math.isnan(result) else result

    def walk(point: tuple[int, ...], axis: int, step: int) -> tuple[int, ...]:
        while 0 <= point[axis] + step < len(axes[axis]):
            neighbour = (*point[:axis], point[axis] + step, *point[axis + 1 :])
            is_better = score_at(neighbour) > score_at(point)
            has_diverged = score_at(point) == -math.inf  # then any move is worth trying
            if not (is_better or has_diverged):
                break
            point = neighbour
        return point

    point = tuple(start)
    for _ in range(_PASSES):
        for axis in range(len(axes)):
            point = walk(point, axis, -1)
            point = walk(point, axis, +1)
    return values_at(point)


class MethodResult(NamedTuple):
    """How one method scored the text."""

    name: str
    settings: dict[str, Any]
    log_probs: Tensor  # [N], one for each token


class _Axis(NamedTuple):
    """The values of one setting that a search may try."""

    values: Sequence[Any]
    start: int


def _axis(given: Any, candidates: Sequence[Any], first: Any) -> _Axis:
    return _Axis(candidates, candidates.index(first)) if given is None else _Axis([given], 0)


def longest_adapting_window(characters: bool) -> int:
    """The paper's limit on the tokens between two updates."""
    return 50 if characters else 20


class _DivergenceError(UserError):
    """Adapting ruined the model."""


def _refuse_divergence(log_probs: Tensor, highest_loss: float = _DIVERGED) -> Tensor:
    if not -log_probs.mean() <= highest_loss:  # NaN is refused too
        raise _DivergenceError("Dynamic evaluation diverged. Lower --dynamic-lr, or raise --dynamic-epsilon.")
    return log_probs


@dataclass
class StreamEvaluation:
    """The Mogrifier paper's ways to evaluate. A setting that the user did not give is tuned on validation text."""

    decoders: Sequence[StreamDecoder]  # several make an ensemble
    options: StreamOptions
    characters: bool  # whether tokens are that short, and windows therefore longer
    validation: Callable[[], Tokens]  # these two are read only if needed
    training: Callable[[], Tokens]
    announce: Callable[[str], None]  # told what is being done

    def methods(self, tokens: Tokens) -> Iterator[MethodResult]:
        """Score `tokens` [N]. Each method builds on the temperature, and the last has everything that was asked for."""
        options = self.options
        if (options.mc_dropout or options.dynamic) and len(self.decoders) > 1:
            raise UserError("--mc-dropout and --dynamic take one model. Evaluate each on its own.")
        training_tokens = self.training() if options.dynamic else None  # refused now, if it is missing

        temperatures = [self._temperature(decoder) for decoder in self.decoders]
        self.announce("Scoring")
        by_model = [
            streaming.log_probs(decoder, self._stream(tokens), [1.0, temperature])
            for decoder, temperature in zip(self.decoders, temperatures, strict=True)
        ]
        temperature = temperatures[0]
        settings = {"softmax_temperature": temperatures if len(temperatures) > 1 else temperature}
        yield MethodResult("plain", {}, streaming.mean_probability(plain for plain, _ in by_model))
        static = [MethodResult("temperature", settings, streaming.mean_probability(tuned for _, tuned in by_model))]
        if options.mc_dropout:
            scale = options.mc_scale or self._best_scale(temperature)
            dropout_settings = {"mc_dropout": options.mc_dropout, "mc_scale": scale, "seed": options.seed}
            self.announce(f"Scoring {options.mc_dropout} passes with dropout")
            log_probs = self._with_dropout(tokens, temperature, scale)
            static.append(MethodResult("mc_dropout", settings | dropout_settings, log_probs))
        yield from static
        if training_tokens is not None:
            yield from self._adapting_methods(tokens, training_tokens, temperature, static)

    def _adapting_methods(
        self, tokens: Tokens, training_tokens: Tokens, temperature: float, static: Sequence[MethodResult]
    ) -> list[MethodResult]:
        """Each of the `static` methods again, while adapting. A rate that the user did not give never diverges."""
        rms = self._gradient_rms(training_tokens, temperature)
        adaptation = self._best_adaptation(temperature, rms)
        if self.options.dynamic_lr is not None:
            return [self._adapted(method, tokens, rms, adaptation, _DIVERGED) for method in static]

        adaptation = self._lasting_adaptation(adaptation, temperature, rms, length=len(tokens))
        while True:
            try:
                results = []
                for method in static:
                    highest_loss = -_TOLERATED_LOSS * method.log_probs.mean().item()
                    results.append(self._adapted(method, tokens, rms, adaptation, highest_loss))
                return results
            except _DivergenceError:
                if not adaptation.lr:
                    raise
            gentler = self._gentler(adaptation)
            message = "Dynamic evaluation diverged on this text at the rate %g, so it starts again at %g."
            logger.warning(message, adaptation.lr, gentler.lr)
            adaptation = gentler

    def _adapted(
        self,
        static: MethodResult,
        tokens: Tokens,
        rms: list[Tensor],
        adaptation: dynamic.Adaptation,
        highest_loss: float,
    ) -> MethodResult:
        """The `static` method with dynamic evaluation added. Raises if it loses over `highest_loss` nats a token."""
        temperature = static.settings["softmax_temperature"]
        passes = static.settings.get("mc_dropout")
        settings = {
            **static.settings,
            **{f"dynamic_{name}": value for name, value in adaptation._asdict().items()},
            "dynamic_batches": self.options.dynamic_batches,
        }

        def adapt(decoder: StreamDecoder) -> Tensor:
            """Checked at once, so that a pass which has diverged is not followed by all the others."""
            return _refuse_divergence(dynamic.adapting_log_probs(decoder, tokens, temperature, rms, adaptation))

        if not passes:
            self.announce("Scoring while adapting")
            return MethodResult("dynamic", settings, _refuse_divergence(adapt(self.decoders[0])[0], highest_loss))
        self.announce(f"Scoring {passes} passes with dropout, each adapting")
        noisy = streaming.with_dropout(self.decoders[0], static.settings["mc_scale"])
        log_probs = self._seeded_mean(adapt(noisy) for _ in range(passes))
        return MethodResult("mc_dropout_and_dynamic", settings, _refuse_divergence(log_probs, highest_loss))

    def _stream(self, tokens: Tokens, count: int = 1) -> Streams:
        default_window = 150 if self.characters else 70
        return Streams(tokens, count, window=self.options.window or default_window)

    def _temperature(self, decoder: StreamDecoder) -> float:
        if not self.options.tune_temperature:
            return self.options.softmax_temperature or round(decoder.temperature.item(), 6)
        self.announce("Tuning the temperature")
        return best_temperature(decoder, self._stream(self.validation()[:_TEMPERATURE_TOKENS], _TEMPERATURE_STREAMS))

    def _seeded_mean(self, passes: Iterator[Tensor]) -> Tensor:
        """Run the passes with masks drawn from the user's seed, and average their probabilities."""
        with preserved_random_state(self.decoders[0].temperature.device):
            torch.manual_seed(self.options.seed)
            return streaming.mean_probability(passes)

    def _with_dropout(self, tokens: Tokens, temperature: float, scale: float) -> Tensor:
        noisy = streaming.with_dropout(self.decoders[0], scale)
        passes = self.options.mc_dropout or 1
        return self._seeded_mean(streaming.dropout_passes(noisy, self._stream(tokens), temperature, passes))

    def _best_scale(self, temperature: float) -> float:
        tokens = self.validation()[: self.options.tune_tokens]

        def score(scale: float) -> float:
            self.announce(f"Trying dropout rates times {scale} on validation text")
            return self._with_dropout(tokens, temperature, scale).sum().item()

        [best] = coordinate_search([_MC_SCALES], [_MC_SCALES.index(0.6)], score)
        return best

    def _gradient_rms(self, training_tokens: Tokens, temperature: float) -> list[Tensor]:
        self.announce("Measuring gradients on the training text")
        # Never the chosen window, so that giving the settings repeats a search's result.
        window = longest_adapting_window(self.characters)
        count = min(RMS_STREAMS, math.ceil(len(training_tokens) / window))
        streams = Streams(training_tokens, count, window, wrap=True)
        return dynamic.gradient_rms(self.decoders[0], streams, self.options.dynamic_batches, temperature)

    def _best_adaptation(self, temperature: float, rms: list[Tensor]) -> dynamic.Adaptation:
        options = self.options
        longest = longest_adapting_window(self.characters)
        axes = [
            _axis(options.dynamic_lr, _DYNAMIC_RATES, first=3e-5),
            _axis(options.dynamic_decay, _DYNAMIC_DECAYS, first=1e-3),
            _axis(options.dynamic_epsilon, _DYNAMIC_EPSILONS, first=1e-5),
            _axis(options.dynamic_window, (longest // 4, longest // 2, longest), first=longest),
        ]
        validation = functools.cache(lambda: self.validation()[: options.tune_tokens])

        def score(lr: float, decay: float, epsilon: float, window: int) -> float:
            self.announce(
                f"Trying rate {lr:g}, decay {decay:g}, epsilon {epsilon:g}, window {window} on validation text"
            )
            settings = dynamic.Adaptation(lr, decay, epsilon, window)
            return dynamic.adapting_log_probs(self.decoders[0], validation(), temperature, rms, settings).sum().item()

        best = coordinate_search([axis.values for axis in axes], [axis.start for axis in axes], score)
        return dynamic.Adaptation(*best)

    def _gentler(self, adaptation: dynamic.Adaptation) -> dynamic.Adaptation:
        """The next lower rate, or in the end 0, and the next higher epsilon unless the user gave one.

        Epsilon matters as much, since a weight that training seldom moved takes steps of about rate / epsilon.
        """
        lr = max((rate for rate in _DYNAMIC_RATES if rate < adaptation.lr), default=0.0)
        higher = [epsilon for epsilon in _DYNAMIC_EPSILONS if epsilon > adaptation.epsilon]
        epsilon = self.options.dynamic_epsilon or min(higher, default=adaptation.epsilon)
        return adaptation._replace(lr=lr, epsilon=epsilon)

    def _lasting_adaptation(
        self, adaptation: dynamic.Adaptation, temperature: float, rms: list[Tensor], length: int
    ) -> dynamic.Adaptation:
        """Made gentler until it helps on `length` tokens of validation text, of which the search read only a few."""
        tokens = self.validation()[: max(length, self.options.tune_tokens)]
        decoder = self.decoders[0]
        static_score = streaming.log_probs(decoder, self._stream(tokens), [temperature]).mean()
        while adaptation.lr:
            self.announce(f"Checking rate {adaptation.lr:g} on {len(tokens):,} tokens of validation text")
            if dynamic.adapting_log_probs(decoder, tokens, temperature, rms, adaptation).mean() >= static_score:
                return adaptation
            adaptation = self._gentler(adaptation)
        logger.warning("Even the lowest rate of dynamic evaluation does harm on the validation text, so the rate is 0.")
        return adaptation
