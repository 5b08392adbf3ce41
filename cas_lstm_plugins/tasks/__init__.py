"""Registers the tasks."""

from cas_lstm_plugins.tasks import sentence_lm, translation  # noqa: F401
