"""casctl classify"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import CLASSIFICATION, Runtime
from cas_lstm_plugins.families.classification.info import ClassificationInfo
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.records import json_text
from cas_lstm_plugins.text.files.lines import LineWarnings
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.labelled.columns import ColumnSpec
from cas_lstm_plugins.text.labelled.examples import read_rows
from cas_lstm_plugins.text.tables.table import is_number, spreadsheet_row
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_if_many_unknown
from casctl.commands import options
from casctl.display import terminal

if TYPE_CHECKING:
    from cas_lstm_plugins.families.classification.classifier import Classified


def _line(result: "Classified", kept: dict[str, str], as_json: bool) -> str:
    if as_json:
        return json_text(({"columns": kept} if kept else {}) | dataclasses.asdict(result))
    shares = (f"{label}={share:.6f}" for label, share in result.probabilities.items())
    if not kept and all(map(is_number, result.probabilities)):  # no user's text, and -1=0.25 must still parse
        return "\t".join([result.label, *shares])
    return spreadsheet_row([*kept.values(), result.label, *shares])


def classify(
    models: options.Models,
    source: Annotated[
        Path,
        Option("--input", "-i", help="A text a line (a pair with a tab), or a table.", show_default="standard input"),
    ] = STDIN,
    output: options.Output = None,
    text_column: options.TextColumns = None,
    keep_column: Annotated[
        list[str] | None,
        Option(metavar="NAME|NUMBER", help="A table's column to copy to the output, such as its ids. May be repeated."),
    ] = None,
    lines: options.Lines = False,
    batch_size: options.BatchSize = Decoding.batch_size,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.ModelPrecision = "fp32",
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Print each row's label, and the probability of every label."""
    if lines and (text_column or keep_column):
        raise UserError("--lines reads no table. Leave out either that, or --text-column and --keep-column.")
    with terminal.results(output, source) as file, LineWarnings() as warnings:
        folders = open_ensemble(models, checkpoint, CLASSIFICATION)
        info = folders[0].manifest.info(ClassificationInfo)
        wanted = info.with_known_columns(ColumnSpec(text_column or (), needs_label=False, kept=keep_column or ()))
        blocks = terminal.started(read_rows(source, wanted, lines, encoding), source)
        classifier = CLASSIFICATION.load(folders, Runtime(device, precision=precision))
        done = tokens = unknown = 0
        for block in blocks:
            results = iter(classifier.classify([row.texts for row in block if row], batch_size=batch_size))
            for number, row in enumerate(block, done + 1):
                if not row:
                    print("null" if as_json else "", file=file)
                    continue
                result = next(results)
                tokens += result.tokens
                unknown += result.unknown
                if result.unknown == result.tokens:
                    warnings.warn(number, "of the output is for text with no known word", "its label is a guess.")
                print(_line(result, dict(zip(wanted.kept, row.kept, strict=True)), as_json), file=file)
            file.flush()
            done += len(block)
    warn_if_many_unknown("the input", unknown, tokens, CLASSIFICATION.unknown_text_remedy(folders[0].manifest))
