"""casctl evaluate"""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from cas_lstm_plugins.experiments import evaluations
from cas_lstm_plugins.families import Runtime, family_of, loading
from cas_lstm_plugins.families.base import options_for
from cas_lstm_plugins.families.lm.options import StreamOptions
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.storage.sweep_folder import runs_in
from cas_lstm_plugins.text.files.reading import STDIN, name_of
from casctl.commands import options
from casctl.display import terminal

# Each of the other parameters is a field of some family's options, and goes there under its name.
_OWN_PARAMETERS = ("models", "save", "checkpoint", "device", "length_limit", "precision", "as_json")


def _stream(*names: str, help: str, default: str | bool = True, max: int | None = None) -> object:
    return Option(*names, help=help, show_default=default, rich_help_panel="Models trained on a stream", max=max)


def _searched(help: str) -> object:
    return _stream(help=help, default="the best on validation text")


def _save_each(paths: list[Path], name: str, request: evaluations.Request, as_json: bool) -> None:
    runs = [run for path in paths for run in runs_in(path, with_trials=True)]
    metrics_by_run = {}
    with terminal.status("Evaluating") as announce:
        folders = [loading.open_model(run, request.checkpoint) for run in runs]
        wanted = [(folder, options_for(family_of(folder.manifest), request.options)) for folder in folders]
        for folder, own_options in wanted:
            own_options.check([folder], request.runtime.precision)
        for folder, own_options in wanted:
            saved = evaluations.evaluate(folder, name, request, announce)
            metrics_by_run[str(folder.path)] = saved.evaluation(family_of(folder.manifest)).metrics
            loading.origin_of([folder], request.runtime).warn_if_seen_in_training(own_options)
    terminal.print_by_run(metrics_by_run, as_json)


def evaluate(
    context: Context,
    models: options.Models,
    split: Annotated[str | None, Option(help="A split of the model's data.", show_default="test, else valid")] = None,
    data: Annotated[Path | None, Option(help="Take the split from this data folder.")] = None,
    input: Annotated[Path | None, Option("--input", "-i", help="Text, in place of a split.")] = None,
    reference: Annotated[list[Path] | None, Option(help="Its reference translation. May be repeated.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Also keep the translations here.")] = None,
    save: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Evaluate each run, or a sweep's runs, on its own; keep that for compare and report."
        ),
    ] = None,
    tag: Annotated[
        str | None, Option(metavar="NAME", help="The tag to translate with.", show_default="a split's own")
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
    precision: options.ModelPrecision = "fp32",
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
    runtime = Runtime(device, length_limit, precision)
    given = {name: value for name, value in options.changed(context).items() if name not in _OWN_PARAMETERS}
    if save is not None:
        own_text = ("input", "reference", "reference_column", "output")
        options.refuse_unused(context, own_text, "--save, which takes a stored split")
        _save_each(models, save, evaluations.Request(options=given, runtime=runtime, checkpoint=checkpoint), as_json)
        return
    if reference:
        given["reference"] = reference  # as paths, since a list of strings would be the lines themselves
    if reference or reference_column:
        given["input"] = input or STDIN

    with terminal.status("Evaluating") as announce:
        origin = loading.origin_of(loading.open_ensemble(models, checkpoint), runtime)
        metrics = origin.evaluate(options_for(origin.family, given), announce)
    terminal.print_metrics(metrics, ", ".join(map(name_of, reference or [input or STDIN])), as_json=as_json)
