"""casctl inspect"""

import itertools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cas_lstm_plugins.corpora.segments import read_pairs, read_segments
from cas_lstm_plugins.corpora.text import STDIN, name_of
from cas_lstm_plugins.corpora.units import read_lm_lines
from cas_lstm_plugins.errors import UserError, unknown_choice
from casctl import options, terminal

_VIEWS = ("stack", "gates", "histograms", "rounds", "attention", "label")


def _read(
    source: Path, reference: Path | None, unit: str | None, encoding: str, most: int
) -> list[tuple[str, str | None]]:
    if reference:
        return list(itertools.islice(read_pairs(source, reference, encoding), most))
    lines = read_lm_lines(source, unit, encoding) if unit else read_segments(source, encoding)
    return [(line, None) for line in itertools.islice(lines, most)]


def inspect(
    model: Annotated[Path, Argument(metavar="MODEL", help="A run or an exported model.")],
    text: Annotated[str | None, Option(help="The sentence to show.", show_default="from --input")] = None,
    target: Annotated[str | None, Option(help="Its translation.", show_default="the model's own")] = None,
    source: Annotated[
        Path | None, Option("--input", "-i", help="One sentence a line.", show_default="standard input")
    ] = None,
    reference: Annotated[Path | None, Option(help="Their translations.", show_default="the model's own")] = None,
    output: options.Picture = None,
    line: Annotated[int, Option(min=1, help="The line of --input to show token by token.")] = 1,
    max_lines: Annotated[int, Option(min=1, help="The most lines to count in the histograms.")] = 1000,
    max_tokens: Annotated[int, Option(min=1, help="Lines are cut at this many tokens.")] = 120,
    view: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Only this one of those above. May be repeated.", show_default="all"),
    ] = None,
    checkpoint: options.Checkpoint = "best",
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
    from cas_lstm_plugins.pipeline.model_folder import open_model

    options.check_picture(output, as_json)
    for name in set(view or ()) - set(_VIEWS):
        raise unknown_choice("view", name, _VIEWS)
    if (source or reference) if text is not None else target is not None:
        raise UserError("Give either --text with its --target, or --input with its --reference.")
    folder = open_model(model, checkpoint)
    task = folder.manifest["task"]
    if (target is not None or reference) and task != "translation":
        raise UserError("--target and --reference are for translation. Leave them out.")
    unit, most = folder.manifest["unit"] if task == "lm" else None, max(line, max_lines)
    rows = [(text, target)] if text is not None else _read(source or STDIN, reference, unit, encoding, most)
    if len(rows) < line:
        raise UserError(f"{'--text' if text else name_of(source or STDIN)} has no line {line}. Give more text.")
    from cas_lstm_plugins.pipeline.inspection.inspector import Inspector

    with terminal.status("Inspecting"):
        lines, targets = zip(*(rows if not view or "histograms" in view else rows[line - 1 : line]), strict=True)
        every = Inspector(folder, max_tokens).views(lines, targets, min(line, len(lines)) - 1)
    if not every:
        raise UserError(f"{model} has no stack, vertical gate, rounds or attention. Inspect a model that has one.")
    if absent := set(view or ()) - (found := {own["view"] for own in every}):
        raise UserError(f"{model} has no view '{min(absent)}'. Choose from: {', '.join(sorted(found))}.")
    views = [own for own in every if own["view"] in (view or _VIEWS)]
    if output:
        from cas_lstm_plugins.analysis.pictures.insides import draw_views

        draw_views(views, output)
        terminal.note(f"Wrote {output}.")
    if as_json:
        terminal.print_json({"views": views})
        return
    for own in (own for own in views if own["view"] == "label"):
        print(f"label: {own['label']} ({own['probabilities'][own['label']]:.2f})")
    if runs := [own for own in views if "brackets" in own]:
        terminal.note("The stack's best run, with \u27e8 at a push and \u27e9 at its pop:")
    for own in runs:
        print(f"{own['part'] or 'best run'}: {own['brackets']}")
