"""From what the user asked for to a checked fairseq-train command. Writes nothing."""

import argparse
import dataclasses
import math
import shlex
from dataclasses import dataclass, field

from cas_lstm_plugins.architectures import Architecture, find_architecture
from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.environment import user_dir
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import Family, family_of
from cas_lstm_plugins.families.base import require_preset
from cas_lstm_plugins.files import is_vacant
from cas_lstm_plugins.plugin import calls
from cas_lstm_plugins.storage import data_folder, run_folder
from cas_lstm_plugins.storage.manifest import DataManifest, RunManifest, read_manifest
from cas_lstm_plugins.text.vocabularies.subwords import tags_among
from cas_lstm_plugins.training import checks, flags, settings
from cas_lstm_plugins.training.config import TrainConfig, resolve_auto
from cas_lstm_plugins.training.flags import Flags
from cas_lstm_plugins.training.layout import Layout, batch_limit, batch_settings, choose_layout
from cas_lstm_plugins.training.resume import StartingPoint, check_resumable, find_starting_point

_COMPONENTS = {"--task", "--criterion", "--optimizer", "--lr-scheduler"}
_LIMITS = {"--max-update", "--max-epoch", "--stop-time-hours"}  # not stored, so that a resume can go further


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: TrainConfig
    words: list[str]  # fairseq-train's arguments
    args: argparse.Namespace  # the same, parsed
    manifest: RunManifest
    resume: run_folder.CheckpointInfo | None
    layout: Layout
    environment: dict[str, str] = field(default_factory=dict)  # for its trainers, over ours

    @property
    def parameters(self) -> int:
        return self.manifest.parameters

    @property
    def command(self) -> str:
        launcher = ["torchrun", *self.layout.torchrun_options(), "--no-python"] if self.layout.ranks > 1 else []
        return shlex.join([*launcher, "fairseq-train", *self.words])

    @property
    def smaller_batches(self) -> str:
        """Options that make the same updates in less memory."""
        name, size = batch_limit(self.args)
        batches = self.args.update_freq[0] * self.layout.ranks
        global_batch = self.config.global_batch or size * batches // getattr(self.args, "batch_pieces", 1)
        return f"--global-batch {global_batch} -- {flag_name(name)} {max(size // 2, 1)}"

    def limit_reached(self, checkpoint: run_folder.CheckpointInfo) -> str | None:
        """The option that ends training at this checkpoint, if one does."""
        goal = getattr(self.args, "stop_within", 0)
        if goal and checkpoint.task_state.get("above_bound", math.inf) <= goal:
            return f"--stop-within {goal:g}"
        minutes = max(checkpoint.minutes, checkpoint.task_state.get("hours_used_up", 0) * 60)
        progress = {
            "--patience": (checkpoint.task_state.get("validations_since_best", 0), self.args.patience),
            "--max-updates": (checkpoint.updates, self.args.max_update),
            "--max-epochs": (checkpoint.epochs, self.args.max_epoch),
            "--max-minutes": (minutes, self.args.stop_time_hours * 60),
        }
        for option, (done, limit) in progress.items():
            if 0 < limit <= done:
                return f"{option} {limit:g}"
        return None


@dataclass(frozen=True, kw_only=True)
class _Job:
    """What is known before the flags are settled."""

    config: TrainConfig
    architecture: Architecture
    family: Family
    data: DataManifest
    requested: Flags
    start: StartingPoint


def _open_job(config: TrainConfig) -> _Job:
    architecture = find_architecture(config.arch)
    data = read_manifest(config.data, DataManifest)
    family = family_of(data)
    if not family.trains(architecture):
        raise UserError(
            f"{config.data} is for {family.title}, and {config.arch} is not. `casctl archs` lists the architectures."
        )
    requested = settings.requested_flags(config, family)
    data_folder.verify(config.data, data)
    start = find_starting_point(config, data)
    return _Job(config=config, architecture=architecture, family=family, data=data, requested=requested, start=start)


def _fixed_flags(job: _Job) -> Flags:
    """Those that casctl works out anew at each start: paths, the log's format, and the architecture's limit."""
    out = job.config.out.absolute()
    checkpoint = job.start.checkpoint
    options: dict[str, object] = {
        "user_dir": user_dir(),
        "arch": job.config.arch,
        **job.family.data_flags(job.data),
        "save_dir": out,
        "log_format": "json",
        "tensorboard_logdir": out / run_folder.TENSORBOARD,
    }
    if job.start.parent:
        options["init_weights"] = job.start.parent.weights.absolute()
    elif checkpoint and job.start.init_from:
        # A task builds a fine-tuned model differently, as by leaving pretrained vectors frozen, and must do so again.
        options["init_weights"] = checkpoint.path.absolute()
    if checkpoint and checkpoint.path.name != run_folder.CHECKPOINTS["last"]:
        options["restore_file"] = checkpoint.path.absolute()
    if not job.requested.keys() & _LIMITS:
        options["max_epoch"] = job.architecture.epochs or None
        options["max_update"] = job.architecture.updates or None
    return flags.from_settings(options)


