"""Options that several commands share."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.decoding import DEFAULT_BEAM

Models = Annotated[
    list[Path], Argument(metavar="MODEL...", help="A run or an exported model. Several make an ensemble.")
]
Checkpoint = Annotated[str, Option(metavar="best|last", help="Which checkpoint of a run to use.")]
Device = Annotated[
    str,
    Option(
        help="cpu, cuda, cuda:1 and so on; auto takes a GPU if there is one. Translation also takes a list, or all."
    ),
]
Encoding = Annotated[str, Option(help="Of input files with no byte-order mark, such as cp1252.")]
Output = Annotated[Path | None, Option("--output", "-o", help="Write here, not to standard output.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Beam = Annotated[int | None, Option(min=1, help="Beam width; 1 is greedy.", show_default=str(DEFAULT_BEAM))]
LengthPenalty = Annotated[float, Option(help="A score is the log-probability over the length to this power.")]
BatchSize = Annotated[int, Option(min=1, help="Sentences at once. Changes speed and memory, not results.")]
MaxLength = Annotated[
    int | None, Option(min=1, help="Split lines of more subwords than this.", show_default="from the training data")
]
LengthLimit = Annotated[
    int | None,
    Option(min=2, help="The most tokens that a stack model takes in a line.", show_default="as it was trained"),
]
TextColumns = Annotated[
    list[str] | None,
    Option(metavar="NAME|NUMBER", help="A table's column of text; twice for pairs.", show_default="by its usual name"),
]
LabelColumn = Annotated[
    str | None, Option(metavar="NAME|NUMBER", help="A table's column of labels.", show_default="by its usual name")
]


def refuse_unused(context: Context, names: Container[str], model: str) -> None:
    """Raise for those of a command's options that were given but mean nothing to this kind of model."""
    for parameter in context.command.params:
        if parameter.name in names and context.params[parameter.name] not in (parameter.default, (), []):
            raise UserError(f"{parameter.opts[0]} is not for {model}. Leave it out.")
