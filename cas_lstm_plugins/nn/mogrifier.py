"""The Mogrifier LSTM."""

import torch

from cas_lstm_plugins.nn.rounds import Mogrification
from cas_lstm_plugins.nn.stacked_lstm import StackedLSTM


class MogrifierLSTM(StackedLSTM):
    """Mogrifier LSTM (Melis, Kočiský and Blunsom, 2020): before each step, the input and the last h gate each other.

    The positional arguments, the call and the results' shapes are those of `torch.nn.LSTM`. Unlike there, the two
    directions are separate stacks that meet only in the output.

    Args:
        rounds: how often they do so, in turn and each time with other weights. 0 is the plain LSTM.
        rank: the inner size of each round's two-matrix product. None, or 0 or less, means one whole matrix.
        variant: "zigzag"; "no-zigzag", where every round reads the original input and h; or "mlstm", the
            multiplicative LSTM, which takes the place of `rounds` and `rank`.
        cap_input_gate: use min(i, 1 - f) as the input gate, as the paper's tuned models do.
        state_dropout: on h where the next step reads it, with one mask for each layer and sequence.
        cell, lam, residual, backend: as for `CASLSTM`. With cell="cas", the rounds come before the cell-aware update.

    Example:
        >>> output, (h_n, c_n) = MogrifierLSTM(10, 20, num_layers=2, rounds=5, rank=4)(torch.randn(7, 4, 10))
        >>> output.shape, h_n.shape
        (torch.Size([7, 4, 20]), torch.Size([2, 4, 20]))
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
        rounds: int = 5,
        rank: int | None = None,
        variant: str = "zigzag",
        cap_input_gate: bool = False,
        state_dropout: float = 0.0,
        cell: str = "lstm",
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
            state_dropout=state_dropout,
            mogrification=Mogrification(rounds, max(rank or 0, 0), variant, cap_input_gate),
            init="mogrifier",
            backend=backend,
            device=device,
            dtype=dtype,
        )
