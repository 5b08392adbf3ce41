"""The Mogrifier paper's memory test: random tokens, to be given back in reverse. A whole family in one file."""

import math
import random
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cas_lstm_plugins.architectures import Architecture, Settings
from cas_lstm_plugins.errors import UserError, check_count
from cas_lstm_plugins.families.base import Family, Runtime, read_eval_text
from cas_lstm_plugins.families.lm import LANGUAGE_MODELLING
from cas_lstm_plugins.families.lm.metrics import Perplexity, perplexity_of
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.inference.evaluation import EvalOptions, Evaluation
from cas_lstm_plugins.inference.metrics import Metrics, Summary
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import data_folder, data_writing
from cas_lstm_plugins.storage.manifest import DataManifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD, UNK
from cas_lstm_plugins.text.vocabularies.symbols import Symbols
from cas_lstm_plugins.text.vocabularies.units import prepare

if TYPE_CHECKING:
    from cas_lstm_plugins.models.base import EncoderDecoder

Models = Sequence["EncoderDecoder"]

TASK = "reverse-copy"
_LONGEST = 10_000  # tokens in a line
_MOST_WORDS = 1_000_000
_MOST_LINES = 10_000_000  # in a split, as is the next
_MOST_TOKENS = 1_000_000_000


@dataclass(frozen=True, kw_only=True)
class ReverseCopyOptions:
    length: int = 50
    vocab_size: int = 1000  # besides the special symbols
    train_size: int = 500_000
    valid_size: int = 10_000
    test_size: int = 10_000
    seed: int = 1

    def __post_init__(self) -> None:
        check_count("--length", self.length, _LONGEST)
        check_count("--vocab-size", self.vocab_size, _MOST_WORDS)
        most_lines = min(_MOST_LINES, _MOST_TOKENS // self.length)
        for split, size in (("train", self.train_size), ("valid", self.valid_size), ("test", self.test_size)):
            check_count(f"With --length {self.length}, --{split}-size", size, most_lines)


def preprocess_reverse_copy(out: Path, options: ReverseCopyOptions = ReverseCopyOptions()) -> DataManifest:
    """Make the data folder `out` from lines of uniformly random numbers. The test set does not depend on the seed."""
    words = [str(number) for number in range(options.vocab_size)]
    sizes = {"train": options.train_size, "valid": options.valid_size, "test": options.test_size}

    def lines(split: str) -> Iterator[str]:
        generator = random.Random(f"reverse-copy {split} {'' if split == 'test' else options.seed}")
        return (" ".join(generator.choices(words, k=options.length)) for _ in range(sizes[split]))

    with atomic_dir(out) as folder:
        for split in ("valid", "test"):
            data_writing.keep_lines(lines(split), data_folder.text_path(folder, split))
        writer = data_writing.DataWriter(folder, Symbols("word", words))
        writer.write_lines({split: lines(split) for split in sizes})
        return writer.finish(task=TASK, unit="word", settings=asdict(options))


@dataclass(frozen=True, kw_only=True)
class ReverseCopyMetrics(Perplexity, Metrics):
    accuracy: float  # per cent of tokens
    exact_match: float  # per cent of lines
    sentences: int

    def summary(self, source: str) -> Summary:
        counts = f"{self.sentences:,} lines, each on its own; {self.tokens:,} tokens with their ends"
        return [
            f"{self.split or source}: {counts}",
            self.perplexity_line(),
            f"Right: {self.accuracy:.2f}% of tokens, and {self.exact_match:.2f}% of whole lines",
        ]

    def reported(self) -> list[str]:
        return ["cross_entropy", "exact_match"]


def _score(models: Models, sources: list[list[int]], batch_size: int) -> list[tuple[float, int]]:
    """The log-probability of each reversal and its number of wrong tokens, each after the true ones before it."""
    from cas_lstm_plugins.inference.batching import map_batches, mean_log_probs, padded

    device = next(models[0].parameters()).device

    def score_batch(batch: list[int]) -> list[tuple[float, int]]:
        source = padded([[*sources[n], EOS] for n in batch], device)
        previous = padded([[EOS, *reversed(sources[n])] for n in batch], device)
        target = padded([[*reversed(sources[n]), EOS] for n in batch], device)
        distributions = mean_log_probs([model(source, previous).float().log_softmax(2) for model in models])
        is_real = target != PAD
        log_probs = distributions.gather(2, target[..., None])[..., 0].masked_fill(~is_real, 0).sum(1)
        errors = (is_real & (distributions.argmax(2) != target)).sum(1)
        return list(zip(log_probs.tolist(), errors.tolist(), strict=True))

    return map_batches([len(source) for source in sources], batch_size, score_batch)


class ReverseCopyFamily(Family[EvalOptions, Models]):
    name = TASK
    title = "reverse copy"
    main_command = "evaluate"
    metrics_type = ReverseCopyMetrics
    options_type = EvalOptions

    def model_defaults(self, data: DataManifest, architecture: Architecture) -> Settings:
        return {"closed_vocabulary": True}

    def check_training(self, args: Namespace, data: DataManifest) -> None:
        LANGUAGE_MODELLING.check_training(args, data)

    def load(self, folders: Sequence[ModelFolder], runtime: Runtime) -> Models:
        return runtime.build(folders)

    def evaluate(
        self, folders: Sequence[ModelFolder], options: EvalOptions, load: Callable[[], Models], announce: Announce
    ) -> Evaluation:
        text = read_eval_text(self, folders[0], options)
        sources = folders[0].vocabulary.encode([prepare(line, "word") for line in text.lines])
        for number, source in enumerate(sources, 1):
            if UNK in source:
                raise UserError(
                    f"{text.name}, line {number}: has a word that is not one of the task's numbers. Remove it."
                )
        log_probs, errors = zip(*_score(load(), sources, options.batch_size), strict=True)
        tokens = sum(len(source) + 1 for source in sources)
        metrics = ReverseCopyMetrics(
            **vars(perplexity_of(math.fsum(log_probs), tokens, "word")),
            accuracy=100 * (1 - sum(errors) / tokens),
            exact_match=100 * errors.count(0) / len(errors),
            sentences=len(sources),
            split=text.split,
        )
        return Evaluation(metrics=metrics)

    def output_for(self, model: object, source: list[int]) -> list[int]:
        return source[::-1]


REVERSE_COPY = ReverseCopyFamily()
