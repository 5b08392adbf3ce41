"""Evaluated runs in groups: checked to be comparable, summed up, and tested against each other."""

import functools
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median, stdev
from typing import TypedDict

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.experiments import evaluations
from cas_lstm_plugins.families import family_of
from cas_lstm_plugins.families.loading import open_model
from cas_lstm_plugins.inference.evaluation import Evaluation
from cas_lstm_plugins.inference.metrics import Metrics
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.storage.manifest import RunManifest, read_manifest
from cas_lstm_plugins.storage.sweep_folder import runs_in
from cas_lstm_plugins.text.files.reading import STDIN, name_of
from cas_lstm_plugins.text.files.segments import EVERY_LINE, TextLayout, read_segments

_CONFIDENCE = 0.95
_FEWEST_SEEDS = 3
_SIZE_TOLERANCE = 0.05  # of the smaller model's parameters


class RunTest(TypedDict):
    """A paired test of one run against another."""

    run: str
    against: str
    difference: float
    p: float


class _GroupFigures(TypedDict):
    name: str
    parameters: int | None  # these three are None for another system's output
    updates: int | None
    tokens_per_second: float | None
    runs: list[dict[str, str | int | None]]  # each one's path and seed
    values: list[float]
    mean: float
    standard_deviation: float | None
    best: float


class GroupSummary(_GroupFigures, total=False):
    """One row of a comparison, as `--json` prints it. The baseline has no difference, and the rest is for reports."""

    difference: float
    confidence_interval: list[float] | None
    chosen_trial: float
    published: float | None
    bootstrap: list[RunTest]


class MetricTable(TypedDict):
    metric: str
    split: str | None
    groups: list[GroupSummary]


class Comparison(MetricTable):
    """What `casctl compare --json` prints."""

    difference: float
    confidence_interval: list[float] | None
    bootstrap: list[RunTest]
    notes: list[str]


class Result:
    """A run, with one of its evaluations and what its log says of its training."""

    def __init__(self, run: Path, saved: evaluations.SavedEvaluation) -> None:
        self.path = run
        self.saved = saved
        self.manifest = read_manifest(run, RunManifest)
        events = run_folder.read_metrics(run)
        self.updates: int = max((event["updates"] for event in events), default=0)
        speeds = [event.get("tokens_per_second") for event in events if event["event"] == "train"]
        self.tokens_per_second: float | None = median(filter(None, speeds)) if any(speeds) else None

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        return self.saved.evaluation(family_of(self.manifest))

    @property
    def metrics(self) -> Metrics:
        return self.evaluation.metrics

    @property
    def seed(self) -> int:
        return int(self.manifest.flags.get("--seed", ["1"])[0])

    @property
    def hardware(self) -> str:
        return self.manifest.starts[-1].hardware


@dataclass(frozen=True)
class Output:
    """A file that another system wrote for a split, measured as a run was."""

    path: Path
    evaluation: Evaluation


Group = Sequence[Result | Output]
Groups = Mapping[str, Group]  # the first is the baseline


def _runs_of(*groups: Group) -> list[Result]:
    return [member for group in groups for member in group if isinstance(member, Result)]


def fresh_result(run: Path, request: evaluations.Request, announce: Announce) -> Result:
    """Evaluated now, unless the last such call has left the same result in the run."""
    return Result(
        run, evaluations.evaluate(open_model(run, request.checkpoint), evaluations.SCRATCH, request, announce)
    )


def read_output(path: Path, like: Result, encoding: str, layout: TextLayout) -> Output:
    """Measured against the references of `like`, with its settings."""
    references = like.evaluation.references
    if not references:
        title = family_of(like.manifest).title
        raise UserError(f"{name_of(path)} is a file, and in {title} only runs can be compared. Name a run's folder.")
    lines = list(read_segments(path, encoding, layout=layout, compose=False))
    count = len(references)
    if len(lines) < count or any(map(str.strip, lines[count:])):
        raise UserError(
            f"{name_of(path)} has {len(lines):,} lines and the '{like.metrics.split}' split has {count:,}. Give a line "
            "for each source, or name the right split with --split or --data."
        )
    metrics = like.metrics.of_outputs(lines[:count], references)
    assert metrics
    return Output(path, Evaluation(metrics=metrics, outputs=lines[:count], references=references))


