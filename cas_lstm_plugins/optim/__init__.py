"""Registers the learning-rate schedules."""

from cas_lstm_plugins.optim import plateau  # noqa: F401
