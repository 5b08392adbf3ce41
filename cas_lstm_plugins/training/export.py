"""A run as a small folder with no pickle in it."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import cas_lstm_plugins
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.families import LANGUAGE_MODELLING, Runtime, family_of
from cas_lstm_plugins.families.loading import open_model, origin_of
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.inference.metrics import Metrics, metric_title
from cas_lstm_plugins.storage import data_folder, run_folder
from cas_lstm_plugins.storage.manifest import ExportManifest, write_manifest
from cas_lstm_plugins.storage.model_folder import CARD, WEIGHTS, ModelFolder
from cas_lstm_plugins.text.files import lines

if TYPE_CHECKING:
    from cas_lstm_plugins.models.weights import Weights

logger = logging.getLogger(__name__)

PLAIN, HUGGING_FACE = FORMATS = ("plain", "hugging-face")
_CardWriter = Callable[[ModelFolder, ExportManifest, Metrics | None], str]


def _mean_weights(checkpoints: list[Weights]) -> Weights:
    """The mean of the floating-point entries, and the last checkpoint's others. Tied tensors stay tied."""
    *earlier, last = checkpoints
    means_by_address = {}
    for name, tensor in last.items():
        if tensor.is_floating_point() and tensor.data_ptr() not in means_by_address:
            total = sum((weights[name].double() for weights in earlier), tensor.double())
            means_by_address[tensor.data_ptr()] = (total / len(checkpoints)).to(tensor.dtype)
    return {name: means_by_address.get(tensor.data_ptr(), tensor) for name, tensor in last.items()}


def _validate(model: ModelFolder) -> Metrics:
    origin = origin_of([model], Runtime())
    lines.logger.disabled = True  # it would warn of numbered lines in a text that the user never named
    try:
        return origin.measure(origin.family.options_type(split="valid")).metrics
    finally:
        lines.logger.disabled = False


def _is_worse(mean: Metrics, best: ModelFolder) -> bool:
    """By the metric that chose the best checkpoint if `evaluate` gives that, and otherwise by the task's usual one."""
    selected_by = run_folder.describe(best.weights).config["checkpoint"]["best_checkpoint_metric"]
    metric = selected_by if selected_by in mean.values() else mean.main()
    of_mean = mean.values()[metric]
    of_best = _validate(best).values()[metric]
    if mean.best_of([of_mean, of_best], metric) == of_mean:
        return False
    logger.warning(
        "The mean is worse on validation than the best checkpoint (%s %.4g against %.4g), so that checkpoint is "
        "exported in its place. Average fewer, or add --even-if-worse.",
        metric_title(metric),
        of_mean,
        of_best,
    )
    return True


def _write_weights(checkpoints: list[tuple[run_folder.CheckpointInfo, Weights]], path: Path) -> list[int]:
    """Write their mean. Returns their updates."""
    from cas_lstm_plugins.models.weights import write_weights

    write_weights(_mean_weights([weights for _, weights in checkpoints]), path)
    return [info.updates for info, _ in checkpoints]


def _write_run(
    model: ModelFolder, folder: Path, average: int | None, even_if_worse: bool, card: _CardWriter | None
) -> ExportManifest:
    run = model.path
    chosen = run_folder.read_checkpoints(run)[-average:] if average else [run_folder.read_checkpoint(model.weights)]
    if average and len(chosen) < average:
        raise UserError(
            f"{run} has {len(chosen)} different checkpoints, too few for --average {average}. Average fewer, or keep "
            "more in training with fairseq's --keep-last-epochs or --save-interval-updates."
        )
    weights = folder / WEIGHTS
    updates = _write_weights(chosen, weights)
    validation = _validate(dataclasses.replace(model, weights=weights)) if len(chosen) > 1 else None
    if validation and not even_if_worse:
        has_best = (run / run_folder.CHECKPOINTS["best"]).exists()
        best = open_model(run) if has_best else model
        if _is_worse(validation, best):
            model = best
            validation = None
            updates = _write_weights([run_folder.read_checkpoint(best.weights)], weights)

    details = family_of(model.manifest).export_details(dataclasses.replace(model, weights=weights))
    if model.stock_task:  # it may not be the architecture's own, and decides the state from which a line starts
        details = details | {"fairseq_task": model.stock_task["_name"]}
    manifest = ExportManifest(
        **dataclasses.replace(model.manifest, details=details).inherited(),
        arch=model.manifest.arch,
        data=dataclasses.replace(model.manifest.data, path=""),
        model=model.config,
        updates=updates,
        exported_by=cas_lstm_plugins.__version__,
    )
    data_folder.copy_vocabulary(model.vocabulary_folder, folder)
    if card:
        (folder / CARD).write_text(card(model, manifest, validation), encoding="utf-8")
    write_manifest(folder, manifest)
    return manifest


def _copy_export(model: ModelFolder, folder: Path) -> ExportManifest:
    assert isinstance(model.manifest, ExportManifest)
    for name in (WEIGHTS, CARD):
        if (model.path / name).is_file():  # missing weights are reported when they are read
            shutil.copyfile(model.path / name, folder / name)
    data_folder.copy_vocabulary(model.path, folder)
    write_manifest(folder, model.manifest)
    return model.manifest


def export(
    run: Path,
    out: Path,
    checkpoint: str | None = None,
    average: int | None = None,
    *,
    even_if_worse: bool = False,
    card: _CardWriter | None = None,
    format: str = PLAIN,
) -> ExportManifest:
    """Write one checkpoint (by default the best), or the mean of the last `average` ones. The folder holds no path.

    A mean is validated. If it is worse than the best checkpoint, that is written instead, unless `even_if_worse`.
    `card` gives the text of the README, from the run, the new manifest, and the validation of a mean.
    The `format` "hugging-face" is the same folder with more files, and can be made from a plain export too.
    """
    if format not in FORMATS:
        raise unknown_choice("format", format, FORMATS)
    if average and checkpoint == "best":
        raise UserError("--average takes the last checkpoints, not the best. Leave out one of the two options.")
    if even_if_worse and not average:
        raise UserError("--even-if-worse is for a mean of checkpoints. Add --average, or leave it out.")
    model = open_model(run, checkpoint or ("last" if average else "best"))
    is_export = isinstance(model.manifest, ExportManifest)
    if is_export and (format == PLAIN or average or checkpoint):
        raise UserError(f"{run} is an exported model already. Give a training run from `casctl train`.")
    if format == HUGGING_FACE:
        if (family := family_of(model.manifest)) is not LANGUAGE_MODELLING:
            raise UserError(
                f"--format {format} is for language models, and {run} is a model for {family.title}. Leave it out."
            )
        from cas_lstm_plugins import hugging_face  # before any work, since transformers may be missing

    with atomic_dir(out) as folder:
        manifest = _copy_export(model, folder) if is_export else _write_run(model, folder, average, even_if_worse, card)
        if format == HUGGING_FACE:
            hugging_face.add_files(open_model(folder))
    return manifest
