"""Registers the optimiser and the learning-rate schedule."""

from cas_lstm_plugins.plugin.optim import adam, plateau  # noqa: F401
