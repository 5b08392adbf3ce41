"""The fairseq flags of a run: those that the user asked for, over those of its preset or its past."""

import logging
import math
from collections.abc import Mapping

from cas_lstm_plugins.architectures import Architecture, Settings
from cas_lstm_plugins.architectures.base import validating_every
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.families import FAMILIES, Family
from cas_lstm_plugins.inference.metrics import metric_title
from cas_lstm_plugins.storage.manifest import DataManifest
from cas_lstm_plugins.training import checks, flags
from cas_lstm_plugins.training.config import PRECISION_FLAGS, TrainConfig, precision_settings
from cas_lstm_plugins.training.flags import Flags
from cas_lstm_plugins.training.resume import StartingPoint

logger = logging.getLogger(__name__)

_EVERY_RUN: Settings = {"num_workers": 0, "log_interval": 10, "keep_last_epochs": 5, "keep_interval_updates": 5}
_SELECT_BY_LOSS: Settings = {"best_checkpoint_metric": "loss"}
_LEAST_DECAY = 0.02
_MOST_DECAY = 0.5
_LONG_EPOCH = 12_000_000  # tokens, or about 10,000 updates
_FEWEST_UPDATES = 20  # between validations within an epoch
_INTERVALS = {"validate_interval", "save_interval", "validate_interval_updates", "save_interval_updates"}


def _selection_settings(metric: str | None, family: Family) -> Settings:
    if metric is None:
        return {}
    if metric == "loss":
        return _SELECT_BY_LOSS
    if metric in family.selection_metrics:
        return family.selection_metrics[metric]
    for other in FAMILIES.values():
        if metric in other.selection_metrics:
            name = metric_title(metric)
            raise UserError(f"Only {other.title} has {name if name.isupper() else metric}. Leave out --select-by.")
    raise unknown_choice("--select-by", metric, ["loss", *family.selection_metrics])


def _own_settings(config: TrainConfig) -> dict[str, float | None]:
    """The options of casctl that stand for one flag of fairseq's each."""
    return {
        "seed": config.seed,
        "patience": config.patience,
        "max_update": config.max_updates,
        "max_epoch": config.max_epochs,
        "stop_time_hours": config.max_minutes and config.max_minutes / 60,
    }


def check_given_once(config: TrainConfig) -> None:
    """Refuse a command that sets one thing in two ways, whether twice after the `--` or on both sides of it."""
    own = flags.from_settings({**_own_settings(config), "best_checkpoint_metric": config.select_by})
    flags.check_given_once([*config.fairseq_flags, *flags.to_words(own)])


def requested_flags(config: TrainConfig, family: Family) -> Flags:
    """casctl's options as fairseq's flags, and then those that follow `--`."""
    if config.max_minutes is not None and not config.max_minutes > 0:
        raise UserError(f"--max-minutes is {config.max_minutes:g}; it must be above 0.")
    passed_on = flags.from_words(config.fairseq_flags)
    checks.check_flags(passed_on)
    if config.global_batch and "--update-freq" in passed_on:
        raise UserError("--global-batch sets --update-freq. Give one of them.")
    options = {
        **_own_settings(config),
        **precision_settings(config.precision or "fp32"),
        **_selection_settings(config.select_by, family),
    }
    return flags.from_settings(options) | passed_on


def _fitted_settings(
    architecture: Architecture, data: DataManifest, start: StartingPoint, requested: Flags
) -> Settings:
    """What a small preset takes from the size of its data, and from how it is used."""
    tokens = max(data.splits["train"].tokens[-1], 1)
    settings: dict[str, str | int | float | bool] = {}
    if tokens > _LONG_EPOCH:  # and not at an epoch's end too, where a validation might come too soon to show a gain
        settings.update(validating_every(10_000))
    if requested.get("--best-checkpoint-metric") == ["bleu"]:  # it dips by chance
        settings.update(lr_patience=1, patience=5)
    if start.parent:  # a trained model needs its dropout at once, and must not forget what the new text lacks
        settings["dropout_epochs"] = 0
    elif architecture.decay_tokens:
        decay = min(architecture.decay_tokens / tokens, _MOST_DECAY)
        settings["weight_decay"] = float(f"{decay:.2g}") if decay >= _LEAST_DECAY else 0.0
    return settings


