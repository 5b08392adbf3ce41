"""Every patch to fairseq and torch, one to a function, each with its cause.

- `fixes` mends bugs. `apply` puts them in place for every model and task, fairseq's own included.
- `hooks` lets a task take part in decisions of fairseq's trainer. Only this package's tasks switch them on.
- `torchrun` mends the launcher of several ranks, in a process that has no fairseq.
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
        from cas_lstm_plugins.plugin.patches import fixes

    allow_fairseq_types()
    fixes.keep_last_batch()
    fixes.copy_atomically()
    fixes.restart_rebatched_epochs()
    fixes.write_once()
    fixes.agree_on_resuming()
    fixes.broadcast_with_torch()
    fixes.follow_torchrun()
    fixes.keep_cpu_runs_off_the_gpu()
    fixes.report_nan_as_divergence()
    fixes.save_master_weights()
    fixes.restore_compat_long()
    fixes.widen_index_offsets()
