"""Registers the criteria."""

from cas_lstm_plugins.criterions import sequence_loss  # noqa: F401
