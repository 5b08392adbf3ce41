"""The Mogrifier paper's language model, and its encoder and decoder for reverse copy."""

from cas_lstm_plugins.models.mogrifier import model  # noqa: F401
