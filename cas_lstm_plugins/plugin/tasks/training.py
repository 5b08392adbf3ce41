"""What all our tasks add to fairseq's training."""

import contextlib
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

import numpy as np
import torch
from fairseq.data import Dictionary, data_utils
from fairseq.data.iterators import EpochBatchIterator, ShardedIterator
from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.tasks import FairseqTask
from omegaconf import II
from torch import nn

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.weights import load_weights
from cas_lstm_plugins.ops.recurrent import backend_in_use
from cas_lstm_plugins.ops.stack import guard
from cas_lstm_plugins.plugin.criterions import symbol_counts
from cas_lstm_plugins.plugin.patches import hooks
from cas_lstm_plugins.plugin.replay import ReplayedCriterion, preserved_buffers
from cas_lstm_plugins.plugin.stopping import Clock, StopRule, take_over_stopping
from cas_lstm_plugins.plugin.tasks.averaging import WeightAverage
from cas_lstm_plugins.processes import keep_freed_memory
from cas_lstm_plugins.text.vocabularies.subwords import fingerprint, tags_among

logger = logging.getLogger(__name__)


class ShardedBatchIterator(EpochBatchIterator):
    """Cuts each batch into `pieces` before sharding, so that more ranks than batches can share one update.

    A rank takes `per_update` pieces for an update; a checkpoint counts its place in the epoch by that.
    """

    def __init__(self, dataset: Any, batches: Any, pieces: int, per_update: int, **options: Any) -> None:
        super().__init__(dataset, dataset.collater, batches, persistent_workers=False, **options)
        self.pieces = pieces
        self.per_update = per_update

    def __len__(self) -> int:
        return math.ceil(len(self.frozen_batches) * self.pieces / self.num_shards)

    def ordered_batches(self, epoch: int, fix_batches_to_gpus: bool, shuffle: bool) -> list[Any]:
        if self.pieces == 1:
            return super().ordered_batches(epoch, fix_batches_to_gpus, shuffle)
        batches = list(self.frozen_batches)
        if shuffle:
            with data_utils.numpy_seed(self.seed + epoch):  # the order that uncut batches get
                np.random.shuffle(batches)
        pieces = [batch[first :: self.pieces] for batch in batches for first in range(self.pieces)]
        shard = list(ShardedIterator(pieces, self.num_shards, self.shard_id, fill_value=[]))
        if self._supports_prefetch:
            self.dataset.prefetch([index for piece in shard for index in piece])
        return shard


_SHARDING_OPTIONS = (
    "seed",
    "num_shards",
    "shard_id",
    "num_workers",
    "epoch",
    "skip_remainder_batch",
    "grouped_shuffling",
)


_OUTPUT_INITS = ChoiceEnum(["plain", "unigram"])


@dataclass
class TrainingConfig(FairseqDataclass):
    init_weights: Optional[str] = field(  # noqa: UP045 (fairseq cannot read `str | None`)
        default=None, metadata={"help": "start from the weights in this checkpoint or safetensors file"}
    )
    batch_pieces: int = field(
        default=1, metadata={"help": "cut each training batch into this many, for ranks to share"}
    )
    tf32: bool = field(
        default=False, metadata={"help": "let float32 products on a GPU round their inputs to TF32 while training"}
    )
    min_gain: float = field(
        default=0.0, metadata={"help": "a validation is a gain only if it beats the last gain by this share"}
    )
    dropout_epochs: int = field(
        default=0, metadata={"help": "raise dropout from none in the first epoch to all of it after this many"}
    )
    output_init: _OUTPUT_INITS = field(  # type: ignore[valid-type]
        default="plain", metadata={"help": "unigram starts a new model's guesses from the symbols' frequencies"}
    )
    average_patience: int = field(
        default=0, metadata={"help": "start averaging the weights after this many validations with no gain; 0 never"}
    )
    average_after: int = field(default=0, metadata={"help": "or else after this many updates; 0 never"})
    average_power: float = field(
        default=0.0, metadata={"help": "the mean weighs its t-th weights by t to this power; 0 weighs all alike"}
    )
    update_freq: list[int] = II("optimization.update_freq")  # noqa: RUF009 (gives a string)


