"""A model's figures on the Mogrifier paper's reverse-copy task."""

import math
from collections.abc import Sequence
from typing import Any

from cas_lstm_plugins.corpora.subwords import EOS, PAD, UNK
from cas_lstm_plugins.errors import UserError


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
