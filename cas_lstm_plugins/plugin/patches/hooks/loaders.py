"""Data loaders that outlast the signal which asks a run to save and stop."""

import signal
from typing import Any

import torch.utils.data
from fairseq.data.iterators import EpochBatchIterator

from cas_lstm_plugins.plugin.patches.patching import replace, replaced, require
from cas_lstm_plugins.processes import blocking_stop_signals, obey_only_parent


class _ShieldedLoader(torch.utils.data.DataLoader):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["worker_init_fn"] = obey_only_parent
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Any:
        with blocking_stop_signals():  # workers inherit this, so they are safe while they start too
            return super().__iter__()


def shield_workers_from_signals() -> None:
    """Slurm's SIGTERM and Ctrl-C reach the workers of --num-workers too, whose death would end the run unsaved."""
    if not hasattr(signal, "sigwaitinfo"):  # only Linux can tell who sent a signal
        return
    stock = require(EpochBatchIterator, "_get_iterator_for_epoch")

    def get_iterator_for_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.num_workers == 0:
            return stock(self, *args, **kwargs)
        with replaced(torch.utils.data, "DataLoader", _ShieldedLoader):
            return stock(self, *args, **kwargs)

    replace(EpochBatchIterator, "_get_iterator_for_epoch", get_iterator_for_epoch)
