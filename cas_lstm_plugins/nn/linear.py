"""`torch.nn.Linear` on the faster CPU product."""

from torch import Tensor, nn

from cas_lstm_plugins.ops.linear import linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
