"""Adding up what a recipe's commands would take, one command after another."""

import copy
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cas_lstm_plugins
from cas_lstm_plugins.corpora import protocols
from cas_lstm_plugins.corpora.downloads import sizes
from cas_lstm_plugins.corpora.downloads.catalogue import CORPORA
from cas_lstm_plugins.corpora.downloads.download import download
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.experiments.estimate import data
from cas_lstm_plugins.experiments.estimate.evaluation import evaluation_seconds
from cas_lstm_plugins.experiments.estimate.schedule import Pace, RunCost, run_cost, sweep_seconds
from cas_lstm_plugins.experiments.estimate.training import measure_pace
from cas_lstm_plugins.experiments.sweep import Sweep
from cas_lstm_plugins.experiments.workers import Workers, share_out
from cas_lstm_plugins.families.base import Announce
from cas_lstm_plugins.inference.evaluation import EvalConfig
from cas_lstm_plugins.inference.timing import seconds_of
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.storage.manifest import (
    DataManifest,
    FinishedRun,
    RunManifest,
    SweepManifest,
    read_manifest,
    write_manifest,
)

Command = Callable[[Sequence[str]], None]  # runs one of casctl's commands with these arguments

_MOST_GENERATED = {"train": 20_000, "valid": 1000}  # rows of a task that reads no text
_RUN_NAME = re.compile(r"/(seed|trial)-\d+")
_REHEARSED_RUN = "seed-1"


@dataclass(kw_only=True)
class ModelEstimate:
    name: str
    parameters: int
    pace: Pace
    run: RunCost  # one of its seeds
    trial: RunCost
    evaluation_seconds: float = 0.0  # of all its runs


@dataclass(kw_only=True)
class SweepEstimate:
    folder: Path
    models: list[ModelEstimate]
    trials: int
    has_short_trials: bool
    seeds: int
    jobs: int
    hardware: str  # of one run

    @property
    def evaluated_runs(self) -> int:
        """Of each model: its seeds, and its chosen trial if that is as long."""
        return self.seeds + bool(self.trials and not self.has_short_trials)

    def disk(self, model: ModelEstimate) -> int:
        """Of all its runs, in bytes."""
        return self.trials * model.trial.disk + self.seeds * model.run.disk

    def training_seconds(self, stopping_early: bool) -> float:
        one_trial = [model.trial.time(stopping_early) for model in self.models]
        one_seed = [model.run.time(stopping_early) for model in self.models]
        return sweep_seconds(one_trial, one_seed, self.trials, self.seeds, self.jobs)


