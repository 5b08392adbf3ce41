"""The Mogrifier LSTM, whose input x and last output h take turns to gate each other before each step:

    x = 2 sigmoid(Q h) * x,   then   h = 2 sigmoid(R x) * h,   and so on

`mogrify` in `ops/recurrent/reference.py` has the full equations, beside the code that computes them. `RoundWeights` in
`layer.py` holds each round's Q or R.
"""

import torch
from torch import nn

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.nn.layer import Mogrification
from cas_lstm_plugins.nn.stacked_lstm import StackedLSTM, convert_lstm


class MogrifierLSTM(StackedLSTM):
    """Mogrifier LSTM (Melis, Kočiský and Blunsom, 2020): before each step, the input and the last h gate each other.

    The positional arguments, the call and the results' shapes are those of `torch.nn.LSTM`. Unlike there, the two
    directions are separate stacks that meet only in the output. Arguments that are not listed here are as for
    `CASLSTM`.

    Args:
        rounds: how often the two gate each other, in turn and each time with other weights. 0 is the plain LSTM.
        rank: the inner size of each round's two-matrix product. None, or 0 or less, means one whole matrix.
        variant: "zigzag"; "no-zigzag", where every round reads the original input and h; or "mlstm", the
            multiplicative LSTM, which takes the place of `rounds` and `rank`.
        cap_input_gate: whether to use min(i, 1 - f) as the input gate, as the paper's tuned models do.
        state_dropout: the rate of dropout on h where the next step reads it, with one mask for each layer and sequence.
        cell: "lstm", or "cas" for a cell-aware update after the rounds.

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
        proj_size: int = 0,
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
            state_dropout=state_dropout,
            mogrification=Mogrification(rounds=rounds, rank=max(rank or 0, 0), variant=variant, capped=cap_input_gate),
            init="mogrifier",
            backend=backend,
            device=device,
            dtype=dtype,
        )

    @classmethod
    def from_lstm(
        cls,
        lstm: nn.LSTM,
        rounds: int = 5,
        rank: int | None = None,
        *,
        variant: str = "zigzag",
        state_dropout: float = 0.0,
        cell: str = "lstm",
        backend: str = "auto",
    ) -> "MogrifierLSTM":
        """Build a module that computes the same function as a trained LSTM until it is trained further.

        Every round starts by multiplying by exactly 1, and gets gradients from the first update on.

        Args:
            lstm: a `torch.nn.LSTM` with no projection, and with one layer if it is bidirectional. Its weights, sizes,
                dropout, device, dtype and training mode are copied.
            rounds: as for the constructor.
            rank: as for the constructor.
            variant: "zigzag" or "no-zigzag".
            state_dropout: as for the constructor. It acts in training only.
            cell: "cas" also adds the cell-aware gate, as `CASLSTM.from_lstm` does.
            backend: as for the constructor.

        Raises:
            UserError: if `lstm` cannot be converted.

        Example:
            >>> lstm = torch.nn.LSTM(10, 20, num_layers=2)
            >>> x = torch.randn(7, 4, 10)
            >>> torch.allclose(MogrifierLSTM.from_lstm(lstm, rounds=5, rank=4)(x)[0], lstm(x)[0], atol=1e-6)
            True
        """
        if variant == "mlstm":
            raise UserError("No weights make the variant 'mlstm' an LSTM. Convert with 'zigzag' or 'no-zigzag'.")
        return convert_lstm(
            lstm,
            cls,
            rounds=rounds,
            rank=rank,
            variant=variant,
            state_dropout=state_dropout,
            cell=cell,
            backend=backend,
        )
