"""The cell-aware stacked LSTM (CAS-LSTM), whose upper layers also read the cell state of the layer below:

    c = i * u + (1 - λ) * f * c_before + λ * g * c_below

`step` in `ops/recurrent/reference.py` has all the equations, beside the code that computes them. `RecurrentLayer` in
`layer.py` holds the parameters, and turns each variant of `lam` into 1 - λ and λ.
"""

import torch
from torch import nn

from cas_lstm_plugins.nn.stacked_lstm import StackedLSTM, convert_lstm


class CASLSTM(StackedLSTM):
    """Cell-aware stacked LSTM (Choi, Kim and Lee, 2019): each upper layer also gates in the cell state below it.

    The positional arguments, the call and the results' shapes are those of `torch.nn.LSTM`. Unlike there, the two
    directions are separate stacks that meet only in the output. The first layer is always a plain LSTM.

    Args:
        input_size: the number of features in the input.
        hidden_size: the number of units in each layer.
        num_layers: the number of layers in each direction.
        bias: whether the gates have biases.
        batch_first: whether input and output are [batch, steps, features]. Otherwise the steps come first.
        dropout: the rate of dropout on h between layers. The cell state is never dropped.
        bidirectional: whether a second stack reads each sequence backwards.
        proj_size: must be 0.
        cell: "cas", or "lstm" for the plain stacked baseline.
        lam: the lower cell's share. The paper's variants are a constant from 0 to 1, "trainable", "none" (unweighted)
            and "peephole". "scaled" adds the lower cell times a learned vector that starts at zero; see `from_lstm`.
        residual: whether to add each upper layer's input to its output.
        backend: "auto", "triton", "numba", "torch" or "reference". Only the last has second derivatives.
        device: where the parameters are made.
        dtype: the parameters' type.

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
        proj_size: int = 0,
        *,
        cell: str = "cas",
        lam: float | str = 0.5,
        residual: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            proj_size=proj_size,
            cell=cell,
            lam=lam,
            residual=residual,
            backend=backend,
            device=device,
            dtype=dtype,
        )

    @classmethod
    def from_lstm(cls, lstm: nn.LSTM, *, backend: str = "auto") -> "CASLSTM":
        """Build a module that computes the same function as a trained LSTM until it is trained further.

        The result has `lam="scaled"`: each upper layer adds the gated cell below it, times a vector that starts at
        zero. That vector gets a gradient at once, and the gate does as soon as the vector has moved.

        Args:
            lstm: a `torch.nn.LSTM` with no projection, and with one layer if it is bidirectional. Its weights, sizes,
                dropout, device, dtype and training mode are copied.
            backend: as for the constructor.

        Raises:
            UserError: if `lstm` cannot be converted.

        Example:
            >>> lstm = torch.nn.LSTM(10, 20, num_layers=2)
            >>> x = torch.randn(7, 4, 10)
            >>> torch.allclose(CASLSTM.from_lstm(lstm)(x)[0], lstm(x)[0], atol=1e-6)
            True
        """
        return convert_lstm(lstm, cls, backend=backend)
