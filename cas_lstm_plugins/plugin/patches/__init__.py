"""Every patch to fairseq and torch, one to a function, each with its cause.

- `fixes` mends bugs. `apply` puts them in place for every model and task, fairseq's own included.
- `hooks` lets a task take part in decisions of fairseq's trainer. Only this package's tasks switch them on.
- `importing` loads fairseq without its side effects, and `patching` has the tools that the patches use.

Importing this package loads neither torch nor fairseq.
"""

import functools

from cas_lstm_plugins.plugin.patches import importing, patching


@functools.cache
def apply() -> None:
    """Import fairseq and apply the bug fixes, once.

    Raises:
        UserError: The installed fairseq lacks something that is patched.
    """
    importing.import_fairseq()
    importing.hide_deprecations()
    from cas_lstm_plugins.models.weights import allow_fairseq_types

    with patching.explaining_missing_imports():
        from cas_lstm_plugins.plugin.patches.fixes import batching, checkpoints, distributed, half_precision, numpy2

    batching.keep_last_batch()
    allow_fairseq_types()
    checkpoints.copy_atomically()
    checkpoints.restart_rebatched_epochs()
    checkpoints.write_once()
    distributed.agree_on_resuming()
    distributed.broadcast_with_torch()
    distributed.follow_torchrun()
    distributed.keep_cpu_runs_off_the_gpu()
    distributed.report_nan_as_divergence()
    half_precision.save_master_weights()
    numpy2.restore_compat_long()
    numpy2.widen_index_offsets()