def _words(job: _Job, run_flags: Flags) -> list[str]:
    """All of fairseq-train's arguments."""
    return [str(job.config.data.absolute()), *flags.to_words(_fixed_flags(job) | run_flags)]


def _check_remembered(job: _Job, stored: Flags, merged: Flags) -> None:
    """A flag that the user has typed again is the user's own, and has replaced the stored one."""
    remembered = flags.without(stored, job.requested)
    checks.check_before_parsing(job.config.out, remembered)
    model_options = {name for name, _, _ in flags.model_options(job.config.arch)}
    checks.check_free_text(job.config.out, remembered, flags.actions(_words(job, merged)), model_options)


def _run_flags(job: _Job) -> Flags:
    """The preset's or the stored flags, with the user's over them."""
    revision = job.config.preset_revision
    starting = settings.starting_flags(job.architecture, job.family, job.data, job.start, job.requested, revision)
    if not job.start.checkpoint:
        checks.check_rate_suits_optimizer(starting, job.requested)
    merged = settings.merged_flags(starting, job.requested, job.config, job.family)
    if job.start.run:
        _check_remembered(job, flags.normalised(job.start.run.flags), merged)
    if not job.requested.keys() & _COMPONENTS:
        return merged
    # A component that is replaced takes its flags with it.
    orphans = flags.unknown(_words(job, merged)) - job.requested.keys()
    return flags.without(merged, orphans)


def _parse_checked(job: _Job, run_flags: Flags) -> argparse.Namespace:
    words = _words(job, run_flags)
    checks.check_paths(job.config.data, words)
    args = flags.parse(words)
    checks.check_settings(args, job.family)
    return args


def _with_schedule(job: _Job, run_flags: Flags) -> Flags:
    """A new run gets intervals and a period that suit its data. A resumed one keeps what it has."""
    given = flags.values(run_flags)
    if job.start.run:
        settings.warn_of_restart(job.data, job.architecture, given)
        return run_flags
    return flags.from_settings(settings.schedule_settings(job.data, job.architecture, given)) | run_flags


def _check_final(job: _Job, args: argparse.Namespace) -> None:
    job.family.check_training(args, job.data)
    checks.check_lengths(args, job.data, job.family)
    if job.start.checkpoint:
        check_resumable(args, job.start.checkpoint)


def _count_parameters(job: _Job, args: argparse.Namespace) -> int:
    """Builds the model, and so lets it refuse its options now."""
    from cas_lstm_plugins.models.budget import NoInitialisation
    from cas_lstm_plugins.models.weights import load_weights

    vocabulary = data_folder.load_vocabulary(job.config.data, job.data)
    with NoInitialisation():
        model = calls.build_model(args, vocabulary.pieces, job.data.details).plain
    if job.start.parent:
        load_weights(model, job.start.parent.weights, len(tags_among(vocabulary.pieces)))
    return sum(parameter.numel() for parameter in model.parameters())


def _run_manifest(job: _Job, run_flags: Flags, args: argparse.Namespace) -> RunManifest:
    start = job.start
    earlier = [manifest for manifest in (start.run, start.parent and start.parent.manifest) if manifest]
    data = dataclasses.replace(job.data, details=job.family.run_details(job.data, earlier, args))
    return RunManifest(
        **data.inherited(),
        arch=job.config.arch,
        data=data_folder.reference(job.config.data, job.data),
        flags=flags.without(run_flags, _LIMITS),
        text_sha256=data_folder.text_hashes(job.data),
        init_from=start.init_from,
        parameters=_count_parameters(job, args),
        starts=start.run.starts if start.run else [],
    )


def plan_training(config: TrainConfig) -> Plan:
    """The plan for a new or a resumed run. Raises `UserError` for anything that can be known to be wrong."""
    config = resolve_auto(config, has_begun=not is_vacant(config.out))
    job = _open_job(config)
    run_flags = _run_flags(job)
    args = _parse_checked(job, run_flags)
    update_freq = args.update_freq
    if config.global_batch:
        batch = batch_settings(config.global_batch, args)
        run_flags = run_flags | flags.from_settings(batch)
        update_freq = [batch["update_freq"]]
    run_flags = _with_schedule(job, run_flags)

    # `run_flags` describe an update on one device and are what is stored, so that a run can resume on any number.
    layout = choose_layout(config.machines, args.cpu)
    if layout.ranks > 1:
        require_preset(args, "task")
    words = _words(job, run_flags | flags.from_settings(layout.settings(update_freq)))
    args = flags.parse(words)
    _check_final(job, args)
    manifest = _run_manifest(job, run_flags, args)
    return Plan(config=config, words=words, args=args, manifest=manifest, resume=job.start.checkpoint, layout=layout)
