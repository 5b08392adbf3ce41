"""casctl score"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, TextIO

from typer import Context, Option

from cas_lstm_plugins.analysis.stories import Passage, StimulusTable, line_passages
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import LANGUAGE_MODELLING, TRANSLATION, family_of
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.inference.decoding import Decoding, ScoredLine
from cas_lstm_plugins.records import json_text
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.lines import chunks
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.files.segments import TextLayout, checked_pairs
from cas_lstm_plugins.text.tables.table import spreadsheet_row
from cas_lstm_plugins.text.vocabularies.units import read_lm_blocks
from casctl.commands import options, probing
from casctl.display import terminal

_WORD_COLUMNS = ("line", "position", "word", "surprisal", "unknown")
_WORD_OPTIONS = ("keep_column", "story_column")


def _write_lines(blocks: Iterable[list[ScoredLine]], file: TextIO, per_token: bool, as_json: bool) -> None:
    done = 0
    if per_token and not as_json:
        print(spreadsheet_row(["line", "position", "token", "surprisal_bits"]), file=file)
    for block in blocks:
        for number, line in enumerate(block, done + 1):
            if as_json:
                print(json_text(dataclasses.asdict(line) | {"text": terminal.as_text(line.text)}), file=file)
            elif per_token:
                for position, (piece, bits) in enumerate(zip(line.pieces, line.surprisals, strict=True), 1):
                    print(spreadsheet_row([number, position, piece, f"{bits:.6f}"]), file=file)
            else:
                print(f"{line.log_prob:.6f}\t{line.tokens}", file=file)
        file.flush()
        done += len(block)


def _titles(ours: Sequence[str], kept: Sequence[str]) -> list[str]:
    """A user's column may have the name of one of ours, or of another of theirs."""
    titles = list(ours)
    for name in kept:
        while name in titles:
            name = f"input_{name}"
        titles.append(name)
    return titles


def _passages(
    context: Context, source: Path, unit: str, layout: TextLayout
) -> tuple[Iterator[list[Passage]], list[str]]:
    """The input in blocks, and the titles of the output's columns."""
    given = context.params
    if not (layout.column or given["story_column"] or given["keep_column"]):
        blocks = read_lm_blocks(source, unit, given["encoding"], layout=layout, compose=False)
        return line_passages(blocks), list(_WORD_COLUMNS)
    options.refuse_unused(context, {"lines"}, "a table's columns")
    table = StimulusTable(
        source, layout.column, given["story_column"] or (), given["keep_column"] or (), given["encoding"]
    )
    ours = (*_WORD_COLUMNS, "sentence") if given["story_column"] or given["continuous"] else _WORD_COLUMNS
    return chunks(table.passages(given["continuous"])), _titles(ours, table.kept_names)


def _score_words(
    context: Context, folders: Sequence[ModelFolder], source: Path, layout: TextLayout, file: TextIO
) -> None:
    given = context.params
    blocks, titles = _passages(context, source, folders[0].manifest.unit, layout)
    blocks = terminal.started(blocks, source)
    model = probing.load_language_model(context, folders)
    from cas_lstm_plugins.analysis.surprisal import word_rows

    results = word_rows(blocks, model.models, model.reader, given["batch_size"], given["continuous"])
    first_rows = next(results, [])  # so that a refusal leaves no header
    if not given["as_json"]:
        print(spreadsheet_row(titles), file=file)
    for rows in itertools.chain([first_rows], results):
        for row in rows:
            place = (row.stimulus.number, row.position, terminal.as_text(row.word))
            rest = [row.stimulus.sentence, *row.stimulus.kept] if row.stimulus.sentence else row.stimulus.kept
            if given["as_json"]:
                cells = (*place, row.surprisal, row.unknown, *rest)
                print(json_text(dict(zip(titles, cells, strict=True))), file=file)
            else:
                print(spreadsheet_row((*place, f"{row.surprisal:.6f}", int(row.unknown), *rest)), file=file)
        file.flush()


def score(
    context: Context,
    models: options.Models,
    source: Annotated[
        Path, Option("--input", "-i", help="Lines to score, or sources.", show_default="standard input")
    ] = STDIN,
    reference: Annotated[Path | None, Option(help="For a translation model, the translations to score.")] = None,
    output: options.Output = None,
    per_token: Annotated[
        bool, Option("--per-token", help="For a language model, print a table of each token's surprisal.")
    ] = False,
    per_word: Annotated[
        bool, Option("--per-word", help="For a language model, print a table of each word's surprisal in bits.")
    ] = False,
    keep_column: Annotated[
        list[str] | None, Option(metavar="NAME|NUMBER", help="With --per-word, carry this column of the input along.")
    ] = None,
    story_column: Annotated[
        list[str] | None,
        Option(metavar="NAME|NUMBER", help="With --per-word, rows with one value here are one text, in their order."),
    ] = None,
    continuous: Annotated[
        bool,
        Option("--continuous", help="For a model trained on a stream, carry the state from line to line."),
    ] = False,
    lowercase: probing.Lowercase = False,
    split_punctuation: probing.SplitPunctuation = False,
    ptb_form: probing.PTBForm = False,
    length_penalty: options.LengthPenalty = Decoding.length_penalty,
    batch_size: options.BatchSize = Decoding.batch_size,
    length_limit: options.LengthLimit = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    text_column: options.TextColumn = None,
    reference_column: options.ReferenceColumn = None,
    lines: options.Lines = False,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Print each line's log-probability (nats) and number of tokens. For a translation, its score comes first."""
    decoding = Decoding(length_penalty=length_penalty, batch_size=batch_size)
    layout = TextLayout(text_column, lines, reference_column)
    reference = options.reference_file(reference, reference_column, source)
    with terminal.results(output, source, reference) as file:
        folders = open_ensemble(models, checkpoint, TRANSLATION, LANGUAGE_MODELLING)
        if family_of(folders[0].manifest) is LANGUAGE_MODELLING:
            options.refuse_unused(context, ("reference", "reference_column", "length_penalty"), "language models")
            if per_word:
                options.refuse_unused(context, {"per_token"}, "--per-word")
                _score_words(context, folders, source, layout, file)
                return
            options.refuse_unused(context, _WORD_OPTIONS, "anything but --per-word")
            blocks = terminal.started(read_lm_blocks(source, folders[0].manifest.unit, encoding, layout=layout), source)
            model = probing.load_language_model(context, folders)
            _write_lines(model.score_blocks(blocks, decoding, continuous), file, per_token, as_json)
            return
        for_language_models = ("per_token", "per_word", "continuous", *_WORD_OPTIONS, *probing.FORM_OPTIONS)
        options.refuse_unused(context, for_language_models, "translation models")
        if not reference:
            raise UserError(
                "A translation model scores pairs. Name the translations with --reference, or with --reference-column."
            )
        pairs = checked_pairs(source, reference, encoding, layout)
        translator = TRANSLATION.load(folders, device, length_limit)
        for pair in translator.score_pairs(pairs, decoding):
            plain = f"{pair.score:.6f}\t{pair.log_prob:.6f}\t{pair.tokens}"
            print(json_text(pair) if as_json else plain, file=file)
