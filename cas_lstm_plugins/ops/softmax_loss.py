"""An output layer and its cross-entropy in one, for a CPU. The reference is `F.cross_entropy` of `F.linear`.

A batch's logits are far larger than the cache, and autograd would pass over them eight times. Here a block of rows
at a time goes from its vectors to its gradients. The softmax may also be sampled, which skips most of the vocabulary.
"""

import os
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.linear import RepeatedProduct, linear, weight_gradient
from cas_lstm_plugins.ops.precision import handwritten_backward

_LOGITS_AT_ONCE = 1 << 21
_FEWEST_ROWS = 128  # in a block; each block passes over all the weights
_COLUMN_STEP = 128  # oneDNN compiles a kernel for each new shape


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
    weights = (counts.double() + 1) ** float(os.environ.get("ALPHA", 0.6))
    descending = weights.sort(descending=True).values
    # If the k commonest symbols are certain, the others share what is left of the sample by their weights.
    scales = (samples - torch.arange(len(weights))) / descending.flip(0).cumsum(0).flip(0)
    return (scales.max() * weights).clamp(max=1).float()


class _TotalLogSum(torch.autograd.Function):
    """The sum over rows of logsumexp(logits), where row i's logit in column `slots[i]` is replaced by `own[i]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, own: Tensor, slots: Tensor) -> Tensor:
        rows = max(_FEWEST_ROWS, _LOGITS_AT_ONCE // len(weight))
        wants_gradients = any(ctx.needs_input_grad)
        to_logits = RepeatedProduct(weight, rows, bias)
        if wants_gradients:
            to_vectors = RepeatedProduct(weight.t(), rows)
            d_x, d_own, d_bias = torch.empty_like(x), torch.empty_like(own), torch.zeros_like(bias)
            d_weight = weight.new_zeros(weight.t().shape).t()  # the layout in which its parts come
            ctx.gradients = d_x, d_weight, d_bias, d_own
        total = x.new_zeros(())
        for start in range(0, len(x), rows):
            block = slice(start, start + rows)
            logits = to_logits(x[block]).scatter_(1, slots[block, None], own[block, None])
            shares = logits.softmax(1)
            total += (logits.amax(1) - shares.amax(1).log()).sum()  # the largest share cannot underflow
            if wants_gradients:
                d_own[block] = shares.gather(1, slots[block, None])[:, 0]
                shares.scatter_(1, slots[block, None], 0)
                d_x[block] = to_vectors(shares)
                d_weight += weight_gradient(shares, x[block], weight.dtype)
                d_bias += shares.sum(0)
        return total

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * d_total for gradient in ctx.gradients), None


def _sampled_terms(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, chances: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`_exact_terms` over one sample of the symbols, which all rows share, and each row's own target."""
    drawn = (torch.rand_like(chances) < chances).nonzero()[:, 0]
    spare = _COLUMN_STEP - len(drawn) % _COLUMN_STEP  # the first holds the logit of a target that was not drawn
    columns = F.pad(drawn, (0, spare))
    drawn_weight, own_weight = weight.index_select(0, torch.cat([columns, targets])).split([len(columns), len(x)])
    slots = torch.full((len(chances),), len(drawn)).index_put_((drawn,), torch.arange(len(drawn)))[targets]
    # With this correction of every logit, the target's too, the loss is lowest at the true distribution.
    corrected = bias - chances.log()
    own = (x * own_weight).sum(1) + corrected[targets]
    log_sum = _TotalLogSum.apply(x, drawn_weight, F.pad(corrected[drawn], (0, spare), value=-torch.inf), own, slots)
    # Smoothing lifts only the symbols that this sample also lowers. Adam would magnify a lone small gradient.
    shares = F.normalize(1 / chances[drawn].to(x.dtype), p=1, dim=0)
    mean = x.sum(0) @ (shares @ drawn_weight[: len(drawn)]) + len(x) * shares @ bias[drawn]
    return log_sum, own.sum(), mean


def _exact_terms(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The totals over the rows of their logits' logsumexp, their target's logit, and their mean logit."""
    own = (x * weight.index_select(0, targets)).sum(1) + bias[targets]
    mean = x.sum(0) @ weight.mean(0) + len(x) * bias.mean()
    return _TotalLogSum.apply(x, weight, bias, own, targets), own.sum(), mean


def softmax_loss(
    layer: OutputLayer, targets: Tensor, smoothing: float = 0.0, chances: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The cross-entropy of vectors [N, d] for targets [N], summed: with label smoothing, and without.

    Args:
        layer: in float32 or float64.
        targets: each row's symbol.
        smoothing: the probability that is shared among all the other symbols, as in fairseq.
        chances: from `sampling_chances`, for a sampled softmax (Bengio and Senécal, 2008).
    """
    x, weight, bias = layer
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    if chances is None:
        log_sum, own, mean = _exact_terms(x, weight, bias, targets)
    else:
        log_sum, own, mean = _sampled_terms(x, weight, bias, targets, chances)
    plain = log_sum - own
    if not smoothing:
        return plain, plain
    uniform_share = smoothing * len(weight) / (len(weight) - 1)  # counting the target too
    return (1 - uniform_share) * plain + uniform_share * (log_sum - mean), plain
