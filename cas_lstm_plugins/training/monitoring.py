"""What a run's events say: how far it has come, what its validations found, and whether it has blown up."""

import datetime
import logging
import math
import time
from pathlib import Path

from cas_lstm_plugins.families import family_of
from cas_lstm_plugins.inference.metrics import METRICS
from cas_lstm_plugins.progress import Progress, Show
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.training.events import DivergenceError, Event
from cas_lstm_plugins.training.plan import Plan

logger = logging.getLogger(__name__)

_WORST_SANE_LOSS = 72.0  # bits a prediction, or 50 nats: far worse than a guess among any vocabulary


def _has_diverged(validation: Event) -> bool:
    """A metric that is None was not finite. Where there is a perplexity, the loss may be that of a whole sentence."""
    if "perplexity" in validation:
        perplexity = validation["perplexity"]
        return perplexity is None or perplexity > math.pow(2, _WORST_SANE_LOSS)
    loss = validation.get("loss", 0)
    return loss is None or loss > _WORST_SANE_LOSS


def check_divergence(run: Path) -> None:
    """Raise `DivergenceError` if the run's last validation shows that its weights are ruined."""
    validations = [event for event in run_folder.read_metrics(run) if event["event"] == "valid"]
    if not validations or not _has_diverged(validations[-1]):
        return
    has_sane_best = not all(map(_has_diverged, validations))
    kept = " The best checkpoint is from before that." if has_sane_best else ""
    raise DivergenceError(
        f"Training diverged: at update {validations[-1]['updates']:,} the validation loss is far worse than a guess."
        f"{kept} Train with a lower rate, `-- --lr RATE`, and another --out."
    )


def validations_at(run: Path, updates: int) -> dict[str, Event]:
    """The logged validations of the weights after that many updates, by split."""
    events = run_folder.read_metrics(run)
    return {event["split"]: event for event in events if event["event"] == "valid" and event["updates"] == updates}


def warn_about_best(plan: Plan) -> None:
    """Log what the task has to say about the best checkpoint of a run that has just trained."""
    run = plan.config.out
    checkpoint = run / run_folder.CHECKPOINTS["best"]
    if not checkpoint.exists():
        return
    split = plan.args.valid_subset.split(",")[0]  # the one by which fairseq selects
    best = validations_at(run, run_folder.describe(checkpoint).updates).get(split)
    if best is None:
        return
    data = read_manifest(plan.config.data, DataManifest)
    for warning in family_of(data).training_warnings(data, split, plan.args.best_checkpoint_metric, best):
        logger.warning("%s", warning)


def _metrics(event: Event) -> list[str]:
    texts = []
    for key, value in event.items():
        if key == "loss":
            texts.append("loss not finite" if value is None else f"loss {value:.3f}")
        elif metric := METRICS.get(key):
            texts.append(f"{metric.label} {'not finite' if value is None else metric.format(value) + metric.unit}")
    return texts


class TrainingProgress:
    """Says what is to be trained, and then shows each of the training's events."""

    def __init__(self, plan: Plan, progress: Progress, show: Show) -> None:
        self._plan = plan
        self._note = progress.note
        self._show = show
        self._started = time.monotonic()
        self._first: tuple[float, list[float]] | None = None
        resumed = f", from update {plan.resume.updates:,}" if plan.resume else ""
        family = family_of(plan.manifest)
        unit = family.loss_unit(plan.manifest, plan.args)
        if getattr(plan.args, "label_smoothing", 0):
            unit += ", with label smoothing; perplexity is without"
        if plan.layout.ranks > 1:
            resumed += f", on {plan.layout.ranks} {'GPUs' if plan.layout.on_gpu else 'CPU processes'}"
        self._note(f"{plan.config.arch}, {plan.parameters:,} parameters{resumed}. Loss is in bits per {unit}.")
        for note in family.training_notes(plan.manifest, plan.args):
            self._note(note)

    def _progress(self, event: Event) -> tuple[float, float | None]:
        """The share done of the nearest limit, and the seconds to go at the pace so far."""
        args = self._plan.args
        now = time.monotonic()
        seconds = now - self._started + (self._plan.resume.minutes * 60 if self._plan.resume else 0)
        done = (event["updates"], event["epochs_done"], seconds / 3600)
        limits = (args.max_update, args.max_epoch, args.stop_time_hours)
        shares = [min(1, amount / limit) for amount, limit in zip(done, limits, strict=True) if limit > 0]
        self._first = self._first or (now, shares)
        then, earlier = self._first
        left = [(1 - new) * (now - then) / (new - old) for new, old in zip(shares, earlier, strict=True) if new > old]
        return max(shares, default=0), min(left, default=None)

    def on_event(self, event: Event) -> None:
        place = f"epoch {event['epoch']}, update {event['updates']:,}"
        if event["event"] == "valid":
            self._note(f"{place}: {event['split']} {', '.join(_metrics(event))}", "bold")
        if event["event"] != "train":
            return
        share, left = self._progress(event)
        time_left = "" if left is None else f", at most {datetime.timedelta(seconds=round(left))} left"
        line = f"{place}: {', '.join(_metrics(event)[:1])}, {event.get('tokens_per_second') or 0:,.0f} tokens/s"
        self._show(line, share, f"{share:.0%} done{time_left}")