@dataclass
class RecipeEstimate:
    """Has a method for each kind of command. They write where the commands would, so give those a scratch folder."""

    announce: Announce
    sweeps: list[SweepEstimate] = field(default_factory=list)
    other_seconds: float = 0.0  # preprocessing, the start of each command, and all but training and evaluation
    corpus_bytes: float = 0.0  # downloads, text and data folders
    omissions: list[str] = field(default_factory=list)  # a sentence for each thing that is not counted in full
    _file_scales: dict[Path, float] = field(default_factory=dict)
    _data_scales: dict[Path, data.Scales] = field(default_factory=dict)
    _rehearsed: dict[tuple[str, ...], float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._import_seconds = seconds_of(cas_lstm_plugins.register)  # each real command pays this again

    def seconds(self, stopping_early: bool = False) -> float:
        """Of the whole recipe, if every run goes on to its limit, or else stops early at its first chance."""
        training = sum(sweep.training_seconds(stopping_early) for sweep in self.sweeps)
        evaluation = sum(model.evaluation_seconds for sweep in self.sweeps for model in sweep.models)
        return training + evaluation + self.other_seconds

    def disk(self) -> float:
        """In bytes."""
        runs = sum(sweep.disk(model) for sweep in self.sweeps for model in sweep.models)
        return self.corpus_bytes + runs

    def download(self, corpus: str, out: Path, head: int | None, mirror: Path | None) -> None:
        """Writes a stand-in, and never uses the network."""
        if size := sizes.SIZES.get(corpus):
            scales = sizes.write_sample(size, out, head)
            self._file_scales |= scales
            self.corpus_bytes += sum(path.stat().st_size * scale for path, scale in scales.items())
            self.corpus_bytes += 0 if mirror else size.megabytes * 1e6
            return
        if corpus in CORPORA and not (CORPORA[corpus].stand_in or CORPORA[corpus].build):
            raise UserError(f"{corpus} has no stand-in, so this recipe cannot be estimated. Try --scale smoke.")
        _, partial = download(corpus, out, mirror, head=head, stand_in=True)
        self.corpus_bytes += data.folder_bytes(out)
        if partial and not head:
            self.omissions.append(f"The size of {corpus} is unknown, so too little is counted for it.")

    def preprocess(
        self, command: Command, words: Sequence[str], out: Path, files: Mapping[str, Path], rows: Mapping[str, int]
    ) -> None:
        """Really preprocesses the stand-in.

        Args:
            command: `casctl preprocess` for the task.
            words: Its arguments.
            out: The data folder.
            files: A file of each split that is read from text.
            rows: The sizes that were asked for, by split: of what is generated, or sampled from the text.
        """
        self.announce(f"Preprocessing a stand-in for {out.name}")
        given = {name: self._file_scales.get(path, 1.0) for name, path in files.items()}
        for name, most in _MOST_GENERATED.items():
            if not files and name in rows:
                words = [*words, f"--{name}-size", str(min(rows[name], most))]
                given[name] = max(rows[name] / most, 1.0)
        seconds = seconds_of(lambda: command(words))
        manifest = read_manifest(out, DataManifest)
        scales = data.split_scales(manifest, given)
        if "train" in rows:
            scales["train"] = rows["train"] / manifest.splits["train"].kept
        data.claim_real_size(out, scales)
        self._data_scales[out] = scales
        self.other_seconds += self._import_seconds + seconds * scales["train"]
        self.corpus_bytes += data.folder_bytes(out) * scales["train"]
        protocol = protocols.TRANSLATION.get(manifest.settings.get("protocol") or "")
        if protocol and protocol.subword_count and scales["train"] > 1:
            self.omissions.append(
                f"{out.name} keeps only frequent subwords, and its short stand-in has fewer of those than the real "
                "text. So its models' parameters, time and disk are counted too low."
            )

    def sweep(self, sweep: Sweep, jobs: int | None) -> None:
        """Times one run of each model, with the settings of its first trial. Leaves a finished sweep of one seed."""
        out = sweep.base.out
        shares = share_out(jobs, cpu="--cpu" in sweep.base.fairseq_flags)
        busy = shares[: len(sweep.models) * max(sweep.trials, sweep.seeds)]
        rivals = [share for share in busy if share.environment == shares[0].environment]
        runs = dataclasses.replace(sweep, trial_updates=None).trial_runs() or sweep.seed_runs({})
        models = []
        for name in sweep.models:
            self.announce(f"Timing {name} in {out.name}")
            config = next(config for config in runs.values() if config.out.parent.name == name)
            plan = Workers(shares).plan(dataclasses.replace(config, out=out / name / _REHEARSED_RUN))
            pace = measure_pace(plan, rivals, self._data_scales[sweep.base.data])
            cost = run_cost(plan.args, plan.parameters, pace)
            trial_args = copy.copy(plan.args)
            trial_args.max_update = sweep.trial_updates or plan.args.max_update
            trial_cost = run_cost(trial_args, plan.parameters, pace)
            models.append(ModelEstimate(name=name, parameters=plan.parameters, pace=pace, run=cost, trial=trial_cost))
        _mark_finished(sweep)
        hardware = read_manifest(plan.config.out, RunManifest).starts[-1].hardware
        self.sweeps.append(
            SweepEstimate(
                folder=out,
                models=models,
                trials=sweep.trials,
                has_short_trials=bool(sweep.trial_updates),
                seeds=sweep.seeds,
                jobs=len(shares),
                hardware=hardware,
            )
        )
        self.other_seconds += self._import_seconds

    def evaluate(self, paths: Sequence[Path], config: EvalConfig) -> None:
        """For sweeps, their models or their runs."""
        self.other_seconds += self._import_seconds
        for path in paths:
            self.announce(f"Timing an evaluation of {path.name}")
            for sweep, model in self._models_in(path):
                runs = 1 if _RUN_NAME.fullmatch(f"/{path.name}") else sweep.evaluated_runs
                run = sweep.folder / model.name / _REHEARSED_RUN
                model.evaluation_seconds += runs * evaluation_seconds(run, config)

    def report(self) -> None:
        self.other_seconds += self._import_seconds

    def other(self, name: str, command: Command, words: Sequence[str]) -> None:
        """Any other command is run on the one seed that there is, and scaled to the seeds and the text it names."""
        rehearsed = [_RUN_NAME.sub(f"/{_REHEARSED_RUN}", word) for word in words]
        key = (name, *rehearsed)
        if key not in self._rehearsed:
            self.announce(f"Timing casctl {name}")
            try:
                self._rehearsed[key] = seconds_of(lambda: command(rehearsed))
            except (UserError, OSError):
                self._rehearsed[key] = 0
                self.omissions.append(f"`casctl {name}` does not run on stand-ins, and is not counted.")
        paths = [Path(word) for word in words]
        whole_models = [path for path in paths if not _RUN_NAME.fullmatch(f"/{path.name}")]
        runs = max((sweep.evaluated_runs for path in whole_models for sweep, _ in self._models_in(path)), default=1)
        self.other_seconds += self._import_seconds + self._rehearsed[key] * runs * self._text_scale(paths)

    def _models_in(self, path: Path) -> list[tuple[SweepEstimate, ModelEstimate]]:
        """Those that the path of a sweep, a model or a run takes in."""
        return [
            (sweep, model)
            for sweep in self.sweeps
            for model in sweep.models
            if path == sweep.folder or path.is_relative_to(sweep.folder / model.name)
        ]

    def _text_scale(self, paths: Sequence[Path]) -> float:
        """How much larger the real text is than the stand-ins among these files and folders."""
        files = [file for file in self._file_scales if file in paths or file.parent in paths]
        real_bytes = sum(file.stat().st_size * self._file_scales[file] for file in files)
        return real_bytes / sum(file.stat().st_size for file in files) if files else 1.0


def _mark_finished(sweep: Sweep) -> None:
    """So that later commands take the rehearsed runs for a sweep."""
    one_seed = dataclasses.replace(sweep, seeds=1, search=(), trials=0, trial_updates=None)
    manifest = read_manifest(sweep.base.data, DataManifest)
    finished = SweepManifest(
        **manifest.inherited(),
        data=data_folder.reference(sweep.base.data, manifest),
        budget=one_seed.budget(),
        models={model: list(words) for model, words in sweep.models.items()},
        seeds=1,
        finished=dict.fromkeys(one_seed.seed_runs({}), FinishedRun(best=0.0, maximize=False)),
    )
    write_manifest(sweep.base.out, finished)
