"""When a run stops."""

import functools
import logging
import sys
from typing import Any

from cas_lstm_plugins.compat.ranks import on_any_rank

logger = logging.getLogger(__name__)


def _is_scheduled(cfg: Any, updates: int, epoch: int, end_of_epoch: bool) -> bool:
    """Whether a run that was not stopping would validate now."""
    intervals = [cfg.dataset.validate_interval_updates, 0 if end_of_epoch else cfg.checkpoint.save_interval_updates]
    by_updates = any(interval > 0 and updates % interval == 0 for interval in intervals)
    return by_updates or (end_of_epoch and epoch % cfg.dataset.validate_interval == 0)


def _is_saving(cfg: Any, updates: int, epoch: int, end_of_epoch: bool) -> bool:
    """Whether a run that was not stopping would save now."""
    interval = cfg.checkpoint.save_interval_updates
    return (interval > 0 and updates % interval == 0) or (end_of_epoch and epoch % cfg.checkpoint.save_interval == 0)


def _patch(train: Any) -> None:
    stock, stock_rule = train.validate_and_save, train.should_stop_early

    @functools.cache
    def validation_size(trainer: Any, *subsets: str) -> float:
        """In updates, at most: a batch costs less to validate than to train on."""
        if trainer.cfg.dataset.disable_validation:
            return 0
        batches = sum(len(trainer.get_valid_iterator(subset)) for subset in subsets)
        return batches * trainer.task.cfg.batch_pieces / trainer.cfg.optimization.update_freq[0]

    def validate_and_save(cfg: Any, trainer: Any, task: Any, epoch_itr: Any, subsets: Any, end_of_epoch: bool) -> Any:
        rule = getattr(task, "stop_rule", None)
        if rule is None:
            return stock(cfg, trainer, task, epoch_itr, subsets, end_of_epoch)
        updates = trainer.get_num_updates()
        now = (cfg, updates, epoch_itr.epoch, end_of_epoch)
        scheduled, saving = _is_scheduled(*now) and updates != rule.last_validated, _is_saving(*now)
        rule.last_validated = updates if scheduled else rule.last_validated
        last_epoch = end_of_epoch and epoch_itr.epoch == cfg.optimization.max_epoch
        started, hours = trainer._local_cumulative_training_time(), cfg.optimization.stop_time_hours
        rule.clock.updated(started)
        late = hours > 0 and rule.clock.must_stop(started, hours * 3600, scheduled, validation_size(trainer, *subsets))
        interrupted, late = on_any_rank([rule.interrupted, late], trainer)
        if interrupted:
            rule.interrupted = True
            if not scheduled:  # the kill that follows a signal may not wait for the validation
                train.checkpoint_utils.save_checkpoint(cfg.checkpoint, trainer, epoch_itr, None)
        if late:
            logger.info("stopping, to validate and save within the time limit")
            rule.hours_used_up = hours
        if interrupted or late or (last_epoch and not (scheduled and saving)):
            cfg.optimization.max_update = updates  # of fairseq's ways to stop, this one validates and saves
        schedule = trainer.lr_scheduler if hasattr(trainer.lr_scheduler, "validated") else None
        if schedule:
            schedule.follows_task = True

        def should_stop_early(cfg: Any, score: float | None) -> bool:  # called between validating and saving
            if scheduled and schedule and score is not None:
                schedule.validated(score)
                trainer.lr_step_update()
            return scheduled and rule.out_of_patience(score, cfg.checkpoint)

        train.should_stop_early = should_stop_early
        try:
            scores, stop = stock(cfg, trainer, task, epoch_itr, subsets, end_of_epoch)
        finally:
            train.should_stop_early = stock_rule
        if scores[0] is not None and not (saving or stop):  # fairseq looks for a new best only when it saves
            train.checkpoint_utils.save_checkpoint(cfg.checkpoint, trainer, epoch_itr, scores[0])
        ended = trainer._local_cumulative_training_time()
        rule.clock.training_again(ended, None if scores[0] is None else ended - started)
        return scores, stop

    validate_and_save.patched = True  # type: ignore[attr-defined]
    train.validate_and_save = validate_and_save


def let_tasks_decide() -> None:
    """fairseq forgets its patience on resume, spends some on a run's closing validation, cannot be asked to stop,
    and starts its last validation only when its time is up.

    A task with a `stop_rule` takes these decisions over; others are left alone. The training script may be loaded
    after us, or as `__main__`, so such a task calls this when training begins.
    """
    for name in ("fairseq_cli.train", "__main__", "__mp_main__"):
        module: Any = sys.modules.get(name)
        is_trainer = getattr(getattr(module, "__spec__", None), "name", None) == "fairseq_cli.train"
        if is_trainer and not hasattr(module.validate_and_save, "patched"):
            _patch(module)
