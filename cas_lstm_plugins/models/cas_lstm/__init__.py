"""The recurrent translation model."""

from cas_lstm_plugins.models.cas_lstm import model  # noqa: F401
