"""The CAS-LSTM paper's classifier of sentences and sentence pairs."""

from cas_lstm_plugins.models.classifier import model  # noqa: F401
