"""Modules for any PyTorch model, free of fairseq."""

from cas_lstm_plugins.nn.cas_lstm import CASLSTM

__all__ = ["CASLSTM"]
