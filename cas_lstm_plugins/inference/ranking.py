"""What decoding and scoring ask of logits: the best few, a random one, or a given one's log-probability.

None of these forms the log-probabilities of all symbols. Shapes: N rows, V symbols, B sentences with K hypotheses each.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.inference.decoding import Sampling

Array = np.ndarray[Any, Any]

_BLOCK = 64  # values that share one maximum in `top_k`
_MOST_INSERTED = 256  # for more of the best, torch's ranking beats a kernel that inserts them one by one
_LIKELY_NUCLEUS = 32  # top-p ranks so many symbols, and more only if they fall short
_ROWS_AT_ONCE = {"cpu": 256, "gpu": 4096}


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


def _first_past(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """[B, M] and [B] -> [B, 1]: where each row's running sum passes that share of its total."""
    running = probabilities.cumsum(1)
    return torch.searchsorted(running, uniform[:, None] * running[:, -1:], right=True)


class Ranking:
    """What the search asks of logits [N, V], in plain torch on any device. Answers are on the host."""

    def log_sum_exp(self, logits: Tensor) -> Array:
        """[N]."""
        return logits.logsumexp(1).numpy(force=True)

    def best_sums(self, logits: Tensor, offsets: Array, count: int) -> tuple[Array, Array]:
        """Each sentence's `count` greatest sums of a logit and its row's offset [B, K], and their places in K * V."""
        sums = logits.unflatten(0, offsets.shape) + torch.as_tensor(offsets, device=logits.device)[..., None]
        best, places = top_k(sums.flatten(1), count)
        return best.numpy(force=True), places.numpy(force=True)

    def pick(self, logits: Tensor, tokens: Array) -> Array:
        """Each row's logit [N] of its own token [N]."""
        return logits.gather(1, torch.as_tensor(tokens, device=logits.device)[:, None])[:, 0].numpy(force=True)

    def log_probs(
        self, output: Callable[[Tensor], Tensor], features: Tensor, tokens: Array, token_set: Tensor | None = None
    ) -> Tensor:
        """Each row's log-probability of its token [N, 1], or [N, 2] with that of any token in a set beside it.

        `output` makes logits of the features [N, d], for so few rows at a time that they stay in the cache.
        """
        parts = []
        at_once = _ROWS_AT_ONCE["cpu" if features.is_cpu else "gpu"]
        for start in range(0, len(tokens), at_once):
            logits = output(features[start : start + at_once]).float().contiguous()
            columns = [self.pick(logits, tokens[start : start + at_once])]
            if token_set is not None:
                columns.append(self.log_sum_exp(logits.index_select(1, token_set)))
            parts.append(np.stack(columns, axis=1) - self.log_sum_exp(logits)[:, None])
        return torch.from_numpy(np.concatenate(parts))

    def draw(self, logits: Tensor, uniform: Array, temperature: float) -> Array:
        """Tokens [N] from all symbols, by uniform numbers [N]."""
        probabilities = ((logits.double() - logits.amax(1, keepdim=True)) / temperature).softmax(1)
        return _first_past(probabilities, torch.as_tensor(uniform, device=logits.device))[:, 0].numpy(force=True)

    def sample(self, logits: Tensor, uniform: Array, sampling: Sampling) -> Array:
        """`draw`, from the symbols that top-k and top-p leave."""
        rows, symbols = logits.shape
        zeros = np.zeros((rows, 1), np.float32)
        if sampling.temperature == 0:
            return self.best_sums(logits, zeros, 1)[1][:, 0]
        if not sampling.top_k and sampling.top_p == 1:
            return self.draw(logits, uniform, sampling.temperature)

        def weighed(values: Tensor) -> Tensor:
            return ((values.double() - values.amax(1, keepdim=True)) / sampling.temperature).exp()

        count = min(sampling.top_k or _LIKELY_NUCLEUS, symbols)
        best, tokens = top_k(logits, count)
        weights = weighed(best)
        wanted = sampling.top_p * (weights if sampling.top_k else weighed(logits)).sum(1, keepdim=True)
        while not sampling.top_k and count < symbols and (weights.sum(1, keepdim=True) < wanted).any():
            count = min(8 * count, symbols)
            best, tokens = top_k(logits, count)
            weights = weighed(best)
        kept = weights.masked_fill(weights.cumsum(1) - weights >= wanted, 0)
        tokens, order = tokens.sort(1)  # as in `draw`, the running sum follows the symbols' own order
        chosen = _first_past(kept.gather(1, order), torch.as_tensor(uniform, device=logits.device))
        return tokens.gather(1, chosen)[:, 0].numpy(force=True)


class CompiledRanking(Ranking):
    """The same on a CPU, in kernels that only read the logits."""

    def __init__(self) -> None:
        from cas_lstm_plugins.ops import decoding

        self._kernels = decoding

    def log_sum_exp(self, logits: Tensor) -> Array:
        return self._kernels.log_sum_exp(logits.numpy())

    def best_sums(self, logits: Tensor, offsets: Array, count: int) -> tuple[Array, Array]:
        if count > _MOST_INSERTED:
            return super().best_sums(logits, offsets, count)
        return self._kernels.best_sums(logits.numpy(), offsets, count)

    def pick(self, logits: Tensor, tokens: Array) -> Array:
        return logits.numpy()[np.arange(len(tokens)), tokens]

    def draw(self, logits: Tensor, uniform: Array, temperature: float) -> Array:
        factor = min(max(1 / temperature, 1e-30), 1e30)  # float32 must hold it
        return self._kernels.draw(logits.numpy(), uniform, factor)


def choose_ranking(is_compiled: bool) -> Ranking:
    """For the answer of `batching.inference`."""
    return CompiledRanking() if is_compiled else Ranking()
