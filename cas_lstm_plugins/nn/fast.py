"""Drop-in forms of torch's layers that use the faster CPU operators."""

from torch import Tensor, nn

from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.linear import linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)
