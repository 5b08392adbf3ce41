"""Every patch to fairseq, one per function, each with its cause. Importing this package imports fairseq quietly."""

import functools

from cas_lstm_plugins.compat import noise

noise.import_fairseq()


@functools.cache
def apply() -> None:
    """Apply the patches that every use of fairseq needs, once."""
    from cas_lstm_plugins.compat import batching, checkpoints, half_precision, numpy2, ranks

    noise.hide_deprecations()
    batching.keep_last_batch()
    checkpoints.allow_fairseq_types()
    checkpoints.broadcast_with_torch()
    checkpoints.copy_atomically()
    checkpoints.prepare_saves_on_all_ranks()
    checkpoints.restart_rebatched_epochs()
    checkpoints.write_once()
    half_precision.save_master_weights()
    numpy2.restore_compat_long()
    numpy2.widen_index_offsets()
    ranks.agree_on_starting()
    ranks.follow_torchrun()
    ranks.label_batches()
