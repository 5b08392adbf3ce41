"""Registers the optimisers and the learning-rate schedule."""

from cas_lstm_plugins.plugin.optim import adam, muon, plateau  # noqa: F401
