"""casctl inspect and plot: pictures of a model at work, and of its training."""

import itertools
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.families import LANGUAGE_MODELLING, TRANSLATION, family_of
from cas_lstm_plugins.families.loading import open_model
from cas_lstm_plugins.families.translation.info import tag_tokens
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.reading import STDIN, name_of
from cas_lstm_plugins.text.files.segments import TextLayout, read_pairs, read_segments
from cas_lstm_plugins.text.vocabularies.units import read_lm_lines
from casctl.commands import options
from casctl.display import terminal

_VIEWS = ("stack", "gates", "histograms", "rounds", "attention", "label")


def _read_rows(
    folder: ModelFolder, source: Path, reference: Path | None, encoding: str, layout: TextLayout, count: int
) -> list[tuple[str, str | None]]:
    """The first lines, each with its target if there are any."""
    if reference:
        return list(itertools.islice(read_pairs(source, reference, encoding, layout=layout), count))
    if family_of(folder.manifest) is LANGUAGE_MODELLING:
        lines = read_lm_lines(source, folder.manifest.unit, encoding, layout=layout)
    else:
        lines = read_segments(source, encoding, layout=layout)
    return [(line, None) for line in itertools.islice(lines, count)]


def _choose_views(available: list[dict[str, Any]], wanted: list[str] | None, model: Path) -> list[dict[str, Any]]:
    if not available:
        raise UserError(f"{model} has no stack, vertical gate, rounds or attention. Inspect a model that has one.")
    names = {view["view"] for view in available}
    if absent := set(wanted or ()) - names:
        raise UserError(f"{model} has no view '{min(absent)}'. Choose from: {', '.join(sorted(names))}.")
    return [view for view in available if view["view"] in (wanted or names)]


def _print_views(views: list[dict[str, Any]]) -> None:
    """Those that can be put in words."""
    for view in views:
        if view["view"] == "label":
            print(f"label: {view['label']} ({view['probabilities'][view['label']]:.2f})")
    best_runs = [view for view in views if "brackets" in view]
    if best_runs:
        terminal.note("The stack's best run, with \u27e8 at a push and \u27e9 at its pop:")
    for view in best_runs:
        print(f"{view['part'] or 'best run'}: {view['brackets']}")


def inspect(
    model: Annotated[Path, Argument(metavar="MODEL", help="A run or an exported model.")],
    text: Annotated[str | None, Option(help="The sentence to show.", show_default="from --input")] = None,
    target: Annotated[str | None, Option(help="Its translation.", show_default="the model's own")] = None,
    source: Annotated[
        Path | None, Option("--input", "-i", help="One sentence a line.", show_default="standard input")
    ] = None,
    reference: Annotated[Path | None, Option(help="Their translations.", show_default="the model's own")] = None,
    tag: options.Tag = None,
    output: options.Picture = None,
    line: Annotated[int, Option(min=1, help="The line of --input to show token by token.")] = 1,
    max_lines: Annotated[int, Option(min=1, help="The most lines to count in the histograms.")] = 1000,
    max_tokens: Annotated[int, Option(min=1, help="Lines are cut at this many tokens.")] = 120,
    view: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Only this one of those above. May be repeated.", show_default="all"),
    ] = None,
    checkpoint: options.Checkpoint = "best",
    precision: options.ModelPrecision = "fp32",
    text_column: options.TextColumn = None,
    reference_column: options.ReferenceColumn = None,
    plain: options.Lines = False,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Draw what a model does with a sentence: its stacks, gates, Mogrifier rounds and attention.

    stack: which token is on top after each step, and the actions.

    gates, histograms: a CAS-LSTM's vertical gate g, by which each layer above the first lets in the cell below.

    rounds: the factor, from 0 to 2, by which each Mogrifier round scales the input or the state.

    attention: the source tokens that each target token looks at.

    label: what a classifier of single texts makes of the sentence.
    """
    options.check_picture(output, as_json)
    if unknown := set(view or ()) - set(_VIEWS):
        raise unknown_choice("view", min(unknown), _VIEWS)
    layout = TextLayout(text_column, plain, reference_column)
    reference = options.reference_file(reference, reference_column, source)
    has_text = text is not None
    if (has_text and (source or reference or text_column)) or (not has_text and target is not None):
        raise UserError("Give either --text with its --target, or --input with its --reference.")
    folder = open_model(model, checkpoint)
    if (target is not None or reference) and family_of(folder.manifest) is not TRANSLATION:
        raise UserError("--target and --reference are for translation. Leave them out.")
    prefix = tag_tokens(folder.vocabulary, folder.manifest.details.get("tags"), tag)
    if text is not None:
        rows = [(text, target)]
    else:
        rows = _read_rows(folder, source or STDIN, reference, encoding, layout, max(line, max_lines))
    if len(rows) < line:
        raise UserError(f"{'--text' if text else name_of(source or STDIN)} has no line {line}. Give more text.")
    shown = line - 1
    if view and "histograms" not in view:  # only they need the other lines
        rows = [rows[shown]]
        shown = 0
    from cas_lstm_plugins.families.inspector import Inspector

    with terminal.status("Inspecting"):
        lines, targets = zip(*rows, strict=True)
        views = _choose_views(
            Inspector(folder, max_tokens, precision, prefix).views(lines, targets, shown), view, model
        )
    if output:
        from cas_lstm_plugins.analysis.pictures import draw_views

        draw_views(views, output)
        terminal.note(f"Wrote {output}.")
    if as_json:
        terminal.print_json({"views": views})
    else:
        _print_views(views)


def plot(
    context: Context,
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Runs, or sweeps. Seeds of one model make one curve.")],
    output: options.Picture = None,
    metric: Annotated[str, Option(help="Such as loss, perplexity, accuracy or bleu.")] = "loss",
    training: Annotated[bool, Option("--training", help="Training's figures, in place of validation's.")] = False,
    by_length: Annotated[
        bool, Option("--by-length", help="A context-free task's cross-entropy difference by length.")
    ] = False,
    split: Annotated[str | None, Option(help="For --by-length.", show_default="test")] = None,
    log: Annotated[bool, Option("--log", help="A logarithmic vertical axis.")] = False,
    as_json: options.Json = False,
) -> None:
    """Draw learning curves, with a band across seeds."""
    from cas_lstm_plugins.analysis.pictures import draw_curves
    from cas_lstm_plugins.experiments import curves

    options.check_picture(output, as_json)
    options.refuse_unused(context, ("metric", "training") if by_length else ("split",), "this kind of plot")
    with terminal.status("Reading") as announce:
        if by_length:
            lines = curves.length_curves(runs, split, announce)
        else:
            lines = curves.learning_curves(runs, metric, training)
    if output:
        draw_curves(lines, output, log)
        terminal.note(f"Wrote {output}.")
    if as_json:
        terminal.print_json(lines)
