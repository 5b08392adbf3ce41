"""From what the user asked for to a checked fairseq-train command. Writes nothing."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cas_lstm_plugins.architectures import Architecture, find_architecture
from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.corpora.manifest import TASK_NAMES, Manifest, common_part, read_manifest
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.pipeline import data_folder, run_folder
from cas_lstm_plugins.pipeline.building import fairseq_dictionary, stand_in_task
from cas_lstm_plugins.pipeline.environment import user_dir
from cas_lstm_plugins.pipeline.model_folder import ModelFolder
from cas_lstm_plugins.pipeline.training import checks, flags, origins, suiting
from cas_lstm_plugins.pipeline.training.flags import Flags
from cas_lstm_plugins.pipeline.training.layout import (
    Layout,
    Machines,
    batch_limit,
    batch_settings,
    choose_layout,
    precision_settings,
)

_EVERY_RUN = {
    "num_workers": 0,
    "log_interval": 10,
    "keep_last_epochs": 5,
    "keep_interval_updates": 5,
}
_SELECT_BY: dict[str, dict[str, object]] = {
    "loss": {"best_checkpoint_metric": "loss"},
    "accuracy": {"best_checkpoint_metric": "accuracy", "maximize_best_checkpoint_metric": True},
    "bleu": {
        "eval_bleu": True,
        "eval_bleu_args": '{"beam": 1, "max_len_a": 3, "max_len_b": 10}',
        "eval_bleu_remove_bpe": "sentencepiece",
        "best_checkpoint_metric": "bleu",
        "maximize_best_checkpoint_metric": True,
    },
}
_COMPONENTS = ("--task", "--criterion", "--optimizer", "--lr-scheduler")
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
    global_batch: int | None = None
    precision: str | None = None
    machines: Machines = field(default_factory=Machines)


@dataclass(frozen=True)
class Plan:
    request: Request
    words: list[str]  # fairseq-train's arguments
    args: argparse.Namespace  # the same, parsed
    manifest: Manifest  # the run's
    resume: run_folder.Saved | None
    parameters: int
    layout: Layout
    environment: dict[str, str] = field(default_factory=dict)  # for its trainers, over our own

    @property
    def command(self) -> str:
        launcher = ["torchrun", *self.layout.torchrun_options(), "--no-python"] if self.layout.ranks > 1 else []
        return shlex.join([*launcher, "fairseq-train", *self.words])

    @property
    def smaller_batches(self) -> str:
        """Options that make the same updates in less memory."""
        (name, size), args = batch_limit(self.args), self.args
        whole = size * args.update_freq[0] * self.layout.ranks // getattr(args, "batch_pieces", 1)
        return f"--global-batch {self.request.global_batch or whole} -- {flag_name(name)} {max(size // 2, 1)}"

    def limit_reached(self, saved: run_folder.Saved) -> str | None:
        """The option that ends training at this checkpoint, if one does."""
        args = self.args
        progress = {
            "--patience": (saved.task_state.get("validations_since_best", 0), args.patience),
            "--max-updates": (saved.updates, args.max_update),
            "--max-epochs": (saved.epochs, args.max_epoch),
            "--max-minutes": (
                max(saved.minutes, saved.task_state.get("hours_used_up", 0) * 60),
                args.stop_time_hours * 60,
            ),
        }
        return next((f"{option} {limit:g}" for option, (done, limit) in progress.items() if 0 < limit <= done), None)


def _asked_for(request: Request) -> Flags:
    if request.select_by is not None and request.select_by not in _SELECT_BY:
        raise unknown_choice("--select-by", request.select_by, _SELECT_BY)
    if request.max_minutes is not None and not request.max_minutes > 0:
        raise UserError(f"--max-minutes is {request.max_minutes:g}; it must be above 0.")
    passed_on = flags.from_words(request.fairseq_flags)
    checks.check_flags(passed_on)
    settings: dict[str, object] = {
        "seed": request.seed,
        "patience": request.patience,
        "max_update": request.max_updates,
        "max_epoch": request.max_epochs,
        "stop_time_hours": request.max_minutes and request.max_minutes / 60,
    }
    settings |= precision_settings(request.precision or "fp32")
    if request.global_batch and "--update-freq" in passed_on:
        raise UserError("--global-batch sets --update-freq. Give one of them.")
    return flags.from_settings(settings | _SELECT_BY.get(request.select_by or "", {})) | passed_on


def _checked_data(request: Request, architecture: Architecture) -> Manifest:
    data = read_manifest(request.data, "data")
    if data["task"] != architecture.task:
        raise UserError(
            f"{request.data} is for {TASK_NAMES[data['task']]}, and {request.arch} is not. "
            "`casctl archs` lists the architectures."
        )
    for metric, task in (("BLEU", "translation"), ("accuracy", "classification")):
        if request.select_by == metric.lower() and data["task"] != task:
            raise UserError(f"Only {task} has {metric}. Leave out --select-by.")
    data_folder.verify(request.data, data)
    return data


def _count_parameters(args: argparse.Namespace, request: Request, data: Manifest, parent: ModelFolder | None) -> int:
    """Builds the model, and so lets it refuse its options now."""
    from fairseq.models import ARCH_MODEL_REGISTRY

    from cas_lstm_plugins.models.weights import load_weights

    dictionary = fairseq_dictionary(data_folder.load_vocabulary(request.data, data))
    task = stand_in_task(data, dictionary, cfg=args)
    model = ARCH_MODEL_REGISTRY[args.arch].build_model(args, task)
    if parent:
        load_weights(model, parent.weights)
    return sum(parameter.numel() for parameter in model.parameters())


def plan_training(request: Request) -> Plan:
    architecture, asked = find_architecture(request.arch), _asked_for(request)
    data = _checked_data(request, architecture)
    reference, out = data_folder.reference(request.data, data), request.out.absolute()
    run = origins.existing_run(request.out, request.arch, reference)
    resume = run_folder.latest(request.out) if run else None

    origin = run and run.get("init_from")
    if request.init_from:
        if resume and origin != str(request.init_from.absolute()):
            raise UserError(f"{request.out} was not started from {request.init_from}. Choose another --out.")
        origin = str(request.init_from.absolute())
    parent = origins.open_parent(Path(origin), request.arch, request.data, data) if origin and not resume else None
    preset = architecture.preset_for((parent.config if parent else {}) | flags.values(asked))
    # The stored flags, not today's preset: a run keeps the settings that it began with.
    settings = run["flags"] if run else flags.from_settings({**preset, **_EVERY_RUN})
    if not run and not request.init_from:
        settings |= flags.from_settings(suiting.model_options(data, architecture))
    if not resume and "--lr" not in asked and asked.get("--optimizer") not in (None, settings["--optimizer"]):
        raise UserError(f"The preset's rate is for {settings['--optimizer'][0]}. Give --lr with another --optimizer.")
    if parent:
        inherited = flags.from_settings({key: value for key, value in parent.config.items() if key != "_name"})
        settings = inherited | settings
    if request.select_by:
        settings = {name: settings[name] for name in settings if name not in flags.from_settings(_SELECT_BY["bleu"])}
    if request.precision:
        settings = {name: settings[name] for name in settings if name not in ("--bf16", "--fp16")}
    settings = settings | asked
    limits = {name: settings.pop(name) for name in _LIMITS if name in asked}

    own = {
        "user_dir": user_dir(),
        "arch": request.arch,
        **dict(zip(("source_lang", "target_lang"), data.get("languages", ()), strict=False)),
        "save_dir": out,
        "log_format": "json",
        "tensorboard_logdir": out / run_folder.TENSORBOARD,
        "init_weights": parent and parent.weights.absolute(),
        "restore_file": resume.path.absolute()
        if resume and resume.path.name != run_folder.CHECKPOINTS["last"]
        else None,
        "max_epoch": None if limits else architecture.epochs or None,
        "max_update": None if limits else architecture.updates or None,
    }

    def arguments(**last: object) -> list[str]:
        return [
            reference["path"],
            *flags.to_words(flags.from_settings(own) | settings | limits | flags.from_settings(last)),
        ]

    if asked.keys() & _COMPONENTS:  # a component that is replaced takes its own flags with it
        for name in flags.unknown(arguments()) - asked.keys():
            settings.pop(name, None)
    checks.check_paths(request.data, arguments())
    args = flags.parse(arguments())
    checks.check_settings(args)
    if request.global_batch:
        settings |= flags.from_settings(batch_settings(request.global_batch, args))
    if not run:
        given = flags.values(settings | limits)
        settings = flags.from_settings(suiting.schedule(data, architecture, given)) | settings
    else:
        suiting.warn_of_restart(data, architecture, flags.values(settings | limits))
    # The stored settings describe an update on one device, so that a run can resume on any number.
    layout = choose_layout(request.machines, args.cpu)
    if layout.ranks > 1:
        checks.check_own_task(args)
    update_freq = [int(settings["--update-freq"][0])] if request.global_batch else args.update_freq
    words = arguments(**layout.settings(update_freq))
    args = flags.parse(words)
    if data["task"] in ("lm", "reverse-copy"):
        checks.check_language_model(args, data)
    if data["task"] == "classification":
        checks.check_classifier(args, data)
    checks.check_lengths(args, data)
    if resume:
        checks.check_resumable(args, resume)
    manifest = (run or {}) | common_part(data)
    if "longest_source" in manifest:
        manifest["longest_source"] = max(
            known["longest_source"] for known in (data, run, parent and parent.manifest) if known
        )
    manifest |= {"arch": request.arch, "data": reference, "flags": settings, "init_from": origin}
    return Plan(request, words, args, manifest, resume, _count_parameters(args, request, data, parent), layout)
