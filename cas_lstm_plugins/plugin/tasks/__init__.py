"""The fairseq tasks, which feed batches to its trainer. Importing this registers them."""

from cas_lstm_plugins.plugin.tasks import classification, reverse_copy, sentence_lm, stream_lm, translation  # noqa: F401
