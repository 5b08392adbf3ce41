"""Registers the tasks."""

from cas_lstm_plugins.tasks import translation  # noqa: F401
