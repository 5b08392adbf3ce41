"""casctl evaluate"""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from cas_lstm_plugins.corpora.labelled.columns import Wanted
from cas_lstm_plugins.corpora.manifest import TASK_NAMES
from cas_lstm_plugins.corpora.text import STDIN, name_of
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.decoding import Decoding
from cas_lstm_plugins.pipeline.stream_options import StreamOptions
from casctl import classifier_report, lm_report, options, terminal

if TYPE_CHECKING:
    from cas_lstm_plugins.pipeline.measuring import Method
    from cas_lstm_plugins.pipeline.model_folder import ModelFolder

_TRANSLATION_ONLY = ("reference", "output", "beam", "length_penalty", "tokenize", "lowercase", "max_length")
_STREAMS_ONLY = [field.name for field in dataclasses.fields(StreamOptions)]


def _stream(*names: str, help: str, default: str | bool = True, **limits: Any) -> Any:
    return Option(*names, help=help, show_default=default, rich_help_panel="Mogrifier language models", **limits)


def _searched(help: str) -> Any:
    return _stream(help=help, default="the best on validation text")


def _refuse_unused(context: Context, folders: "Sequence[ModelFolder]", method: "Method") -> None:
    task = folders[0].manifest["task"]
    if not method.streams(folders):
        unused = set(_STREAMS_ONLY) - ({"each_line"} if task == "lm" else set())
        options.refuse_unused(context, unused, "this model, or with --each-line")
    if task != "translation":
        options.refuse_unused(context, _TRANSLATION_ONLY, "language models" if task == "lm" else TASK_NAMES[task])
    if not (task == "classification" and method.request.source):
        options.refuse_unused(context, ("text_column", "label_column"), "anything but a classifier's --input")


def _save_each(context: Context, paths: list[Path], name: str, method: "Method") -> None:
    from cas_lstm_plugins.analysis.comparison import metrics_of, value_of
    from cas_lstm_plugins.pipeline.experiments import evaluations
    from cas_lstm_plugins.pipeline.experiments.sweep_folder import runs_in
    from cas_lstm_plugins.pipeline.model_folder import open_model

    runs, checkpoint = [run for path in paths for run in runs_in(path, with_trials=True)], context.params["checkpoint"]
    with terminal.status("Evaluating") as announce:
        for run in runs:
            _refuse_unused(context, [open_model(run, checkpoint)], method)
        found = {str(run): evaluations.evaluate(run, name, method, checkpoint, announce)["figures"] for run in runs}
    if context.params["as_json"]:
        terminal.print_json(found)
        return
    for path, figures in found.items():
        print(f"{path}: {', '.join(f'{metric} {value_of(figures, metric):.4f}' for metric in metrics_of(figures))}")


def evaluate(
    context: Context,
    models: options.Models,
    split: Annotated[str | None, Option(help="A split of the model's data.", show_default="test, else valid")] = None,
    data: Annotated[Path | None, Option(help="Take the split from this data folder.")] = None,
    source: Annotated[Path | None, Option("--input", "-i", help="Text, in place of a split.")] = None,
    reference: Annotated[Path | None, Option(help="Its reference translation.")] = None,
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
        str | None, Option(help="sacreBLEU's tokeniser.", show_default="13a; zh for zh; char for ja and th")
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore case.")] = False,
    text_column: options.TextColumns = None,
    label_column: options.LabelColumn = None,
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
    from cas_lstm_plugins.pipeline.evaluation import Request
    from cas_lstm_plugins.pipeline.experiments.evaluations import partial_text
    from cas_lstm_plugins.pipeline.loading import open_ensemble
    from cas_lstm_plugins.pipeline.measuring import Method, measure

    tunes = mc_dropout or dynamic or tune_temperature  # on the validation and training text of --data
    if (source or reference) and (split or (data and not tunes)):
        raise UserError("Give either a stored split (--split, --data) or files (--input, --reference), not both.")
    decoding = Decoding(beam, length_penalty, batch_size, max_length)
    request = Request(split, data, source, reference, encoding, decoding, device, length_limit)
    streaming = StreamOptions(**{name: context.params[name] for name in _STREAMS_ONLY})
    method = Method(request, streaming, tokenize, lowercase, Wanted(text_column or (), label_column))
    if save is not None:
        options.refuse_unused(context, ("source", "reference", "output"), "--save, which takes a stored split")
        _save_each(context, models, save, method)
        return
    keeping = terminal.results(output, source or STDIN, reference) if output else contextlib.nullcontext()
    with keeping as file, terminal.status("Evaluating") as announce:
        folders = open_ensemble(models, checkpoint)
        _refuse_unused(context, folders, method)
        figures, hypotheses = measure(folders, method, announce)
        if file:
            file.writelines(f"{line}\n" for line in hypotheses)
    if partial := partial_text(folders[0], data):
        terminal.note(f"Warning: partial data ({'; '.join(partial)}). Do not compare with published figures.", "yellow")
    if as_json:
        terminal.print_json(figures)
    elif "bleu" in figures:
        print(f"{figures['split'] or reference}: {figures['sentences']:,} sentences, beam {figures['beam']}")
        print(f"BLEU {figures['bleu']:.2f}  {figures['signature']}")
        print(f"chrF {figures['chrf']:.2f}  {figures['chrf_signature']}")
    elif "confusion" in figures:
        classifier_report.print_figures(name_of(source or STDIN), figures)
    else:
        lm_report.print_figures(figures["split"] or name_of(source or STDIN), figures)