def starting_flags(
    architecture: Architecture,
    family: Family,
    data: DataManifest,
    start: StartingPoint,
    requested: Flags,
    revision: int,
) -> Flags:
    """What the run would have if the user asked for nothing."""
    parent_config = start.parent.config if start.parent else {}
    inherited = flags.from_settings({name: value for name, value in parent_config.items() if name != "_name"})
    if start.run:  # the stored flags, not today's preset: a run keeps the settings that it began with
        return inherited | flags.normalised(start.run.flags)
    preset = architecture.preset_for(parent_config | flags.values(requested), revision)
    if architecture.suits_any_limit and revision not in architecture.earlier_presets:
        preset = {**preset, **_fitted_settings(architecture, data, start, requested)}
    from_data = {} if start.parent else family.model_defaults(data, architecture)
    return flags.from_settings({**_EVERY_RUN, **preset}) | inherited | flags.from_settings(from_data)


def merged_flags(starting: Flags, requested: Flags, config: TrainConfig, family: Family) -> Flags:
    """`requested` over `starting`. An option that stands for several flags replaces them all."""
    replaced: set[str] = set()
    if config.select_by:
        for settings in (_SELECT_BY_LOSS, *family.selection_metrics.values()):
            replaced |= flags.from_settings(settings).keys()
    if config.precision:
        replaced |= PRECISION_FLAGS
    return flags.without(starting, replaced) | requested


# What an architecture gives in epochs, as the numbers of updates that fairseq takes


def _count(given: Mapping[str, str], option: str) -> int:
    """An option's value, or 1 if it has no whole number; fairseq refuses those."""
    value = given.get(option, "")
    return max(int(value), 1) if value.isdecimal() else 1


def _updates_per_epoch(data: DataManifest, given: Mapping[str, str]) -> int:
    rows_per_update = _count(given, "batch_size") * _count(given, "update_freq")
    return math.ceil(data.splits["train"].kept / rows_per_update)


def _last_update(given: Mapping[str, str], epoch: int) -> int:
    """0 if only time limits the run."""
    updates_in = {"max_update": 1, "max_epoch": epoch}
    return min((_count(given, option) * size for option, size in updates_in.items() if option in given), default=0)


def schedule_settings(data: DataManifest, architecture: Architecture, given: Mapping[str, str]) -> Settings:
    """The validation interval and the cosine's period, at the `given` batch size and limits."""
    if not architecture.validations_per_epoch:
        return {}
    settings: dict[str, str | int | float | bool] = {}
    epoch = _updates_per_epoch(data, given)
    interval = max(math.ceil(epoch / architecture.validations_per_epoch), _FEWEST_UPDATES)
    if interval < epoch and not given.keys() & _INTERVALS:
        settings.update(validating_every(interval))
    if given.get("lr_scheduler") == "cosine":
        settings["lr_period_updates"] = max(epoch * architecture.epochs, _last_update(given, epoch))
    return settings


def warn_of_restart(data: DataManifest, architecture: Architecture, given: Mapping[str, str]) -> None:
    """A resumed run keeps its cosine, which a higher limit or a smaller batch may outlast."""
    if not architecture.validations_per_epoch or given.get("lr_scheduler") != "cosine":
        return
    period = _count(given, "lr_period_updates")
    last = _last_update(given, _updates_per_epoch(data, given))
    if last > period:
        remedy = f"To stretch it, add `-- --lr-period-updates {last}`."
        logger.warning("The rate's cosine ends at update %d, and then restarts at a tenth. %s", period, remedy)
