"""Options that several commands share."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import FAMILIES
from cas_lstm_plugins.inference.decoding import DEFAULT_BEAM
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.training.config import AUTO, PRECISIONS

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
ModelPrecision = Annotated[
    str, Option(metavar="fp32|int8", help="int8 is faster on a CPU, and changes results slightly.")
]
Tag = Annotated[str | None, Option(metavar="NAME", help="A translator's tag, to put before each source.")]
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
TextColumn = Annotated[
    str | None, Option(metavar="NAME|NUMBER", help="Read this column of a table: CSV, TSV, JSON lines or TMX.")
]
ReferenceColumn = Annotated[
    str | None, Option(metavar="NAME|NUMBER", help="The column of translations in --reference, or else in --input.")
]
Lines = Annotated[bool, Option("--lines", help="Take every line as a text, whatever it looks like.")]
LabelColumn = Annotated[
    str | None, Option(metavar="NAME|NUMBER", help="A table's column of labels.", show_default="by its usual name")
]
Data = Annotated[Path, Argument(metavar="DATA", help="A folder from `casctl preprocess`.")]
Arch = Annotated[str, Option(help="An architecture from `casctl archs`.")]
FairseqFlags = Annotated[
    list[str] | None,
    Argument(metavar="[-- FAIRSEQ_FLAGS...]", help="Override the preset, as in -- --encoder-cell lstm --lr 0.001"),
]
MaxUpdates = Annotated[int | None, Option(min=1, help="Stop at this many updates, counted across resumes.")]
MaxEpochs = Annotated[int | None, Option(min=1, help="Stop at this many epochs, likewise.")]
MaxMinutes = Annotated[float | None, Option(help="Be saved and stopped within this time, likewise.")]
Patience = Annotated[
    int | None,
    Option(min=0, help="Stop after this many validations with no gain; 0 never.", show_default="the preset's"),
]
SelectBy = Annotated[
    str | None,
    Option(
        metavar="|".join(["loss", *(name for family in FAMILIES.values() for name in family.selection_metrics)]),
        help="What picks the best checkpoint and stops early.",
        show_default="loss; accuracy for classifiers",
    ),
]
GlobalBatch = Annotated[
    int | None,
    Option(min=1, help="Tokens in an update, or rows if the preset has --batch-size.", show_default="the preset's"),
]
Precision = Annotated[
    str | None,
    Option(
        metavar="|".join([*PRECISIONS, AUTO]),
        help="Of the arithmetic. auto gives a new run tf32 if the GPU has it.",
        show_default="fp32",
    ),
]
Picture = Annotated[Path | None, Option("--output", "-o", help="The picture to write, ending in .png or .svg.")]


def check_picture(output: Path | None, as_json: bool) -> None:
    if not (output or as_json):
        raise UserError("Name the picture with --output, as in -o picture.png, or ask for its numbers with --json.")
    if output and output.suffix.lower() not in (".png", ".svg"):
        raise UserError(f"{output} names no kind of picture. End it in .png or .svg.")


def reference_file(reference: Path | None, reference_column: str | None, source: Path | None) -> Path | None:
    """The file that has the references. Given only their column, that is the input."""
    if reference is None and reference_column is not None:
        return source or STDIN
    return reference


def was_given(context: Context, name: str) -> bool:
    """Whether the user typed this option, even with its default value."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def changed(context: Context) -> dict[str, object]:
    """The values of a command's parameters that differ from their defaults."""
    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    return {name: value for name, value in context.params.items() if value not in (defaults[name], (), [])}


def refuse_unused(context: Context, names: Container[str], model: str) -> None:
    """Raise for those of a command's options that were given but mean nothing to this kind of model."""
    given = changed(context)
    for parameter in context.command.params:
        if parameter.name in names and parameter.name in given:
            raise UserError(f"{parameter.opts[0]} is not for {model}. Leave it out.")
