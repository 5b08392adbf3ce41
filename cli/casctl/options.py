"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cas_lstm_plugins.pipeline.decoding import DEFAULT_BEAM

Models = Annotated[
    list[Path], Argument(metavar="MODEL...", help="A run or an exported model. Several make an ensemble.")
]
Checkpoint = Annotated[str, Option(metavar="best|last", help="Which checkpoint of a run to use.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1 and so on; auto takes a GPU if there is one.")]
Encoding = Annotated[str, Option(help="Of input files with no byte-order mark, such as cp1252.")]
Output = Annotated[Path | None, Option("--output", "-o", help="Write here, not to standard output.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Beam = Annotated[int | None, Option(min=1, help="Beam width; 1 is greedy.", show_default=str(DEFAULT_BEAM))]
LengthPenalty = Annotated[float, Option(help="A score is the log-probability over the length to this power.")]
BatchSize = Annotated[int, Option(min=1, help="Sentences at once. Changes speed and memory, not results.")]
MaxLength = Annotated[
    int | None, Option(min=1, help="Split lines of more subwords than this.", show_default="from the training data")
]