def saved_result(run: Path, name: str) -> Result:
    saved = evaluations.read(run, name)
    if saved is None:
        raise UserError(
            f"{run} has no evaluation '{name}', or has trained since, or the evaluation is outdated. "
            f"Make it with `casctl evaluate --save {name}`."
        )
    return Result(run, saved)


def settings_of(run: RunManifest) -> dict[str, object]:
    """All that shapes the model, besides its seed. `cas_adam` computes what `adam` does."""
    optimizer = " ".join(run.flags.get("--optimizer", [])).removeprefix("cas_")
    return {**run.flags, "--seed": None, "--save-interval-updates": None, "--optimizer": optimizer, "--arch": run.arch}


def group_name(paths: Sequence[Path]) -> str:
    """What their paths have in common."""
    return str(paths[0]) if len(paths) == 1 else f"{os.path.commonprefix(paths)}*"  # noqa: RUF071 (as in run-*)


def _check_comparable(first: Result, other: Result) -> None:
    both = f"{first.path} and {other.path}"
    if first.manifest.task != other.manifest.task or first.saved.text != other.saved.text:
        raise UserError(f"{both} were evaluated on different test data. Evaluate both on one data folder, with --data.")
    has_same_method = first.saved.has_method(other.saved.method, family_of(first.manifest))
    if first.saved.checkpoint != other.saved.checkpoint or not has_same_method:
        raise UserError(f"{both} were evaluated with different options. Repeat `casctl evaluate --save` on both.")
    other_basis = other.metrics.basis()
    for key, value in first.metrics.basis().items():
        if value != other_basis[key]:
            raise UserError(
                f"{both} differ in their {key} ({value} and {other_basis[key]}), and so do not compare. "
                "Preprocess both alike."
            )


def _parameters(results: Sequence[Result]) -> int:
    return round(fmean(result.manifest.parameters for result in results))


def welch_interval(ours: Sequence[float], theirs: Sequence[float]) -> list[float] | None:
    """The confidence interval of the difference of the means, or None if there is no variation to judge by.

    It is Welch's, since runs are independent and the two models may vary by different amounts.
    """
    from scipy import stats

    if min(len(ours), len(theirs)) < 2 or len(set(ours)) == len(set(theirs)) == 1:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # scipy's, where all seeds of one model agree
        interval = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval(_CONFIDENCE)
    return [float(interval.low), float(interval.high)]


def _summarise_group(name: str, group: Group, metric: str) -> GroupSummary:
    values = [member.evaluation.metrics.value(metric) for member in group]
    runs = _runs_of(group)
    speeds = [run.tokens_per_second for run in runs if run.tokens_per_second is not None]
    return {
        "name": name,
        "parameters": _parameters(runs) if runs else None,
        "updates": round(fmean(run.updates for run in runs)) if runs else None,
        "tokens_per_second": fmean(speeds) if speeds else None,
        "runs": [{"path": str(own.path), "seed": own.seed if isinstance(own, Result) else None} for own in group],
        "values": values,
        "mean": fmean(values),
        "standard_deviation": stdev(values) if len(values) > 1 else None,
        "best": Metrics.best_of(values, metric),
    }


def summarise(groups: Groups, metric: str) -> list[GroupSummary]:
    """For each group its statistics, and for all but the first, their difference from that."""
    first, *other_runs = _runs_of(*groups.values())
    for other in other_runs:
        _check_comparable(first, other)
    paths = [member.path.resolve() for group in groups.values() for member in group]
    if len(set(paths)) < len(paths):
        raise UserError("A run is named twice, which would make its figure look surer than it is. Name each once.")
    baseline, *others = [_summarise_group(name, group, metric) for name, group in groups.items()]
    for summary in others:
        summary["difference"] = summary["mean"] - baseline["mean"]
        summary["confidence_interval"] = welch_interval(summary["values"], baseline["values"])
    return [baseline, *others]


def _size_cautions(groups: Mapping[str, Sequence[Result]]) -> Iterator[str]:
    sizes = {name: _parameters(results) for name, results in groups.items()}
    smallest = min(sizes, key=sizes.__getitem__)
    for name, size in sizes.items():
        if size > (1 + _SIZE_TOLERANCE) * sizes[smallest]:
            excess = size / sizes[smallest] - 1
            yield (
                f"The models differ in size: {name} has {excess:.1%} more parameters than {smallest} "
                f"({size:,} against {sizes[smallest]:,}). To match them, train each with the same --parameter-budget."
            )


