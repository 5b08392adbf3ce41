"""casctl compare"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cas_lstm_plugins.analysis import tables
from cas_lstm_plugins.errors import UserError, unknown_choice
from casctl import options, terminal

# An option cannot take any number of values, so --against arrives among the arguments.
SETTINGS = {"ignore_unknown_options": True}
_FORMATS = ("table", "markdown", "latex", "json")


def _groups(words: list[str]) -> tuple[list[Path], list[Path]]:
    groups: list[list[Path]] = [[], []]
    side = 0
    for word in (part for own in words for part in (own.split("=", 1) if own.startswith("--") else [own])):
        if word == "--against":
            side = 1
        elif word.startswith("-"):
            raise UserError(f"casctl compare has no option {word}. See --help.")
        else:
            groups[side].append(Path(word))
    if not all(groups):
        raise UserError("Name two groups of runs, as in `casctl compare cas-1 cas-2 --against lstm-1 lstm-2`.")
    return groups[0], groups[1]


def compare(
    runs: Annotated[
        list[str],
        Argument(
            metavar="RUN... --against RUN...", help="Runs, or a model's folder in a sweep. The baseline comes last."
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
    as_json: options.Json = False,
) -> None:
    """Compare two groups of runs: mean, deviation, best, and the difference with its confidence interval."""
    from cas_lstm_plugins.pipeline.evaluation import Request
    from cas_lstm_plugins.pipeline.experiments import compare as comparing
    from cas_lstm_plugins.pipeline.measuring import Method

    if form not in _FORMATS:
        raise unknown_choice("format", form, _FORMATS)
    if evaluation and (split or data):
        raise UserError("A saved evaluation has its own split. Leave out --split and --data, or --evaluation.")
    with terminal.status("Reading") as announce:
        method = evaluation or Method(Request(split, data, device=device))
        result = comparing.compare(*_groups(runs), method, metric, announce)
    if as_json or form == "json":
        terminal.print_json(result)
        return
    title, cells = tables.title(result), tables.cells(result)
    notes = [*([tables.bootstrap_line(result["bootstrap"])] if result["bootstrap"] else []), *result["notes"]]
    if form == "markdown":
        print("\n\n".join([f"{title}:", tables.markdown(*cells), *notes]))
    elif form == "latex":
        print("\n".join([f"% {title}", tables.latex(*cells), *(f"% {note}" for note in notes)]))
    else:  # turned over, since it would not fit in a terminal's width
        header, *rows = zip(cells[0], *cells[1], strict=True)
        terminal.print_table([title, *header[1:]], rows)
        print("\n".join(notes), end="\n" if notes else "")
