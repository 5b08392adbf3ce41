"""Logistic regression and naive Bayes on TF-IDF, as a part of a classifier.

A few thousand rows are too few for a network to learn thousands of words from, but enough to give each word a weight.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cas_lstm_plugins.text.vocabularies.subwords import SPECIALS

_INVERSE_PENALTY = 30.0  # what scikit-learn calls C
_MOST_STEPS = 60  # of L-BFGS
_SMOOTHING = 0.3  # of naive Bayes
_BAYES_FACTOR = 4.0  # on its logits, which are smaller than those of the regression


class _Cells(NamedTuple):
    """The N entries of the rows' features that are not 0, in the order of the rows."""

    rows: Tensor
    features: Tensor
    values: Tensor


class BagOfWords(nn.Module):
    """A text's features are the inverse document frequencies of its different words, scaled to length 1.

    Each text of a pair has features of its own. The weights are buffers, since `fit` sets them and training does not.
    """

    idf: Tensor  # [sides * V]; 0 for a word that no training row has
    weight: Tensor  # [sides * V, classes]
    bias: Tensor

    def __init__(self, symbols: int, sides: int, classes: int) -> None:
        super().__init__()
        self.symbols = symbols
        self.register_buffer("idf", torch.zeros(sides * symbols))
        self.register_buffer("weight", torch.zeros(sides * symbols, classes))
        self.register_buffer("bias", torch.zeros(classes))

    def forward(self, tokens: Tensor) -> Tensor:
        """tokens [B, sides, T], padded -> logits [B, classes]."""
        first_features = self.symbols * torch.arange(tokens.size(1), device=tokens.device)
        features = (tokens + first_features[:, None]).flatten(1).sort(1).values
        is_new = features != F.pad(features, (1, -1), value=-1)
        values = F.normalize(self.idf[features] * is_new, dim=1, eps=1e-4)
        return F.embedding_bag(features, self.weight, mode="sum", per_sample_weights=values) + self.bias

    def fit(self, rows: Tensor, features: Tensor, labels: Tensor) -> None:
        """Learn from N tokens. The penalty pulls towards the present weights, so fine-tuning keeps what they know.

        Args:
            rows: the row [N] that each token is in.
            features: its symbol [N], plus V if it is in a pair's second text.
            labels: [B].
        """
        size = len(self.idf)
        is_new = not self.idf.any()
        is_word = features % self.symbols >= SPECIALS
        cells = (rows * size + features)[is_word].unique()
        rows, features = cells // size, cells % size
        counts = features.bincount(minlength=size)
        idf = ((1 + len(labels)) / (1 + counts)).log() + 1
        self.idf.copy_(torch.where((self.idf == 0) & (counts > 0), idf, self.idf))
        lengths = torch.zeros(len(labels)).index_add_(0, rows, self.idf[features] ** 2).sqrt()
        found = _Cells(rows, features, values=self.idf[features] / lengths[rows])
        self._fit_regression(found, labels, fits_bias=is_new)  # later rows may lack a class
        self._add_naive_bayes(found, labels, is_seen=counts > 0)

    def _fit_regression(self, cells: _Cells, labels: Tensor, fits_bias: bool) -> None:
        starts = torch.searchsorted(cells.rows, torch.arange(len(labels)))
        change = torch.zeros_like(self.weight, requires_grad=True)
        bias = self.bias.clone().requires_grad_(fits_bias)
        search = torch.optim.LBFGS([change, bias], max_iter=_MOST_STEPS, history_size=8, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            search.zero_grad()
            weight = self.weight + change
            logits = F.embedding_bag(cells.features, weight, starts, mode="sum", per_sample_weights=cells.values)
            penalty = change.square().sum() / (2 * _INVERSE_PENALTY)
            total = F.cross_entropy(logits + bias, labels, reduction="sum") + penalty
            total.backward()
            return total

        search.step(loss)
        self.weight += change.detach()
        self.bias.copy_(bias.detach())

    def _add_naive_bayes(self, cells: _Cells, labels: Tensor, is_seen: Tensor) -> None:
        """Its complement form (Rennie and others, 2003), which a small class does not mislead."""
        totals = torch.zeros_like(self.weight)
        totals.index_put_((cells.features, labels[cells.rows]), cells.values, accumulate=True)
        elsewhere = totals.sum(1, keepdim=True) - totals + _SMOOTHING
        log_shares = F.normalize(elsewhere[is_seen], p=1, dim=0).log()
        self.weight[is_seen] -= _BAYES_FACTOR * (log_shares - log_shares.mean(1, keepdim=True))
