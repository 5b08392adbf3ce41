"""The cell-aware stacked LSTM."""

import torch

from cas_lstm_plugins.nn.stacked_lstm import StackedLSTM


class CASLSTM(StackedLSTM):
    """Cell-aware stacked LSTM (Choi, Kim and Lee, 2019): each upper layer also gates in the cell state below it.

    The positional arguments, the call and the results' shapes are those of `torch.nn.LSTM`. Unlike there, the two
    directions are separate stacks that meet only in the output. The first layer is always a plain LSTM.

    Args:
        cell: "cas", or "lstm" for the plain stacked baseline.
        lam: the lower cell's share: a constant from 0 to 1, "trainable", "none" (unweighted) or "peephole".
        residual: add each upper layer's input to its output.
        backend: "auto", "triton", "numba", "torch" or "reference". Only the last has second derivatives.

    Example:
        >>> output, (h_n, c_n) = CASLSTM(10, 20, num_layers=3)(torch.randn(7, 4, 10))
        >>> output.shape, h_n.shape
        (torch.Size([7, 4, 20]), torch.Size([3, 4, 20]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        cell: str = "cas",
        lam: float | str = 0.5,
        residual: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            *(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional),
            cell=cell,
            lam=lam,
            residual=residual,
            backend=backend,
            device=device,
            dtype=dtype,
        )
