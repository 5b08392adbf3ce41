"""The Mogrifier paper's reverse-copy task: making its data, and measuring a model."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cas_lstm_plugins.corpora.manifest import Manifest
from cas_lstm_plugins.corpora.subwords import EOS, PAD, UNK
from cas_lstm_plugins.corpora.symbols import Symbols
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import whole_folder
from cas_lstm_plugins.pipeline import data_folder, data_writing


@dataclass(frozen=True)
class ReverseCopyOptions:
    length: int = 50
    vocab_size: int = 1000  # besides the special symbols
    train_size: int = 500_000
    valid_size: int = 10_000
    test_size: int = 10_000
    seed: int = 1


def preprocess_reverse_copy(out: Path, options: ReverseCopyOptions = ReverseCopyOptions()) -> Manifest:
    """Make the data folder `out` from lines of uniformly random numbers. The test set does not depend on the seed."""
    words = [str(number) for number in range(options.vocab_size)]

    def lines(name: str) -> Iterator[str]:
        draw = random.Random(f"reverse-copy {name} {'' if name == 'test' else options.seed}")
        return (" ".join(draw.choices(words, k=options.length)) for _ in range(getattr(options, f"{name}_size")))

    with whole_folder(out) as folder:
        for name in ("valid", "test"):
            data_writing.keep_text(zip(lines(name)), data_folder.text_paths(folder, name, None))
        splits = {name: lines(name) for name in ("train", "valid", "test")}
        contents = {"task": "reverse-copy", "unit": "word", "settings": asdict(options)}
        return data_writing.write_lines(folder, splits, Symbols("word", words), contents)


def measure(models: Sequence[Any], sources: list[list[int]], batch_size: int, name: str) -> dict[str, Any]:
    """The figures for giving `sources` back reversed, each token after the true ones before it."""
    from cas_lstm_plugins.analysis.lm_metrics import perplexity_figures
    from cas_lstm_plugins.pipeline.batching import in_order, mean_log_probs, padded

    for number, source in enumerate(sources, 1):
        if UNK in source:
            raise UserError(f"{name}, line {number}: has a word that is not one of the task's numbers. Remove it.")

    def work(batch: list[int]) -> list[tuple[float, int]]:
        device = next(models[0].parameters()).device
        source = padded([[*sources[n], EOS] for n in batch], device)
        previous = padded([[EOS, *reversed(sources[n])] for n in batch], device)
        target = padded([[*reversed(sources[n]), EOS] for n in batch], device)
        each = [model(source, None, previous)[0].float().log_softmax(2) for model in models]
        mean, real = mean_log_probs(each), target != PAD
        log_probs = mean.gather(2, target[..., None])[..., 0].masked_fill(~real, 0).sum(1)
        return list(zip(log_probs.tolist(), (real & (mean.argmax(2) != target)).sum(1).tolist(), strict=True))

    log_probs, errors = zip(*in_order([len(source) for source in sources], batch_size, work), strict=True)
    tokens = sum(map(len, sources)) + len(sources)
    shares = {"accuracy": 100 * (1 - sum(errors) / tokens), "exact_match": 100 * errors.count(0) / len(errors)}
    return perplexity_figures(math.fsum(log_probs), tokens, "word") | shares | {"sentences": len(sources)}