def check_training(config: Any) -> None:
    if config.dropout_epochs < 0:
        raise UserError(f"--dropout-epochs is {config.dropout_epochs}; it must be at least 0.")
    if not 0 <= config.min_gain < 1:
        raise UserError(f"--min-gain is {config.min_gain}; it must be at least 0 and below 1. For 0.5%, give 0.005.")
    if min(config.average_patience, config.average_after) < 0 or not 0 <= config.average_power < math.inf:
        raise UserError("--average-patience, --average-after and --average-power must be at least 0.")


def is_for_training(options: dict[str, Any]) -> bool:
    """Whether these are the options with which the trainer asks for its training batches."""
    return "update_epoch_batch_itr" in options


def dropout_rates(model: nn.Module) -> dict[tuple[nn.Module, str], float]:
    """Each rate, by the module that holds it and its name there."""
    return {
        (module, name): rate
        for module in model.modules()
        for name, rate in vars(module).items()
        if isinstance(rate, float) and ("dropout" in name or (name == "p" and "Dropout" in type(module).__name__))
    }


def _start_from_unigrams(model: Any, dictionary: Any) -> None:
    if not hasattr(getattr(model, "decoder", None), "start_output"):
        raise UserError("--output-init unigram is for this package's translators and language models. Leave it out.")
    log_counts = symbol_counts(dictionary).log1p()
    with torch.no_grad():
        model.decoder.start_output(log_counts - log_counts.mean())


