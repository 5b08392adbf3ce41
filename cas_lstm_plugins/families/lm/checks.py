"""What can be known to be wrong with the training of a model that predicts the next token."""

from argparse import Namespace

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.base import require_preset
from cas_lstm_plugins.plugin.tasks import averaging, sentence_lm, stream_lm
from cas_lstm_plugins.storage.manifest import DataManifest


def check_training(args: Namespace, data: DataManifest) -> None:
    task = require_preset(args, "task")
    sentence_lm.check_criterion(args)
    if task == "cas_sentence_lm":
        sentence_lm.check_task(args)
    else:
        averaging.check_averaging(args)
    if task == "cas_stream_lm":
        stream_lm.check_streams(args)
        stream_lm.check_batch(args.max_tokens)
    if args.sentence_avg and args.criterion == "cas_sequence_loss":
        raise UserError("This loss is already a mean over sequences. Leave out --sentence-avg.")
    if getattr(args, "closed_vocabulary", False):
        _check_all_known(args, data)


def _check_all_known(args: Namespace, data: DataManifest) -> None:
    for split in (args.train_subset, *args.valid_subset.split(",")):
        if split in data.splits and any(data.splits[split].unknown):
            raise UserError(
                f"The '{split}' split has unknown tokens, and the model's vocabulary is closed. Remove them."
            )
