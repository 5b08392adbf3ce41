"""An output layer and its cross-entropy in one, for a CPU. The reference is `F.cross_entropy` of `F.linear`.

A batch's logits are far larger than the cache, and autograd would pass over them eight times. Here a block of rows
at a time goes from its vectors to its gradients. The softmax may also be sampled, which skips most of the vocabulary.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.linear import RepeatedProduct, linear, weight_gradient
from cas_lstm_plugins.ops.precision import handwritten_backward

_LOGITS_AT_ONCE = 1 << 21
_FEWEST_ROWS = 128  # in a block; each block passes over all the weights
_COLUMN_STEP = 128  # oneDNN compiles a kernel for each new shape
_FLATTENING = 0.6  # a power of the counts; rare symbols need more samples than their share


class OutputLayer(NamedTuple):
    """Logits that have not been formed yet, for V symbols."""

    vectors: Tensor  # [..., d]
    weight: Tensor  # [V, d]
    bias: Tensor | None  # [V]

    def logits(self) -> Tensor:
        """[..., V]."""
        return linear(self.vectors, self.weight, self.bias)


def sampling_chances(counts: Tensor, samples: int) -> Tensor:
    """How often each symbol occurs [V] -> its chance [V] of being in a sample of about `samples` < V symbols."""
    weights = (counts.double() + 1) ** _FLATTENING
    descending = weights.sort(descending=True).values
    # If the k commonest symbols are certain, the others share what is left of the sample by their weights.
    scales = (samples - torch.arange(len(weights))) / descending.flip(0).cumsum(0).flip(0)
    return (scales.max() * weights).clamp(max=1).float()


class _SummedCrossEntropy(torch.autograd.Function):
    """The forward pass also forms the gradients, while each block's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, wants_gradients: bool) -> Tensor:
        rows = max(_FEWEST_ROWS, _LOGITS_AT_ONCE // len(weight))
        to_logits = RepeatedProduct(weight, rows, bias)
        if wants_gradients:
            to_vectors = RepeatedProduct(weight.t(), rows)
            d_weight = weight.new_zeros(weight.t().shape).t()  # the layout in which its parts come
            ctx.gradients = d_x, _, d_bias = torch.empty_like(x), d_weight, torch.zeros_like(bias)
        total = x.new_zeros(())
        for start in range(0, len(x), rows):
            block = slice(start, start + rows)
            own = targets[block, None]
            logits = to_logits(x[block])
            shares = logits.softmax(1)
            log_sums = logits.amax(1) - shares.amax(1).log()  # the largest share cannot underflow
            total += (log_sums - logits.gather(1, own)[:, 0]).sum()
            if wants_gradients:
                d_logits = shares.scatter_(1, own, shares.gather(1, own) - 1)
                d_x[block] = to_vectors(d_logits)
                d_weight += weight_gradient(d_logits, x[block], weight.dtype)
                d_bias += d_logits.sum(0)
        return total

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * d_total for gradient in ctx.gradients), None, None


def _sample(chances: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Symbols [C] that include every target, how many symbols each stands for [C], and the targets' places [N]."""
    chances = chances.index_fill(0, targets, 1)
    is_drawn = torch.rand_like(chances) < chances
    drawn = is_drawn.nonzero()[:, 0]
    padding = (0, -len(drawn) % _COLUMN_STEP)
    return F.pad(drawn, padding), F.pad(1 / chances[drawn], padding), is_drawn.cumsum(0)[targets] - 1


def softmax_loss(
    layer: OutputLayer, targets: Tensor, smoothing: float = 0.0, chances: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The cross-entropy of vectors [N, d] for targets [N], summed: with label smoothing, and without.

    Args:
        layer: in float32 or float64.
        targets: each row's symbol.
        smoothing: the probability that is shared among all the other symbols, as in fairseq.
        chances: from `sampling_chances`. The softmax's denominator is then estimated, without bias, from the targets
            and one sample of the other symbols (after Bengio and Senécal, 2008).
    """
    x, weight, bias = layer
    symbols = len(weight)
    bias = weight.new_zeros(symbols) if bias is None else bias
    stands_for = torch.ones_like(bias)
    if chances is not None:
        columns, stands_for, targets = _sample(chances.to(bias.dtype), targets)
        weight = weight.index_select(0, columns)
        bias = bias[columns]
    plain = _SummedCrossEntropy.apply(x, weight, bias + stands_for.log(), targets, torch.is_grad_enabled())
    if not smoothing:
        return plain, plain
    # Smoothing lifts only the symbols that this sample also lowers. Adam would magnify a lone small gradient.
    shares = stands_for / stands_for.sum()
    of_means = x.sum(0) @ (shares @ weight) + len(x) * shares @ bias
    of_targets = (x * weight.index_select(0, targets)).sum() + bias[targets].sum()
    return plain + smoothing * symbols / (symbols - 1) * (of_targets - of_means), plain
