"""The README of an exported model. It is meant for other people, so it names no file or folder."""

import shlex
from collections.abc import Iterator

from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.experiments import evaluations, tables
from cas_lstm_plugins.families import Family, family_of
from cas_lstm_plugins.files import sha256
from cas_lstm_plugins.inference.building import build_models, model_config
from cas_lstm_plugins.inference.metrics import METRICS, Metrics, metric_named
from cas_lstm_plugins.storage import splits
from cas_lstm_plugins.storage.manifest import ExportManifest, RunManifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.training.monitoring import validations_at


def _bullets(facts: dict[str, str]) -> str:
    return "\n".join(f"- {name}: {tables.markdown_text(value)}" for name, value in facts.items())


def _model_facts(run: ModelFolder, export: ExportManifest) -> dict[str, str]:
    assert isinstance(run.manifest, RunManifest)
    parameters = run.manifest.parameters
    if not parameters:  # fairseq-train alone records none
        [model] = build_models([run], "cpu")
        parameters = sum(weight.numel() for weight in model.parameters())
    facts = {"Architecture": export.arch, "Parameters": f"{parameters:,}"}

    # fairseq-train also takes a model's bare name, which is no preset of ours; all its options are then listed.
    usual = vars(model_config(export.arch, export.model)) if export.arch in ARCHITECTURES else {}
    changed = [
        flag_name(name) if value is True else f"{flag_name(name)} {shlex.quote(str(value))}"
        for name, value in export.model.items()
        if name != "_name" and value not in (None, usual.get(name))
    ]
    if changed:
        facts["Changes to the architecture"] = " ".join(changed)
    updates = "; ".join(f"{update:,}" for update in export.updates)
    facts["Weights"] = f"the mean of those at updates {updates}" if len(export.updates) > 1 else f"at update {updates}"
    if run.manifest.init_from:
        facts["Start of training"] = "the weights of another model"
    return facts


def _data_facts(run: ModelFolder, family: Family) -> dict[str, str]:
    facts = {
        **family.card_facts(run.manifest),
        "Vocabulary": f"{len(run.vocabulary.pieces):,} symbols, by {run.manifest.unit}",
    }
    data = splits.remembered_manifest(run.manifest)
    if data is None:
        facts["Size"] = "unknown, since the data had moved before the export"
    else:
        sizes = [f"{name} {split.kept:,}" for name, split in data.splits.items()]
        facts[f"{family.row_name.capitalize()}s"] = "; ".join(sizes)
        facts["Training tokens"] = f"{sum(data.splits['train'].tokens):,}"
    if run.manifest.partial:
        facts["Partial data"] = "this is not the whole corpus, so the scores do not compare with published ones"
    return facts


def _validation_rows(run: ModelFolder, export: ExportManifest, family: Family) -> Iterator[tables.Row]:
    for updates in export.updates:
        for split, event in validations_at(run.path, updates).items():
            for metric in ("perplexity", *family.selection_metrics):
                if event.get(metric) is not None:
                    yield (
                        f"Training, at update {updates:,}",
                        split,
                        METRICS[metric].title,
                        METRICS[metric].format(event[metric]),
                    )


def _metric_rows(source: str, metrics: Metrics) -> Iterator[tables.Row]:
    for metric in metrics.reported():
        score = metric_named(metric).format(metrics.values()[metric])
        yield source, str(metrics.split), tables.method_title(metric), score


def _evaluation_rows(run: ModelFolder, family: Family) -> Iterator[tables.Row]:
    weights = sha256(run.weights)
    for name in evaluations.names_in(run.path):
        saved = evaluations.read(run.path, name)
        if saved and saved.weights == weights:
            yield from _metric_rows(f"Saved evaluation {name}", saved.evaluation(family).metrics)


def _scores(run: ModelFolder, export: ExportManifest, family: Family, of_mean: Metrics | None) -> list[str]:
    rows = list(_validation_rows(run, export, family))
    rows += _metric_rows("Export, of the mean", of_mean) if of_mean else _evaluation_rows(run, family)
    if not rows:
        return ["None were recorded for these weights."]
    return [tables.markdown(["Measured in", "Split", "Metric", "Score"], rows)]


def _usage(family: Family) -> list[str]:
    paragraphs = [
        "Install cas-lstm-plugins, and put the path of this folder in place of `MODEL`.",
        f"```sh\ncasctl {family.main_command} MODEL\n```",
    ]
    if family.has_python_api:
        paragraphs.append('```python\nimport cas_lstm_plugins\n\nmodel = cas_lstm_plugins.load("MODEL")\n```')
    return paragraphs


def model_card(run: ModelFolder, export: ExportManifest, of_mean: Metrics | None) -> str:
    """Markdown with an export's task, sizes, data and scores, and how to load it. `of_mean` validates an average."""
    family = family_of(export)
    paragraphs = [
        f"# A model for {family.title}",
        f"It was exported by cas-lstm-plugins {export.exported_by}.",
        _bullets(_model_facts(run, export)),
        "## Data",
        _bullets(_data_facts(run, family)),
        "## Scores",
        *_scores(run, export, family, of_mean),
        "## How to load it",
        *_usage(family),
    ]
    return "\n\n".join(paragraphs) + "\n"
