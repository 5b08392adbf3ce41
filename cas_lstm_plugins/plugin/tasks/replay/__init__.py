"""Replayed updates: a batch's forward and backward pass as one CUDA graph for each padded shape."""

from cas_lstm_plugins.plugin.tasks.replay.criterion import ReplayedCriterion

__all__ = ["ReplayedCriterion"]
