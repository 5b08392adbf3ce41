"""The results of all sweeps in a folder, as JSON and as Markdown."""

import hashlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.experiments import evaluations, results, tables
from cas_lstm_plugins.files import atomic_write
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.records import json_text
from cas_lstm_plugins.storage import sweep_folder
from cas_lstm_plugins.storage.manifest import FILE_NAME, FORMAT_VERSION, SweepManifest, read_manifest

FILES = ("results.md", "results.json")
_ByModel = dict[str, float | None]


class _Published(TypedDict, total=False):
    """A sweep's entry in the file of published figures."""

    source: str
    figures: dict[str, dict[str, _ByModel]]  # by evaluation, and then by metric


class _Table(results.MetricTable, total=False):
    evaluation: str
    signature: str


class _Section(TypedDict, total=False):
    """A sweep's part of results.json. One that has not finished has only the first four keys."""

    name: str
    command: str | None
    tables: list[_Table]
    notes: list[str]
    partial: list[str]
    trials: int
    trial_updates: int | None
    chosen: dict[str, list[str]]
    hardware: list[str]
    source: str | None


class Report(TypedDict, total=False):
    format_version: int
    title: str
    notes: list[str]
    sweeps: list[_Section]
    markdown_sha256: str


def _find_sweeps(folder: Path) -> dict[Path, SweepManifest]:
    sweeps = {}
    for path in sorted(path for depth in range(3) for path in folder.glob("*/" * depth + FILE_NAME)):
        if path.is_file() and b'"kind": "sweep"' in path.read_bytes() and not path.parent.name.startswith("."):
            sweeps[path.parent] = read_manifest(path.parent, SweepManifest)
    if not sweeps:
        raise UserError(f"{folder} holds no sweep. Give the --out of `casctl sweep`, or a folder above it.")
    return sweeps


def _is_published_entry(entry: _Published) -> bool:
    by_model = [models for metrics in entry["figures"].values() for models in metrics.values()]
    numbers = [number for models in by_model for number in models.values()]
    known = [number for number in numbers if number is not None]  # null marks a figure that is unknown
    return isinstance(entry["source"], str) and all(isinstance(number, int | float) for number in known)


