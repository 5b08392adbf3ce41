"""casctl compare"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.experiments import evaluations, results, tables
from cas_lstm_plugins.families import Runtime
from cas_lstm_plugins.text.files.segments import TextLayout
from casctl.commands import options
from casctl.display import terminal

# An option cannot take any number of values, so --against arrives among the arguments.
SETTINGS = {"ignore_unknown_options": True}
_FORMATS = ("table", "markdown", "latex", "json")


def _groups(words: list[str]) -> tuple[list[Path], list[Path]]:
    """The runs before --against, and those after it."""
    ours: list[Path] = []
    theirs: list[Path] = []
    group = ours
    for word in words:
        option, _, attached = word.partition("=")
        if option == "--against":
            group = theirs
            if attached:
                group.append(Path(attached))
        elif word.startswith("-") and word != "-":
            raise UserError(f"casctl compare has no option {option}. See --help.")
        else:
            group.append(Path(word))
    if not ours or not theirs:
        raise UserError("Name two groups of runs, as in `casctl compare cas-1 cas-2 --against lstm-1 lstm-2`.")
    return ours, theirs


def _print_comparison(comparison: results.Comparison, form: str) -> None:
    title = tables.title(comparison)
    header, rows = tables.cells(comparison)
    notes = comparison["notes"]
    if comparison["bootstrap"]:
        notes = [tables.bootstrap_line(comparison["bootstrap"]), *notes]
    if form == "markdown":
        paragraphs = [
            f"{tables.markdown_text(title)}:",
            tables.markdown(header, rows),
            *map(tables.markdown_text, notes),
        ]
        print("\n\n".join(paragraphs))
    elif form == "latex":
        print("\n".join([f"% {title}", tables.latex(header, rows), *(f"% {note}" for note in notes)]))
    else:  # transposed, since it would not fit in a terminal's width
        names, *columns = zip(header, *rows, strict=True)
        terminal.print_table([title, *names[1:]], columns)
        for note in notes:
            print(note)


def compare(
    runs: Annotated[
        list[str],
        Argument(
            metavar="RUN... --against RUN...",
            help="Runs, or a model's folder in a sweep. The baseline comes last. One side may be files of another "
            "system's translations of the split.",
        ),
    ],
    split: Annotated[str | None, Option(help="A split of the runs' data.", show_default="test, else valid")] = None,
    data: Annotated[Path | None, Option(help="Take the split from this data folder.")] = None,
    evaluation: Annotated[str | None, Option(help="Use what `casctl evaluate --save` kept under this name.")] = None,
    metric: Annotated[
        str | None, Option(help="Such as chrf, macro_f1 or perplexity:dynamic.", show_default="the task's usual one")
    ] = None,
    form: Annotated[str, Option("--format", metavar="|".join(_FORMATS), help="Of the result.")] = "table",
    device: options.Device = "auto",
    precision: options.ModelPrecision = "fp32",
    text_column: options.TextColumn = None,
    lines: options.Lines = False,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Compare two groups of runs: mean, deviation, best, and the difference with its confidence interval."""
    if form not in _FORMATS:
        raise unknown_choice("format", form, _FORMATS)
    if evaluation and (split or data):
        raise UserError("A saved evaluation has its own split. Leave out --split and --data, or --evaluation.")
    if evaluation and precision != Runtime.precision:
        raise UserError("A saved evaluation has its own precision. Leave out --precision, or --evaluation.")
    ours, theirs = _groups(runs)
    request = evaluations.Request(options={"split": split, "data": data}, runtime=Runtime(device, precision=precision))
    layout = TextLayout(text_column, lines)
    with terminal.status("Reading") as announce:
        comparison = results.compare(ours, theirs, evaluation or request, metric, announce, encoding, layout)
    if as_json or form == "json":
        terminal.print_json(comparison)
    else:
        _print_comparison(comparison, form)
