"""From what the user asked for to a checked fairseq-train command. Writes nothing."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.architectures import find_architecture
from cas_lstm_plugins.corpora.manifest import Manifest, common_part, read_manifest
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.files import is_vacant
from cas_lstm_plugins.pipeline import data_folder, run_folder
from cas_lstm_plugins.pipeline.environment import user_dir
from cas_lstm_plugins.pipeline.loading import fairseq_dictionary
from cas_lstm_plugins.pipeline.model_folder import ModelFolder, open_model
from cas_lstm_plugins.pipeline.training import checks, flags
from cas_lstm_plugins.pipeline.training.flags import Flags

_EVERY_RUN = {
    "distributed_world_size": 1,  # fairseq would take every GPU, and multiply the batch by their number
    "num_workers": 0,
    "log_interval": 10,
    "keep_last_epochs": 5,
    "keep_interval_updates": 5,
}
_SELECT_BY: dict[str, dict[str, object]] = {
    "loss": {"best_checkpoint_metric": "loss"},
    "bleu": {
        "eval_bleu": True,
        "eval_bleu_args": '{"beam": 1, "max_len_a": 3, "max_len_b": 10}',
        "eval_bleu_remove_bpe": "sentencepiece",
        "best_checkpoint_metric": "bleu",
        "maximize_best_checkpoint_metric": True,
    },
}
_LIMITS = ("--max-update", "--max-epoch", "--stop-time-hours")


@dataclass(frozen=True)
class Request:
    data: Path
    arch: str
    out: Path
    seed: int | None = None
    max_updates: int | None = None
    max_epochs: int | None = None
    max_minutes: float | None = None
    patience: int | None = None
    select_by: str | None = None
    init_from: Path | None = None
    fairseq_flags: Sequence[str] = ()


@dataclass(frozen=True)
class Plan:
    request: Request
    words: list[str]  # fairseq-train's arguments
    args: argparse.Namespace  # the same, parsed
    manifest: Manifest  # the run's
    resume: run_folder.Saved | None
    parameters: int

    @property
    def command(self) -> str:
        return shlex.join(["fairseq-train", *self.words])

    def limit_reached(self, saved: run_folder.Saved) -> str | None:
        """The option that ends training at this checkpoint, if one does."""
        args = self.args
        progress = {
            "--patience": (saved.task_state.get("validations_since_best", 0), args.patience),
            "--max-updates": (saved.updates, args.max_update),
            "--max-epochs": (saved.epochs, args.max_epoch),
            "--max-minutes": (saved.minutes, args.stop_time_hours * 60),
        }
        return next((f"{option} {limit:g}" for option, (done, limit) in progress.items() if 0 < limit <= done), None)


def _existing_run(request: Request, data: dict[str, str]) -> Manifest | None:
    if is_vacant(request.out):
        return None
    try:
        run = read_manifest(request.out, "run")
    except UserError as error:
        raise UserError(f"--out must be a new folder or a run to resume. {error}") from None
    if run["arch"] != request.arch:
        raise UserError(
            f"{request.out} is a run of {run['arch']}. Resume it with that --arch, or choose another --out."
        )
    if run["data"]["sha256"] != data["sha256"]:
        raise UserError(
            f"{request.out} was trained on other data ({run['data']['path']}). Choose another --out; "
            "--init-from can start it from this run's weights."
        )
    return run


def _parent(request: Request, data: Manifest) -> ModelFolder:
    assert request.init_from is not None
    parent = open_model(request.init_from)
    if parent.manifest["arch"] != request.arch:
        raise UserError(f"{parent.path} is a {parent.manifest['arch']}. Fine-tune it with that --arch.")
    if parent.manifest["vocabulary"] != data["vocabulary"]:
        raise UserError(
            f"{request.data} has another vocabulary than {parent.path}. Preprocess it with --vocab-from {parent.path}."
        )
    return parent


def _asked_for(request: Request) -> Flags:
    if request.select_by is not None and request.select_by not in _SELECT_BY:
        raise unknown_choice("--select-by", request.select_by, _SELECT_BY)
    if request.max_minutes is not None and not request.max_minutes > 0:
        raise UserError(f"--max-minutes is {request.max_minutes:g}; it must be above 0.")
    passed_on = flags.from_words(request.fairseq_flags)
    checks.check_flags(passed_on)
    settings = {
        "seed": request.seed,
        "patience": request.patience,
        "max_update": request.max_updates,
        "max_epoch": request.max_epochs,
        "stop_time_hours": request.max_minutes and request.max_minutes / 60,
    }
    return flags.from_settings(settings | _SELECT_BY.get(request.select_by or "", {})) | passed_on


def _count_parameters(args: argparse.Namespace, request: Request, data: Manifest, parent: ModelFolder | None) -> int:
    """Builds the model, and so lets it refuse its options now."""
    from fairseq.models import ARCH_MODEL_REGISTRY

    from cas_lstm_plugins.models.weights import load_weights

    dictionary = fairseq_dictionary(data_folder.load_subwords(request.data, data))
    task = argparse.Namespace(source_dictionary=dictionary, target_dictionary=dictionary, cfg=args)
    model = ARCH_MODEL_REGISTRY[args.arch].build_model(args, task)
    if parent:
        load_weights(model, parent.weights)
    return sum(parameter.numel() for parameter in model.parameters())


def plan_training(request: Request) -> Plan:
    architecture, asked = find_architecture(request.arch), _asked_for(request)
    data = read_manifest(request.data, "data")
    if data["task"] != architecture.task:
        raise UserError(f"{request.data} is {data['task']} data. `casctl archs` lists the architectures for that.")
    data_folder.verify(request.data, data)
    reference, out = data_folder.reference(request.data, data), request.out.absolute()
    run = _existing_run(request, reference)
    resume = run and run_folder.latest(request.out)

    parent = None
    own = {"save_dir": out, "log_format": "json", "tensorboard_logdir": out / run_folder.TENSORBOARD}
    if run and resume:
        # The stored flags, not today's preset: a run keeps the settings that it began with.
        settings, origin = run["flags"], run.get("init_from")
        if request.init_from and origin != str(request.init_from.absolute()):
            raise UserError(f"{request.out} was not started from {request.init_from}. Choose another --out.")
        if resume.path.name != run_folder.CHECKPOINTS["last"]:
            own["restore_file"] = resume.path.absolute()
    else:
        settings, origin = flags.from_settings({**architecture.preset, **_EVERY_RUN}), None
        if request.init_from:
            parent, origin = _parent(request, data), str(request.init_from.absolute())
            settings |= flags.from_settings({key: value for key, value in parent.config.items() if key != "_name"})
            own["init_weights"] = parent.weights.absolute()
    settings = settings | asked
    once = {name: settings.pop(name) for name in asked if name in _LIMITS or name.startswith("--reset-")}
    if not once.keys() & _LIMITS:
        once["--max-epoch"] = [str(architecture.epochs)]

    source, target = data["languages"]
    first = {"user_dir": user_dir(), "arch": request.arch, "source_lang": source, "target_lang": target}
    every = flags.from_settings(first | own) | settings | once
    words = [reference["path"], *flags.to_words(every)]
    checks.check_paths(request.data, words)
    args = flags.parse(words)
    checks.check_settings(args)
    checks.check_lengths(args, data)
    if resume:
        checks.check_resumable(args, resume)
    manifest = (run or {}) | common_part(data)
    manifest |= {"arch": request.arch, "data": reference, "flags": settings, "init_from": origin}
    return Plan(request, words, args, manifest, resume or None, _count_parameters(args, request, data, parent))
