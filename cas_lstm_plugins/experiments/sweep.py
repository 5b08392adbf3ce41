"""Training several models over the same trials and seeds."""

import dataclasses
import math
import random
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError, check_count
from cas_lstm_plugins.experiments.workers import Result, Workers, assign_devices
from cas_lstm_plugins.files import atomic_dir, is_vacant
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import data_folder, run_folder
from cas_lstm_plugins.storage.manifest import (
    FILE_NAME,
    Budget,
    DataManifest,
    FinishedRun,
    SweepManifest,
    read_manifest,
    write_manifest,
)
from cas_lstm_plugins.storage.sweep_folder import MOST_SEEDS, MOST_TRIALS, chosen_trial, seed_names, trial_names
from cas_lstm_plugins.training import flags
from cas_lstm_plugins.training.config import TrainConfig, resolve_auto
from cas_lstm_plugins.training.events import DivergenceError
from cas_lstm_plugins.training.plan import Plan
from cas_lstm_plugins.training.settings import check_given_once

_Runs = dict[str, TrainConfig]  # by name, as in "lstm/seed-1"
_Range = Callable[[float], str]  # a place from 0 up to 1 -> the value there
_TRIAL_SEEDS = 1000  # added to a trial's number, so that no final run repeats the luck that it was chosen for
_FEW_CHECKPOINTS = ("--keep-last-epochs", "1", "--keep-interval-updates", "1")  # besides the best and the last


def _parse_range(text: str) -> _Range:
    """Raises ValueError if it is none."""
    if ":" not in text:
        choices = text.split(",")
        if len(choices) < 2 or not all(choices):
            raise ValueError
        return lambda place: choices[int(place * len(choices))]
    kind, *ends = text.split(":")
    low, high = map(int if kind == "int" else float, ends)
    if not -math.inf < low < high < math.inf:
        raise ValueError
    if kind == "int":
        return lambda place: str(math.floor(low + place * (high + 1 - low)))
    if kind == "uniform":
        return lambda place: f"{low + place * (high - low):.4g}"
    if kind == "log" and low > 0:
        return lambda place: f"{low * (high / low) ** place:.4g}"
    raise ValueError


def draw_trials(search: Sequence[str], trials: int, seed: int) -> list[list[str]]:
    """fairseq flags for each trial, from entries such as "lr=log:1e-4:1e-2".

    A range is cut into a stretch for each trial, and each stretch is drawn from once, so even few trials cover it.
    """
    drawn: list[list[str]] = [[] for _ in range(trials)]
    for entry in search:
        name, _, text = entry.partition("=")
        flag = flag_name(name.lstrip("-"))
        try:
            if not re.fullmatch(r"--[a-z][\w-]*", flag):
                raise ValueError
            value_at = _parse_range(text)
        except ValueError:
            raise UserError(
                f"--search {entry} is not a range. Write it as in lr=log:1e-4:1e-2, dropout=uniform:0:0.5, "
                "max-tokens=int:128:512 or pooling=max,mean, with the lower end first."
            ) from None
        if flag in drawn[0]:
            raise UserError(f"--search has two ranges for {flag}. Keep one.")
        generator = random.Random(f"{seed} {flag}")
        for words, stretch in zip(drawn, generator.sample(range(trials), trials), strict=True):
            words += [flag, value_at((stretch + generator.random()) / trials)]
    return drawn


