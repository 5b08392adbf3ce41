"""fairseq's transformer, wired as in the stack attention paper, with a stack in any chosen layers."""

from cas_lstm_plugins.models.stack_transformer import model  # noqa: F401
