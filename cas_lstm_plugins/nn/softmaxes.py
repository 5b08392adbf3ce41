"""A language model's output layer: one softmax, or a mixture of them (Yang, Dai, Salakhutdinov and Cohen, 2018)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cas_lstm_plugins.nn.linear import Linear
from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.linear import stepwise_linear
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.ops.softmax_loss import OutputLayer

_VERY_LOW = -1e30  # in place of minus infinity, over which logsumexp has no gradient


class Softmaxes(nn.Module):
    """The output layer over V symbols.

    Args:
        inputs: the width of its input.
        embedding: the output embedding [V, e], which may be the model's input embedding.
        excluded: [V], added to the logits of every softmax: minus infinity for symbols that are never predicted.
        parts: the number of softmaxes in the mixture.
        dropout: the rate of dropout on the input, and again after any projection.
    """

    excluded: Tensor

    def __init__(self, inputs: int, embedding: nn.Parameter, excluded: Tensor, parts: int, dropout: float) -> None:
        super().__init__()
        symbols, width = embedding.shape
        self.weight = embedding
        self.bias = nn.Parameter(torch.zeros(symbols))
        self.parts = parts
        self.dropout = dropout
        self.register_buffer("excluded", excluded, persistent=False)
        self.projection = self.mixture = None
        if parts > 1:
            self.projection = Linear(inputs, parts * width)
            self.mixture = Linear(inputs, parts, bias=False)
            nn.init.normal_(self.projection.weight, std=inputs**-0.5)
            nn.init.normal_(self.mixture.weight, std=inputs**-0.5)
            nn.init.zeros_(self.projection.bias)
        elif width != inputs:
            self.projection = Linear(inputs, width, bias=False)
            nn.init.orthogonal_(self.projection.weight)

    def _vectors(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """y after dropout, and what is multiplied by the embedding: [..., e], or for a mixture [..., parts, e]."""
        y = dropout(y, self.dropout, self.training).to(self.weight.dtype)
        if self.projection is None:
            return y, y
        v = self.projection(y)
        if self.mixture is not None:
            v = v.tanh().unflatten(-1, (self.parts, -1))
        return y, dropout(v, self.dropout, self.training)

    def _layer(self, v: Tensor, temperature: Tensor | float) -> OutputLayer:
        return OutputLayer(v * temperature, self.weight, self.bias * temperature + self.excluded)

    def output_layer(self, y: Tensor, temperature: Tensor | float) -> OutputLayer:
        """`forward` of a single softmax, with the logits left unformed."""
        return self._layer(self._vectors(y)[1], temperature)

    def _mix(self, y: Tensor, logits_of: Callable[[Tensor], Tensor]) -> Tensor:
        y, vectors = self._vectors(y)
        if self.mixture is None:
            return logits_of(vectors)
        part_log_probs = upcast(logits_of(vectors)).log_softmax(-1)
        log_shares = upcast(self.mixture(y)).log_softmax(-1)
        return (part_log_probs.clamp(min=_VERY_LOW) + log_shares[..., None]).logsumexp(-2) + self.excluded

    def forward(self, y: Tensor, temperature: Tensor | float = 1.0) -> Tensor:
        """y [..., inputs] -> log-probabilities [..., V], up to a constant. `temperature` multiplies the logits."""
        return self._mix(y, lambda v: self._layer(v, temperature).logits())

    def stepper(self, rows: int, temperature: Tensor | float = 1.0) -> Callable[[Tensor], Tensor]:
        """`forward` for about `rows` rows at a time, with the embedding packed once. Use it under `torch.no_grad()`."""
        output = stepwise_linear(self.weight, self.bias * temperature + self.excluded, steps=1, rows=rows * self.parts)
        if self.projection is None and not self.training:
            return lambda y: output(y.to(self.weight.dtype) * temperature)
        return lambda y: self._mix(y, lambda v: output(v.flatten(0, -2) * temperature).view(*v.shape[:-1], -1))
