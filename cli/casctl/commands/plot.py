"""casctl plot"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from casctl.commands import options
from casctl.display import terminal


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
    from cas_lstm_plugins.analysis.pictures.curves import draw_curves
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