def parse_models(entries: Sequence[str]) -> dict[str, list[str]]:
    """Entries such as "lstm=--cell lstm" -> each model's flags."""
    models: dict[str, list[str]] = {}
    for entry in entries or ["model"]:
        name, _, words = entry.partition("=")
        refusal = UserError(
            f"--model {entry} is not a new name with its flags. Write it as in --model 'lstm=--cell lstm'."
        )
        if not re.fullmatch(r"\w[\w.+-]*", name) or name.lower() in (*map(str.lower, models), FILE_NAME):
            raise refusal
        try:
            models[name] = shlex.split(words)
        except ValueError:
            raise refusal from None
    return models


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    base: TrainConfig  # what all runs share; `out` is the sweep's folder
    models: Mapping[str, Sequence[str]]  # each one's flags; the first is the baseline
    seeds: int
    search: Sequence[str] = ()
    trials: int = 0
    search_seed: int = 1
    trial_updates: int | None = None

    def __post_init__(self) -> None:
        check_count("--seeds", self.seeds, MOST_SEEDS)
        check_count("--trials", self.trials, MOST_TRIALS, least=0)
        check_given_once(self.base)
        if bool(self.search) != bool(self.trials):
            raise UserError("--trials and --search go together. Give both or neither.")
        if self.trial_updates and not self.search:
            raise UserError("--trial-updates shortens the trials of a search. Give --search too, or leave it out.")
        if self.trial_updates and self.base.max_updates and self.trial_updates >= self.base.max_updates:
            raise UserError("--trial-updates must be below --max-updates. Lower it, or leave it out.")
        searched = self.searched_flags()
        for words in (self.base.fairseq_flags, *self.models.values()):
            flags.check_given_once(words)
            given = flags.from_words(words).keys()
            if "--seed" in given | searched:
                raise UserError("A sweep sets each run's seed. Use --seeds, and leave out --seed.")
            if both := given & searched:
                raise UserError(f"{min(both)} is both given and searched for. Leave out one of them.")

    def _trial_flags(self) -> list[list[str]]:
        return draw_trials(self.search, self.trials, self.search_seed)

    def searched_flags(self) -> set[str]:
        return set(flags.from_words(self._trial_flags()[0])) if self.trials else set()

    def budget(self) -> Budget:
        return Budget(
            arch=self.base.arch,
            max_updates=self.base.max_updates,
            max_epochs=self.base.max_epochs,
            max_minutes=self.base.max_minutes,
            patience=self.base.patience,
            select_by=self.base.select_by,
            global_batch=self.base.global_batch,
            precision=self.base.precision,
            flags=list(self.base.fairseq_flags),
            search=list(self.search),
            trials=self.trials,
            search_seed=self.search_seed,
            trial_updates=self.trial_updates,
        )

    def _config(self, model: str, name: str, seed: int, trial_flags: Sequence[str]) -> TrainConfig:
        model_flags = flags.from_words(self.models[model])
        arch = " ".join(model_flags.pop("--arch", [self.base.arch]))
        words = [*_FEW_CHECKPOINTS, *self.base.fairseq_flags, *flags.to_words(model_flags), *trial_flags]
        return dataclasses.replace(self.base, arch=arch, out=self.base.out / name, seed=seed, fairseq_flags=words)

    def trial_runs(self) -> _Runs:
        runs = {}
        for model in self.models:
            trials = zip(trial_names(model, self.trials), self._trial_flags(), strict=True)
            for number, (name, trial_flags) in enumerate(trials, 1):
                config = self._config(model, name, _TRIAL_SEEDS + number, trial_flags)
                runs[name] = dataclasses.replace(config, max_updates=self.trial_updates or config.max_updates)
        return runs

    def chosen_flags(self, manifest: SweepManifest) -> dict[str, list[str]]:
        """Those of each model's best trial. All trials must have finished."""
        chosen: dict[str, list[str]] = {model: [] for model in self.models}
        if not self.trials:
            return chosen
        for model in self.models:
            trial = chosen_trial(manifest, model)
            if trial is None:
                raise UserError(f"Every trial of '{model}' diverged. Search lower rates, with another --out.")
            chosen[model] = self._trial_flags()[trial_names(model, self.trials).index(trial)]
        return chosen

    def seed_runs(self, chosen: Mapping[str, Sequence[str]]) -> _Runs:
        """Seed by seed, so that an unfinished sweep has as much of one model as of another."""
        runs = {}
        names = {model: seed_names(model, self.seeds) for model in self.models}
        for seed in range(1, self.seeds + 1):
            for model in self.models:
                name = names[model][seed - 1]
                runs[name] = self._config(model, name, seed, chosen.get(model, ()))
        return runs


def _compared(budget: Budget) -> dict[str, object]:
    """How often checkpoints are written may change on resume."""
    given = flags.without(flags.from_words(budget.flags), {"--save-interval-updates"})
    return vars(budget) | {"flags": given}


def _differences(before: SweepManifest, now: SweepManifest) -> Iterator[str]:
    earlier = _compared(before.budget)
    for option, value in _compared(now.budget).items():
        if earlier[option] != value:
            yield option.replace("_", "-")
    for model, words in before.models.items():
        if model not in now.models or flags.from_words(now.models[model]) != flags.from_words(words):
            yield f"model '{model}'"
    if before.data.sha256 != now.data.sha256:
        yield "data"
    if now.seeds < before.seeds:
        yield "seeds"


def _as_it_began(sweep: Sweep) -> Sweep:
    """Runs that start later, on another machine or under another release, get the same precision and presets."""
    base = sweep.base
    if is_vacant(base.out):
        return dataclasses.replace(sweep, base=resolve_auto(base, has_begun=False))
    stored = read_manifest(base.out, SweepManifest)
    base = dataclasses.replace(base, preset_revision=stored.preset_revision)
    return dataclasses.replace(sweep, base=resolve_auto(base, has_begun=True, stored=stored.budget.precision))


