"""Hooks through which a task takes part in the decisions of fairseq's trainer.

This package's tasks call `install` when they are built, so a run of any other task has none of them. If a program
builds both kinds, the trainer's hooks still act only for a task that has the attribute named here.

| Attribute of the task    | What it gets                                                     |
|--------------------------|------------------------------------------------------------------|
| `reads_labelled_batches` | Each batch says whether it is filler, and has a seed             |
| `before_saving(model)`   | A call on every rank before a checkpoint is written              |
| `stop_rule`              | It decides when the run ends; the ranks' settings are compared   |
"""

import functools

from cas_lstm_plugins.plugin.patches.hooks import loaders, optimizer, trainer
from cas_lstm_plugins.plugin.patches.hooks.stopping import take_over_stopping

__all__ = ["install", "take_over_stopping"]


@functools.cache
def install() -> None:
    """Put the hooks into fairseq's trainer and data loaders, once."""
    loaders.shield_workers_from_signals()
    optimizer.copy_master_weights_in_bulk()
    trainer.compare_settings_of_ranks()
    trainer.label_batches()
    trainer.prepare_saves_on_all_ranks()