def _read_published(path: Path) -> dict[str, _Published]:
    try:
        published = json.loads(path.read_bytes())
        is_valid = all(map(_is_published_entry, published.values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        form = '{SWEEP: {"source": TEXT, "figures": {EVALUATION: {METRIC: {MODEL: NUMBER}}}}}'
        raise UserError(f"{path} is not a table of published figures. Write it as {form}.")
    return published


def _chosen_trials(
    folder: Path, sweep: SweepManifest, models: Sequence[str], evaluation: str
) -> dict[str, results.Result]:
    """Of the models that have one to report."""
    trials = {model: sweep_folder.reported_trial(folder, sweep, model) for model in models}
    return {model: results.saved_result(folder / trial, evaluation) for model, trial in trials.items() if trial}


def _table(
    evaluation: str,
    metric: str,
    groups: Mapping[str, Sequence[results.Result]],
    chosen: dict[str, results.Result],
    published: _ByModel,
) -> _Table:
    baseline = next(iter(groups.values()))
    summaries = results.summarise(groups, metric)
    for summary in summaries:
        model = summary["name"]
        if model in chosen:
            summary["chosen_trial"] = chosen[model].metrics.value(metric)
        if model in published:
            summary["published"] = published[model]
        if groups[model] is not baseline and (tests := results.paired_tests(groups[model], baseline, metric)):
            summary["bootstrap"] = tests
    metrics = baseline[0].metrics
    table: _Table = {"evaluation": evaluation, "split": metrics.split, "metric": metric, "groups": summaries}
    if signature := metrics.signature_of(metric):
        table["signature"] = signature
    return table


def _current_evaluations(run: Path) -> dict[str, evaluations.SavedEvaluation]:
    return {name: saved for name in evaluations.names_in(run) if (saved := evaluations.read(run, name))}


def _models_by_evaluation(runs: Mapping[str, Sequence[Path]]) -> tuple[dict[str, list[str]], set[str]]:
    """The models that have each evaluation, and the evaluations that some run lacks although it should have them."""
    complete = defaultdict(list)
    incomplete: set[str] = set()
    for_every_model = set()  # another command's result, such as an F1 of trees, may not suit them all
    for model, paths in runs.items():
        by_run = list(map(_current_evaluations, paths))
        common = set(by_run[0]).intersection(*by_run)
        incomplete |= set().union(*by_run) - common
        for name in common:
            complete[name].append(model)
            if by_run[0][name].command is None:
                for_every_model.add(name)
    incomplete |= {name for name in for_every_model if len(complete[name]) < len(runs)}
    return {name: complete[name] for name in sorted(complete.keys() - incomplete)}, incomplete


def _section(folder: Path, sweep: SweepManifest, published: _Published, announce: Announce) -> _Section:
    heading: _Section = {"name": folder.absolute().name, "command": sweep.command}
    if not sweep_folder.is_finished(sweep):
        return {**heading, "tables": [], "notes": ["This sweep has not finished, and is left out."]}
    models = list(sweep.models)
    runs = {
        model: [folder / name for name in sweep_folder.usable_runs(folder, sweep, [model], with_trials=True)]
        for model in models
    }
    evaluated, incomplete = _models_by_evaluation(runs)
    if models not in evaluated.values():
        for run in itertools.chain.from_iterable(runs.values()):
            evaluations.ensure_default(run, announce)
        evaluated, incomplete = _models_by_evaluation(runs)

    notes = sweep_folder.divergence_note(sweep, models)
    notes += [f"Not every run has the evaluation '{name}', so it is left out." for name in sorted(incomplete)]
    section_tables = []
    hardware: set[str] = set()
    for evaluation, its_models in evaluated.items():
        if its_models != models:
            notes.append(f"Only {' and '.join(its_models)} had the evaluation '{evaluation}'.")
        groups = {
            model: [results.saved_result(folder / run, evaluation) for run in sweep_folder.trained_seeds(sweep, model)]
            for model in its_models
        }
        chosen = _chosen_trials(folder, sweep, its_models, evaluation)
        published_by_metric = published.get("figures", {}).get(evaluation, {})
        for metric in groups[its_models[0]][0].metrics.reported():
            section_tables.append(_table(evaluation, metric, groups, chosen, published_by_metric.get(metric, {})))
        notes += results.cautions(groups)
        hardware |= {result.hardware for group in groups.values() for result in group}
    return {
        **heading,
        "tables": section_tables,
        "notes": list(dict.fromkeys(notes)),
        "partial": sweep.partial,
        "trials": sweep.budget.trials,
        "trial_updates": sweep.budget.trial_updates,
        "chosen": sweep.chosen,
        "hardware": sorted(hardware),
        "source": published.get("source"),
    }


def _table_paragraphs(table: _Table) -> list[str]:
    title = tables.title(table)
    if table["evaluation"] != table["split"]:
        title += f" ({table['evaluation']})"
    paragraphs = [f"### {tables.markdown_text(title)}", tables.markdown(*tables.cells(table))]
    if "signature" in table:
        paragraphs.append(f"`{table['signature']}`")
    for group in table["groups"]:
        if "bootstrap" in group:
            paragraphs.append(f"{tables.markdown_text(group['name'])}: {tables.bootstrap_line(group['bootstrap'])}")
    return paragraphs


def _section_paragraphs(section: _Section) -> list[str]:
    paragraphs = [f"## {tables.markdown_text(section['name'])}"]
    for note in map(tables.markdown_text, section["notes"]):
        paragraphs.append(f"**{note}**" if note.startswith("PARTIAL") else note)
    for table in section["tables"]:
        paragraphs += _table_paragraphs(table)
    if section.get("source"):
        paragraphs.append(f"Published figures, which were not measured here: {section['source']}")
    if section.get("trials"):
        settings = "; ".join(f"{model} `{' '.join(words)}`" for model, words in section["chosen"].items())
        length = f" of {section['trial_updates']:,} updates" if section["trial_updates"] else ""
        paragraphs.append(f"Each model had {section['trials']} trials{length}, and validation chose: {settings}.")
    if section["tables"]:
        paragraphs += [f"Trained on {'; '.join(section['hardware'])}, by:", f"```sh\n{section['command']}\n```"]
    return paragraphs


def _digest(markdown: str) -> str:
    """The same for any line ends, which version control may change."""
    return hashlib.sha256("\n".join(markdown.splitlines()).encode()).hexdigest()


def _own_text(path: Path) -> str:
    """Empty for a link, which we never write, and for anything else that is not a file."""
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() and not path.is_symlink() else ""


def _check_replaceable(folder: Path) -> None:
    """Refuse to write over anything but an earlier report, as we left it."""
    markdown, figures = (_own_text(folder / name) for name in FILES)
    try:
        earlier = dict(json.loads(figures))
    except (ValueError, TypeError, RecursionError):
        earlier = {}
    if "markdown_sha256" in earlier:
        is_our_markdown = earlier["markdown_sha256"] == _digest(markdown)
    else:  # reports of version 0.1.0 have no hash
        is_our_markdown = f"\n\n{tables.LEGEND}\n" in markdown
    are_our_figures = earlier.keys() >= {"format_version", "title", "sweeps"}
    for name, is_ours in zip(FILES, (is_our_markdown, are_our_figures), strict=True):
        if os.path.lexists(folder / name) and not is_ours:
            raise UserError(f"{folder / name} is not as `casctl report` wrote it, so it is kept. Move or rename it.")


def write_report(
    folder: Path, title: str | None, notes: Sequence[str], published: Path | None, announce: Announce
) -> Report:
    """Write `FILES` in the folder. A sweep whose runs share no evaluation gets the default one."""
    _check_replaceable(folder)
    published_by_sweep = _read_published(published) if published else {}
    sections = [
        _section(path, sweep, published_by_sweep.get(path.absolute().name, {}), announce)
        for path, sweep in _find_sweeps(folder).items()
    ]
    default_title = f"Results in {folder.absolute().name}"
    report: Report = {
        "format_version": FORMAT_VERSION,
        "title": title or default_title,
        "notes": list(notes),
        "sweeps": sections,
    }
    paragraphs = [f"# {title or tables.markdown_text(default_title)}", *notes, tables.LEGEND]
    for section in sections:
        paragraphs += _section_paragraphs(section)
    markdown = "\n\n".join(paragraphs) + "\n"
    report["markdown_sha256"] = _digest(markdown)
    with atomic_write(folder / FILES[0]) as markdown_file, atomic_write(folder / FILES[1]) as json_file:
        markdown_file.write(markdown)
        json_file.write(json_text(report, indent=2) + "\n")
    return report
