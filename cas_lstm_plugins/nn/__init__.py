"""Modules for any PyTorch model, free of fairseq."""

from cas_lstm_plugins.nn.cas_lstm import CASLSTM
from cas_lstm_plugins.nn.mogrifier import MogrifierLSTM
from cas_lstm_plugins.nn.stack_attention import StackAttention

__all__ = ["CASLSTM", "MogrifierLSTM", "StackAttention"]
