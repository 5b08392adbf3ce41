"""Registers the criteria."""

from cas_lstm_plugins.plugin.criterions import classification_loss, sequence_loss  # noqa: F401
