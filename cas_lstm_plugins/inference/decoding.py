"""The options of decoding, and its results."""

import math
import random
from dataclasses import dataclass
from typing import Any

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError, check_count, unknown_choice
from cas_lstm_plugins.records import checked_options
from cas_lstm_plugins.text.sentences.documents import SHAPES

DEFAULT_BEAM = 5
WIDEST_BEAM = 2_000
MOST_SAMPLES = 1_000_000  # for one prompt or line
MOST_NEW_TOKENS = 1_000_000


@dataclass(frozen=True)
class Scored:
    text: str
    score: float  # log_prob / tokens ** length_penalty
    log_prob: float  # natural logarithm
    tokens: int  # subwords, and the end-of-sentence


@dataclass(frozen=True)
class ScoredLine:
    text: str
    log_prob: float  # natural logarithm
    tokens: int  # with the end-of-sentence
    unknown: int  # those of them that are the unknown symbol
    pieces: list[str]
    surprisals: list[float]  # of each piece, in bits


def _check_counts(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value < 1:
            raise UserError(f"{name} is {value}; it must be at least 1.")


@dataclass(frozen=True)
class Sampling:
    samples: int = 1  # for each prompt
    max_tokens: int | None = None  # new ones; by default up to the model's length limit, or 1000 if it has none
    temperature: float = 1.0  # 0 always takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None  # by default a fresh one
    batch_size: int = 64

    def __post_init__(self) -> None:
        _check_counts(self, "samples", "max_tokens", "top_k", "batch_size")
        check_count("The number of samples", self.samples, MOST_SAMPLES)
        check_count("--max-tokens", self.max_tokens or 1, MOST_NEW_TOKENS)
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature is {self.temperature}. Give 0 or more; 0.5 to 1 is usual.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}; it must be above 0 and at most 1.")

    def seed_or_fresh(self) -> int:
        """The seed, or a new one at each call if there is none."""
        return random.SystemRandom().getrandbits(64) if self.seed is None else self.seed


@dataclass(frozen=True)
class Decoding:
    beam: int | None = None  # DEFAULT_BEAM, or the number of hypotheses asked for if that is more
    length_penalty: float = 1.0
    batch_size: int = 64  # sentences
    max_length: int | None = None  # subwords above which a sentence is cut; by default from the training data
    sentence_ends: str | None = None  # the characters that end a sentence; by default the model's
    shape: str = "text"  # of the document: "text", "markdown", or "lines" that have nothing to do with each other

    def __post_init__(self) -> None:
        _check_counts(self, "beam", "batch_size", "max_length")
        if self.shape not in SHAPES:
            raise unknown_choice("shape", self.shape, SHAPES)
        if not -10 <= self.length_penalty <= 10:
            raise UserError(f"The length penalty is {self.length_penalty}. Give -10 to 10; 0 to 2 is usual.")

    def beam_for(self, n: int) -> int:
        """The beam that finds the `n` best."""
        beam = self.beam or max(DEFAULT_BEAM, n)
        check_count("--beam" if self.beam else "--nbest", beam, WIDEST_BEAM)
        if not 1 <= n <= beam:
            raise UserError(f"A beam of {beam} gives from 1 to {beam} hypotheses, not {n}. Change --nbest or --beam.")
        return beam

    def scored(self, text: str, log_prob: float, tokens: int) -> Scored:
        return Scored(text, log_prob / max(tokens, 1) ** self.length_penalty, log_prob, tokens)


def search_options(*, sample: bool = False, **options: Any) -> tuple[Decoding, Sampling | None]:
    """Sorts a translator's keywords into the fields of `Decoding` and, with `sample`, those of `Sampling`.

    An option of sampling that is None counts as not given.
    """
    for_sampling = {name: options.pop(name, None) for name in ("temperature", "top_k", "top_p", "seed")}
    given = {name: value for name, value in for_sampling.items() if value is not None}
    decoding = checked_options(Decoding, options)
    if not sample:
        if given:
            raise UserError(f"{flag_name(next(iter(given)))} is only for sampling. Add --sample, or leave it out.")
        return decoding, None
    if decoding.beam not in (None, 1):
        raise UserError("Sampling has no beam. Leave out --beam; --nbest gives several samples of each line.")
    return decoding, checked_options(Sampling, given)
