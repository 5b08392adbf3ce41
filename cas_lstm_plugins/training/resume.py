"""What a training starts from, and whether that fits: nothing, a run to resume, or a model to fine-tune."""

import argparse
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import family_of
from cas_lstm_plugins.families.loading import open_model
from cas_lstm_plugins.files import is_vacant
from cas_lstm_plugins.inference.building import model_config
from cas_lstm_plugins.storage import data_folder, run_folder
from cas_lstm_plugins.storage.manifest import DataManifest, RunManifest, read_manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.vocabularies.subwords import tags_among
from cas_lstm_plugins.training.config import TrainConfig

logger = logging.getLogger(__name__)

_MAY_CHANGE = re.compile(r"^_name$|dropout|^length_limit$")  # model options


@dataclass(frozen=True, kw_only=True)
class StartingPoint:
    run: RunManifest | None  # of the folder, if training was started in it before
    checkpoint: run_folder.CheckpointInfo | None  # to resume from, if that training saved one
    init_from: str | None  # the model that the run fine-tunes
    parent: ModelFolder | None  # the same, opened, unless the run has weights of its own by now


def _existing_run(config: TrainConfig, data: DataManifest) -> RunManifest | None:
    out = config.out
    if is_vacant(out):
        return None
    try:
        run = read_manifest(out, RunManifest)
    except UserError as error:
        raise UserError(f"--out must be a new folder or a run to resume. {error}") from None
    if run.arch != config.arch:
        raise UserError(f"{out} is a run of {run.arch}. Resume it with that --arch, or choose another --out.")
    if run.data.sha256 != data_folder.reference(config.data, data).sha256:
        raise UserError(
            f"{out} was trained on other data ({run.data.path}). Choose another --out; "
            "--init-from can start it from this run's weights."
        )
    return run


def _open_parent(path: Path, config: TrainConfig, data: DataManifest) -> ModelFolder:
    parent = open_model(path)
    for arch in (parent.manifest.arch, parent.config["_name"]):
        if arch != config.arch:
            raise UserError(f"{parent.path} is a {arch}. Fine-tune it with that --arch.")
    known = parent.vocabulary.pieces
    pieces = data_folder.load_vocabulary(config.data, data).pieces
    new = pieces[len(known) :]
    if pieces[: len(known)] != known or len(tags_among(new)) < len(new):  # only tags may be added
        raise UserError(
            f"{config.data} has another vocabulary than {parent.path}. Preprocess it with --vocab-from {parent.path}."
        )
    family_of(data).check_fine_tuning(parent, data)
    return parent


def find_starting_point(config: TrainConfig, data: DataManifest) -> StartingPoint:
    run = _existing_run(config, data)
    checkpoint = run_folder.latest(config.out) if run else None
    last = config.out / run_folder.CHECKPOINTS["last"]
    if checkpoint and checkpoint.path != last and last.exists():
        logger.warning(
            "%s is damaged, so the run resumes from %s, at update %d.", last, checkpoint.path.name, checkpoint.updates
        )
    init_from = run.init_from if run else None
    if config.init_from:
        if checkpoint and init_from != str(config.init_from.absolute()):
            raise UserError(f"{config.out} was not started from {config.init_from}. Choose another --out.")
        init_from = str(config.init_from.absolute())
    elif init_from and not checkpoint:  # a path in a manifest is a record, and is never followed
        raise UserError(
            f"{config.out} was to start from {init_from}, and has saved nothing yet. Give --init-from again."
        )
    parent = _open_parent(config.init_from, config, data) if config.init_from and not checkpoint else None
    return StartingPoint(run=run, checkpoint=checkpoint, init_from=init_from, parent=parent)


def check_resumable(args: argparse.Namespace, checkpoint: run_folder.CheckpointInfo) -> None:
    """Rates, batch sizes, limits and patience may change on resume. What defines the run may not."""
    saved = checkpoint.config
    run = checkpoint.path.parent
    if any(saved["common"][name] != getattr(args, name) for name in ("bf16", "fp16")):
        precision = next((name for name in ("bf16", "fp16") if saved["common"][name]), "fp32")
        if saved["task"].get("tf32"):
            precision = "tf32"
        raise UserError(f"{run} was trained with --precision {precision}. Keep that, or use --init-from.")
    config = model_config(args.arch, vars(args))
    # A run from before an option existed was trained with that option's default.
    trained_with = {name: getattr(type(config), name) for name in vars(config)} | saved["model"]
    fixed = {name: value for name, value in trained_with.items() if not _MAY_CHANGE.search(name)}
    fixed["seed"] = saved["common"]["seed"]
    for part in ("optimizer", "criterion", "lr_scheduler"):
        options = saved[part]  # a namespace for fairseq's older components, such as adamax
        fixed[part] = options["_name"] if isinstance(options, dict) else options._name
    fixed["best_checkpoint_metric"] = saved["checkpoint"]["best_checkpoint_metric"]
    defaults = vars(config)
    for name, before in fixed.items():
        now = getattr(args, name, defaults.get(name))
        if now != before:
            raise UserError(
                f"{run} was trained with {flag_name(name)} {before}, and cannot resume with {now}. "
                "Keep that setting, or choose another --out."
            )