class TrainingTask(FairseqTask):
    """Adds exact resuming, the same updates on any number of ranks, a stop rule, averaging and replayed updates.

    It goes first among the task's bases, with `TrainingConfig` among those of the task's config.
    """

    reads_labelled_batches = True  # `patches.hooks` then gives each batch a "seed" and an "is_filler"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        hooks.install()
        self.stop_rule = StopRule()
        self._average = WeightAverage()
        self._began = False
        self._full_rates: dict[tuple[nn.Module, str], float] = {}
        self._replayed: ReplayedCriterion | None = None

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = super().build_model(cfg, from_checkpoint)
        if self.cfg.init_weights and not from_checkpoint:
            load_weights(model, Path(self.cfg.init_weights), len(tags_among(self.source_dictionary.symbols)))
        elif str(self.cfg.output_init) == "unigram" and not from_checkpoint:
            _start_from_unigrams(model, self.target_dictionary)
        return model

    def _raise_dropout(self, epoch: int, model: Any) -> None:
        """Dropout only slows a model that sees its text for the first time, and is needed more with each reading."""
        self._full_rates = self._full_rates or dropout_rates(model)
        share = min(1.0, (epoch - 1) / self.cfg.dropout_epochs)
        for (module, name), rate in self._full_rates.items():
            if getattr(module, name) != share * rate:
                setattr(module, name, share * rate)
                self._replayed = None  # its graphs hold the old rates

    def begin_epoch(self, epoch: int, model: Any) -> None:
        super().begin_epoch(epoch, model)
        if self.cfg.dropout_epochs > 0:
            self._raise_dropout(epoch, model)
        if self._began:
            return
        self._began = True
        check_training(self.cfg)
        logger.info("back end: %s", backend_in_use(next(model.parameters()).device))
        if self.cfg.tf32:
            torch.backends.cuda.matmul.allow_tf32 = True
        keep_freed_memory()
        if take_over_stopping():  # in anybody else's training loop, nothing would act on a signal
            self.stop_rule.listen_for_signals()

    def begin_valid_epoch(self, epoch: int, model: Any) -> None:
        super().begin_valid_epoch(epoch, model)
        if torch.distributed.is_initialized():
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, 0)  # batch norm's statistics: validate what rank 0 will save
        self._average.swap_in(model.parameters())
        if guard.counts:
            logger.info(
                "stack range since the start: %d sequences, %d checked twice, %d redone in log space",
                guard.counts["sequences"],
                guard.counts["checked"],
                guard.counts["redone"],
            )

    def get_batch_iterator(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if not is_for_training(options):
            return super().get_batch_iterator(dataset, *args, **options)
        if self.cfg.batch_pieces < 1:
            raise UserError(f"--batch-pieces is {self.cfg.batch_pieces}; it must be at least 1.")
        epoch = options["epoch"]
        rebatch = options["disable_iterator_cache"] or options["update_epoch_batch_itr"]
        # fairseq keeps the batches of the first epoch that a process sees, which after a resume is another one.
        batching_epoch = 1 if self.can_reuse_epoch_itr(dataset) and not rebatch else epoch
        stock_iterator = super().get_batch_iterator(dataset, *args, **options | {"epoch": batching_epoch})
        return ShardedBatchIterator(
            dataset,
            stock_iterator.frozen_batches,
            pieces=self.cfg.batch_pieces,
            per_update=self.cfg.update_freq[min(epoch, len(self.cfg.update_freq)) - 1],
            buffer_size=options["data_buffer_size"],
            **{name: options[name] for name in _SHARDING_OPTIONS},
        )

    def train_step(
        self, sample: Any, model: Any, criterion: Any, optimizer: Any, update_num: int, ignore_grad: bool = False
    ) -> Any:
        self._average.swap_out(model.parameters())
        if sample.get("seed") is not None:
            torch.manual_seed(sample["seed"])
        if self._replayed is None or not self._replayed.serves(model, criterion, optimizer):
            self._replayed = ReplayedCriterion(model, criterion, optimizer)
        # A rank that has run out of batches gets a filler, which must count for nothing and leave no trace.
        is_filler = ignore_grad or sample.get("is_filler", False)
        try:
            with preserved_buffers(model) if is_filler else contextlib.nullcontext():
                loss, size, logged = super().train_step(sample, model, self._replayed, optimizer, update_num, is_filler)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            # The trainer would skip the batch and carry on, which quietly trains on less data.
            raise MemoryError(f"{error} Use smaller batches, and raise --update-freq to match.") from error
        if not is_filler:
            return loss, size, logged
        return loss, 0, {key: 0 * value for key, value in logged.items()}

    def optimizer_step(self, optimizer: Any, model: Any, update_num: int) -> None:
        super().optimizer_step(optimizer, model, update_num)
        if not self._average.count:
            has_stalled = 0 < self.cfg.average_patience <= self.stop_rule.validations_since_best
            if not (has_stalled or 0 < self.cfg.average_after <= update_num):
                return
            logger.info("averaging the weights from update %d on", update_num + 1)
        self._average.add(model.parameters(), self.cfg.average_power)

    def before_saving(self, model: Any) -> None:
        """Runs on all ranks, unlike `checkpoint_state`."""
        self._average.swap_in(model.parameters())

    def checkpoint_state(self) -> dict[str, Any]:
        """What `set_checkpoint_dict` gets back on resume."""
        return {
            "best": self.stop_rule.best,
            "validations_since_best": self.stop_rule.validations_since_best,
            "above_bound": self.stop_rule.above_bound,
            "closing_seconds": self.stop_rule.clock.closing,
            "interrupted": self.stop_rule.interrupted,
            "hours_used_up": self.stop_rule.hours_used_up,
            "vocabulary": fingerprint(self.source_dictionary.symbols),
            "average": dict(vars(self._average)),
        }

    def get_checkpoint_dict(self) -> dict[str, Any]:
        return {type(self).__name__: self.checkpoint_state()}  # fairseq hands back only what is under the class's name

    def set_checkpoint_dict(self, state: dict[str, Any]) -> None:
        self.stop_rule = StopRule(
            best=state["best"],
            validations_since_best=state["validations_since_best"],
            clock=Clock(closing=state.get("closing_seconds")),
        )
        self._average = WeightAverage(**state.get("average", {}))


class OneDictionaryTask(FairseqTask):
    """A task whose data folder has one `dict.txt`, which source and target share."""

    def __init__(self, cfg: Any, **kwargs: Any) -> None:
        super().__init__(cfg, **kwargs)
        self.dictionary = Dictionary.load(str(Path(cfg.data, "dict.txt")))

    @property
    def source_dictionary(self) -> Any:
        return self.dictionary

    @property
    def target_dictionary(self) -> Any:
        return self.dictionary