def cautions(all_groups: Groups) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    groups = {name: runs for name, group in all_groups.items() if (runs := _runs_of(group))}
    all_results = [result for results in groups.values() for result in results]
    partial = [reason for result in all_results for reason in (*result.manifest.partial, *result.saved.partial)]
    if partial:
        yield f"PARTIAL DATA ({'; '.join(dict.fromkeys(partial))}). These figures do not compare with published ones."
    fewest = min(map(len, groups.values()))
    if fewest < _FEWEST_SEEDS:
        yield f"Too few seeds: {fewest} cannot show how much runs vary. Train at least {_FEWEST_SEEDS} of each model."
    for name, results in groups.items():
        if len({result.seed for result in results}) < len(results):
            yield f"Some runs of {name} share a seed, so they are not independent."
        if any(settings_of(result.manifest) != settings_of(results[0].manifest) for result in results):
            yield f"The runs of {name} differ in more than their seed."
    yield from _size_cautions(groups)
    updates = {result.updates for result in all_results}
    if len(updates) > 1:
        yield f"The runs did not train equally long: from {min(updates):,} to {max(updates):,} updates."
    if len({result.manifest.data.sha256 for result in all_results}) > 1:
        yield "The runs were trained on different data folders."
    yield from all_results[0].metrics.caveats([result.metrics for result in all_results[1:]])
    hardware = sorted({result.hardware for result in all_results})
    if len(hardware) > 1:
        yield f"The speeds are from different hardware: {'; '.join(hardware)}."


def paired_tests(ours: Group, theirs: Group, metric: str) -> list[RunTest]:
    """A test of each run against the one in the same place, if the metric has one. A lone file meets every run."""
    is_lone_file = any(len(group) == 1 and not _runs_of(group) for group in (ours, theirs))
    tests: list[RunTest] = []
    for run, baseline in itertools.product(ours, theirs) if is_lone_file else zip(ours, theirs, strict=False):
        own = run.evaluation
        if test := own.metrics.paired_test(metric, own.outputs, baseline.evaluation.outputs, own.references):
            tests.append(
                {"run": str(run.path), "against": str(baseline.path), "difference": test.difference, "p": test.p}
            )
    return tests


def _group_names(theirs: Sequence[Path], ours: Sequence[Path]) -> tuple[str, str]:
    names = group_name(theirs), group_name(ours)
    are_telling = names[0] != names[1] and "*" not in names
    return names if are_telling else ("against", "runs")


def _is_output(paths: Sequence[Path]) -> bool:
    """Whether a group is of files or pipes, and not of runs."""
    is_file = [path == STDIN or (path.exists() and not path.is_dir()) for path in paths]
    if any(is_file) and not all(is_file):
        raise UserError(f"{paths[is_file.index(True)]} is a file among runs. Put files on one side of --against.")
    return all(is_file)


def compare(
    ours: Sequence[Path],
    theirs: Sequence[Path],
    evaluation: evaluations.Request | str,
    metric: str | None,
    announce: Announce,
    encoding: str = "utf-8",
    layout: TextLayout = EVERY_LINE,
) -> Comparison:
    """Two groups of runs against each other. One group may be files of another system's output.

    `evaluation` says how to evaluate the runs, or names an evaluation that they hold. `encoding` and `layout` are
    those of the files.
    """
    sides = dict(zip(_group_names(theirs, ours), (theirs, ours), strict=True))
    runs = {
        name: [run for path in paths for run in runs_in(path)] for name, paths in sides.items() if not _is_output(paths)
    }
    if not runs:
        raise UserError("Both sides are files, and the references come from a run. Name a run on one side.")

    def result_of(run: Path) -> Result:
        return saved_result(run, evaluation) if isinstance(evaluation, str) else fresh_result(run, evaluation, announce)

    evaluated = {name: list(map(result_of, paths)) for name, paths in runs.items()}
    model = list(evaluated.values())[-1][0]
    groups: dict[str, Group] = {
        name: evaluated.get(name) or [read_output(path, model, encoding, layout) for path in paths]
        for name, paths in sides.items()
    }
    metric = metric or model.metrics.main()
    summaries = summarise(groups, metric)
    baseline, candidate = groups.values()
    return {
        "metric": metric,
        "split": model.metrics.split,
        "groups": summaries,
        "difference": summaries[1]["difference"],
        "confidence_interval": summaries[1]["confidence_interval"],
        "bootstrap": paired_tests(candidate, baseline, metric),
        "notes": list(cautions(groups)),
    }
