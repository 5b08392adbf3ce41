"""Affine maps. The reference for both is `torch.nn.functional.linear`."""

from cas_lstm_plugins.ops.linear.stepwise import stepwise_linear
from cas_lstm_plugins.ops.linear.whole import linear

__all__ = ["linear", "stepwise_linear"]