def _current_manifest(sweep: Sweep) -> SweepManifest:
    """With what has finished so far. Seeds and models may be added to a sweep, and nothing else changed."""
    out = sweep.base.out
    data = read_manifest(sweep.base.data, DataManifest)
    manifest = SweepManifest(
        **data.inherited(),
        data=data_folder.reference(sweep.base.data, data),
        budget=sweep.budget(),
        models={model: list(words) for model, words in sweep.models.items()},
        seeds=sweep.seeds,
        finished={},
        preset_revision=sweep.base.preset_revision,
    )
    if is_vacant(out):
        return manifest
    before = read_manifest(out, SweepManifest)
    if difference := next(_differences(before, manifest), None):
        raise UserError(
            f"{out} is a sweep that differs in {difference}. Only more seeds and models can be added to it, so that "
            "all runs have the same budget; for this one, choose another --out."
        )
    # A trial that was removed is not trained again: it might then win, with the seeds trained as another one was.
    kept = [name for name in before.finished if Path(name).name.startswith("trial") or (out / name).is_dir()]
    return dataclasses.replace(manifest, finished={name: before.finished[name] for name in kept})


def _next_runs(sweep: Sweep, manifest: SweepManifest) -> _Runs:
    """The trials that are left to do, or once those have finished, the seeds that are."""

    def unfinished(runs: _Runs) -> _Runs:
        return {name: config for name, config in runs.items() if name not in manifest.finished}

    return unfinished(sweep.trial_runs()) or unfinished(sweep.seed_runs(sweep.chosen_flags(manifest)))


def _workers(sweep: Sweep, jobs: int | None) -> Workers:
    return Workers(assign_devices(jobs, "--cpu" in sweep.base.fairseq_flags))


def commands(sweep: Sweep, jobs: int | None) -> list[str]:
    """The training commands that are left, so far as they are known: seeds wait for the trials' choice."""
    sweep = _as_it_began(sweep)
    runs = _next_runs(sweep, _current_manifest(sweep))
    workers = _workers(sweep, jobs)
    return [workers.plan(config).command for config in runs.values()]


def _finished_run(name: str, result: Result) -> FinishedRun:
    if isinstance(result, DivergenceError):
        return FinishedRun(best=None, maximize=False)
    if isinstance(result, UserError):
        raise UserError(f"{name} failed. {result}")
    plan, outcome = result
    assert outcome.saved
    return FinishedRun(
        best=outcome.saved.best,
        maximize=plan.args.maximize_best_checkpoint_metric,
        metric=plan.args.best_checkpoint_metric,
        updates=outcome.saved.updates,
        minutes=outcome.saved.minutes,
    )


def _train(sweep: Sweep, manifest: SweepManifest, workers: Workers, runs: _Runs, announce: Announce) -> None:
    """Adds each run to `manifest.finished` as it ends. After a failure, those that have begun may finish."""
    failures = []
    announce(f"Training {len(runs)} runs; each one's progress is in its {run_folder.LOG}.")
    for name, result in workers.train(runs):
        try:
            run = _finished_run(name, result)
        except UserError as error:
            failures.append(error)
            workers.close()
            continue
        manifest.finished[name] = run
        write_manifest(sweep.base.out, manifest)
        if run.best is None:
            announce(f"{name}: diverged, and is not trained again.")
        else:
            done = f"{run.updates:,} updates in {run.minutes:.1f} minutes"
            announce(f"{name}: {done}; best validation {run.metric} {run.best:g}.")
    if failures:
        raise failures[0]


def _check_search(sweep: Sweep, plan: Plan) -> None:
    if "--label-smoothing" in sweep.searched_flags() and plan.args.best_checkpoint_metric == "loss":
        raise UserError(
            "Label smoothing raises the loss that trials are ranked by, so the least would always win. "
            "Add --select-by bleu, or `-- --best-checkpoint-metric nll_loss`."
        )


def _check_each_model(sweep: Sweep, runs: _Runs, workers: Workers) -> None:
    """So that a mistake in the last model's flags is found now, and not days later."""
    one_run_by_model = {Path(name).parent: config for name, config in runs.items()}
    for config in one_run_by_model.values():
        _check_search(sweep, workers.plan(config))


def run_sweep(sweep: Sweep, jobs: int | None, command: str, announce: Announce) -> tuple[SweepManifest, int | None]:
    """Start or resume it. Returns its manifest, and the signal that stopped it, if one did."""
    sweep = _as_it_began(sweep)
    out = sweep.base.out
    manifest = _current_manifest(sweep)
    if runs := _next_runs(sweep, manifest):
        _check_each_model(sweep, runs, _workers(sweep, jobs))
    if is_vacant(out):
        with atomic_dir(out) as folder:
            write_manifest(folder, manifest)
    with run_folder.lock(out, "casctl sweep"):
        manifest = dataclasses.replace(_current_manifest(sweep), command=command)
        write_manifest(out, manifest)
        while runs := _next_runs(sweep, manifest):
            workers = _workers(sweep, jobs)
            _train(sweep, manifest, workers, runs, announce)
            if workers.signal:
                return manifest, workers.signal
        manifest = dataclasses.replace(manifest, chosen=sweep.chosen_flags(manifest))
        write_manifest(out, manifest)
        return manifest, None
