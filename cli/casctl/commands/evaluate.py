"""casctl evaluate"""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.experiments import evaluations
from cas_lstm_plugins.families import family_of
from cas_lstm_plugins.families.loading import open_ensemble, open_model
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.inference.evaluation import EvalConfig, EvalInput
from cas_lstm_plugins.inference.stream_options import StreamOptions
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.storage.sweep_folder import runs_in
from cas_lstm_plugins.text.files.reading import STDIN, name_of
from cas_lstm_plugins.text.labelled.columns import ColumnSpec
from casctl.commands import options
from casctl.display import terminal

# Options that only some models take; `Family.eval_options` says which.
_SEARCH_OPTIONS = {
    "reference",
    "reference_column",
    "output",
    "beam",
    "length_penalty",
    "tokenize",
    "lowercase",
    "max_length",
}
_STREAM_OPTIONS = {field.name for field in dataclasses.fields(StreamOptions)}


def _stream(*names: str, help: str, default: str | bool = True, **limits: Any) -> Any:
    return Option(*names, help=help, show_default=default, rich_help_panel="Models trained on a stream", **limits)


def _searched(help: str) -> Any:
    return _stream(help=help, default="the best on validation text")


def _refuse_unused(context: Context, folders: Sequence[ModelFolder], config: EvalConfig) -> None:
    family = family_of(folders[0].manifest)
    accepted = family.eval_options(folders, config)
    options.refuse_unused(context, _STREAM_OPTIONS - accepted, "this model, or with --each-line")
    options.refuse_unused(context, {*_SEARCH_OPTIONS, "marker"} - accepted, family.models_title)
    options.refuse_unused(context, {"label_column"} - accepted, "anything but a classifier's --input")
    if not (config.text.source or config.text.references):
        options.refuse_unused(context, ("text_column", "lines"), "a stored split")


def _save_each(context: Context, paths: list[Path], name: str, config: EvalConfig) -> None:
    checkpoint = context.params["checkpoint"]
    runs = [run for path in paths for run in runs_in(path, with_trials=True)]
    metrics_by_run = {}
    with terminal.status("Evaluating") as announce:
        folders = [open_model(run, checkpoint) for run in runs]
        for folder in folders:
            _refuse_unused(context, [folder], config)
        for folder in folders:
            saved = evaluations.evaluate(folder.path, name, config, checkpoint, announce)
            metrics_by_run[str(folder.path)] = saved.evaluation(family_of(folder.manifest)).metrics
            evaluations.warn_if_seen_in_training(folder, config.text)
    terminal.print_by_run(metrics_by_run, context.params["as_json"])


def evaluate(
    context: Context,
    models: options.Models,
    split: Annotated[str | None, Option(help="A split of the model's data.", show_default="test, else valid")] = None,
    data: Annotated[Path | None, Option(help="Take the split from this data folder.")] = None,
    source: Annotated[Path | None, Option("--input", "-i", help="Text, in place of a split.")] = None,
    reference: Annotated[list[Path] | None, Option(help="Its reference translation. May be repeated.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Also keep the translations here.")] = None,
    save: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Evaluate each run, or a sweep's runs, on its own; keep that for compare and report."
        ),
    ] = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = Decoding.length_penalty,
    tokenize: Annotated[
        str | None, Option(help="sacreBLEU's tokeniser.", show_default="the model's, which suits its script")
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore case.")] = False,
    marker: Annotated[
        list[str] | None,
        Option(metavar="WORD", help="For a language model, also measure the rest of each line after this word."),
    ] = None,
    text_column: options.TextColumns = None,
    label_column: options.LabelColumn = None,
    reference_column: Annotated[
        list[str] | None,
        Option(metavar="NAME|NUMBER", help="The column of references in --reference, or else in --input; likewise."),
    ] = None,
    lines: options.Lines = False,
    batch_size: options.BatchSize = Decoding.batch_size,
    max_length: options.MaxLength = None,
    length_limit: options.LengthLimit = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    encoding: options.Encoding = "utf-8",
    each_line: Annotated[bool, _stream("--each-line", help="Start each line afresh, as other models do.")] = False,
    window: Annotated[
        int | None,
        _stream(help="Tokens at once; only MC dropout's result depends on it.", default="70; characters 150"),
    ] = None,
    softmax_temperature: Annotated[
        float | None, _stream(help="Multiply the logits by this.", default="as tuned in training")
    ] = None,
    tune_temperature: Annotated[bool, _stream("--tune-temperature", help="Tune it again on validation text.")] = False,
    mc_dropout: Annotated[int | None, _stream(help="Average this many passes with dropout; the paper has 200.")] = None,
    mc_scale: Annotated[float | None, _searched("Multiply the dropout rates by this.")] = None,
    seed: Annotated[int, _stream(help="For the dropout masks.", max=2**31)] = StreamOptions.seed,
    dynamic: Annotated[bool, _stream("--dynamic", help="Adapt a copy of the model to the text as it goes.")] = False,
    dynamic_lr: Annotated[float | None, _searched("The learning rate.")] = None,
    dynamic_decay: Annotated[float | None, _searched("The pull back to the trained weights.")] = None,
    dynamic_epsilon: Annotated[float | None, _searched("Added to each weight's usual gradient.")] = None,
    dynamic_window: Annotated[int | None, _searched("Tokens between updates.")] = None,
    dynamic_batches: Annotated[
        int, _stream(help="The most training batches to measure the usual gradients on.")
    ] = StreamOptions.dynamic_batches,
    tune_tokens: Annotated[int, _stream(help="Validation tokens for the searches.")] = StreamOptions.tune_tokens,
    as_json: options.Json = False,
) -> None:
    """Measure a model on a test set: BLEU and chrF, perplexity, or accuracy with F1 and the confusion matrix."""
    references = reference or ([source or STDIN] if reference_column else [])
    tunes = mc_dropout or dynamic or tune_temperature  # on the validation and training text of --data
    if (source or references) and (split or (data and not tunes)):
        raise UserError("Give either a stored split (--split, --data) or files (--input, --reference), not both.")
    config = EvalConfig(
        text=EvalInput(
            split=split,
            data=data,
            source=source,
            references=references,
            encoding=encoding,
            columns=ColumnSpec(text_column or (), label_column),
            reference_columns=reference_column or (),
            lines=lines,
        ),
        device=device,
        length_limit=length_limit,
        decoding=Decoding(beam=beam, length_penalty=length_penalty, batch_size=batch_size, max_length=max_length),
        streaming=StreamOptions(**{name: context.params[name] for name in _STREAM_OPTIONS}),
        tokenize=tokenize,
        lowercase=lowercase,
        markers=marker or (),
    )
    if save is not None:
        options.refuse_unused(
            context, ("source", "reference", "reference_column", "output"), "--save, which takes a stored split"
        )
        _save_each(context, models, save, config)
        return

    output_file = terminal.results(output, source or STDIN, *references) if output else contextlib.nullcontext()
    with output_file as file, terminal.status("Evaluating") as announce:
        folders = open_ensemble(models, checkpoint)
        _refuse_unused(context, folders, config)
        evaluation = family_of(folders[0].manifest).evaluate(folders, config, announce)
        if file:
            file.writelines(f"{line}\n" for line in evaluation.outputs)
    evaluations.warn_if_seen_in_training(folders[0], config.text)
    partial = evaluations.partial_text(folders[0], data)
    measured = ", ".join(map(name_of, references or [source or STDIN]))
    terminal.print_metrics(evaluation.metrics, measured, partial, as_json)
