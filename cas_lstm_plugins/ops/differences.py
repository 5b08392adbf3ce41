"""`relative_error`, until its importers take it from `fast_paths`."""

from cas_lstm_plugins.ops.fast_paths import relative_error

__all__ = ["relative_error"]
