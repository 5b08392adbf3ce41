"""casctl score"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TextIO

from typer import Context, Option

from cas_lstm_plugins.analysis.stories import StimulusTable, line_passages
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import LANGUAGE_MODELLING, TRANSLATION, Runtime, family_of
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.inference.decoding import Decoding, Scored, ScoredLine
from cas_lstm_plugins.records import json_text
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.lines import chunks
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.files.segments import TextLayout, checked_pairs
from cas_lstm_plugins.text.tables.table import spreadsheet_row
from cas_lstm_plugins.text.vocabularies.units import WordForm, read_lm_blocks
from casctl.commands import options, probing
from casctl.display import terminal

if TYPE_CHECKING:
    from cas_lstm_plugins.analysis.surprisal import WordRow

_WORD_COLUMNS = ("line", "position", "word", "surprisal", "unknown")
_TOKEN_COLUMNS = ("line", "position", "token", "surprisal_bits")


class _Kept(NamedTuple):
    """The input's columns that go along with each result."""

    names: Sequence[str] = ()
    cells: Iterator[Sequence[str]] = itertools.repeat(())  # of each row in turn

    def titles(self, ours: Sequence[str]) -> list[str]:
        """A user's column may have the name of one of ours, or of another of theirs."""
        titles = list(ours)
        for name in self.names:
            while name in titles:
                name = f"input_{name}"
            titles.append(name)
        return titles

    def json_line(self, ours: Mapping[str, object], cells: Sequence[str]) -> str:
        return json_text(dict(zip(self.titles(list(ours)), [*ours.values(), *cells], strict=True)))


def _texts_and_kept(table: StimulusTable, other_column: str | None = None) -> tuple[Iterator[list[str]], _Kept]:
    for_texts, for_cells = itertools.tee(table.rows(other_column))
    return (texts for texts, _ in for_texts), _Kept(table.kept_names, (cells for _, cells in for_cells))


def _write_lines(blocks: Iterator[list[ScoredLine]], kept: _Kept, file: TextIO, per_token: bool, as_json: bool) -> None:
    first_block = next(blocks, []) if kept.names else []  # so that a refusal leaves no header
    if (per_token or kept.names) and not as_json:
        print(spreadsheet_row(kept.titles(_TOKEN_COLUMNS if per_token else ("log_prob", "tokens"))), file=file)
    numbers = itertools.count(1)
    for block in itertools.chain([first_block], blocks):
        for line, number, cells in zip(block, numbers, kept.cells, strict=False):
            if as_json:
                fields = dataclasses.asdict(line) | {"text": terminal.as_text(line.text)}
                print(kept.json_line(fields, cells), file=file)
            elif per_token:
                for position, (piece, bits) in enumerate(zip(line.pieces, line.surprisals, strict=True), 1):
                    print(spreadsheet_row([number, position, piece, f"{bits:.6f}", *cells]), file=file)
            else:
                print(spreadsheet_row([f"{line.log_prob:.6f}", line.tokens, *cells]), file=file)
        file.flush()


def _write_pairs(pairs: Iterable[Scored], kept: _Kept, file: TextIO, as_json: bool) -> None:
    if kept.names and not as_json:
        print(spreadsheet_row(kept.titles(("score", "log_prob", "tokens"))), file=file)
    for pair, cells in zip(pairs, kept.cells, strict=False):
        plain = [f"{pair.score:.6f}", f"{pair.log_prob:.6f}", pair.tokens, *cells]
        print(kept.json_line(dataclasses.asdict(pair), cells) if as_json else spreadsheet_row(plain), file=file)


def _write_words(blocks: Iterator[list["WordRow"]], titles: Sequence[str], file: TextIO, as_json: bool) -> None:
    first_rows = next(blocks, [])  # so that a refusal leaves no header
    if not as_json:
        print(spreadsheet_row(titles), file=file)
    for rows in itertools.chain([first_rows], blocks):
        for row in rows:
            place = (row.stimulus.number, row.position, terminal.as_text(row.word))
            rest = [row.stimulus.sentence, *row.stimulus.kept] if row.stimulus.sentence else row.stimulus.kept
            if as_json:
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
    tag: options.Tag = None,
    output: options.Output = None,
    per_token: Annotated[
        bool, Option("--per-token", help="For a language model, print a table of each token's surprisal.")
    ] = False,
    per_word: Annotated[
        bool, Option("--per-word", help="For a language model, print a table of each word's surprisal in bits.")
    ] = False,
    keep_column: Annotated[
        list[str] | None, Option(metavar="NAME|NUMBER", help="A table's column to carry along, such as its ids.")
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
    precision: options.ModelPrecision = "fp32",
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
    runtime = Runtime(device, length_limit, precision)
    form = WordForm(lowercase=lowercase, split_punctuation=split_punctuation, ptb=ptb_form)

    def open_table() -> StimulusTable:
        options.refuse_unused(context, {"lines"}, "a table's columns")
        return StimulusTable(source, text_column, story_column or (), keep_column or (), encoding)

    def score_words(folders: Sequence[ModelFolder], file: TextIO) -> None:
        options.refuse_unused(context, {"per_token"}, "--per-word")
        if text_column or story_column or keep_column:
            table = open_table()
            ours = (*_WORD_COLUMNS, "sentence") if story_column or continuous else _WORD_COLUMNS
            titles = _Kept(table.kept_names).titles(ours)
            blocks = chunks(table.passages(continuous))
        else:
            titles = list(_WORD_COLUMNS)
            unit = folders[0].manifest.unit
            blocks = line_passages(read_lm_blocks(source, unit, encoding, layout=layout, compose=False))
        blocks = terminal.started(blocks, source)
        model = probing.load(folders, runtime, form)
        from cas_lstm_plugins.analysis.surprisal import word_rows

        _write_words(word_rows(blocks, model.models, model.reader, batch_size, continuous), titles, file, as_json)

    def score_lines(folders: Sequence[ModelFolder], file: TextIO) -> None:
        options.refuse_unused(context, {"story_column"}, "anything but --per-word")
        if keep_column:
            rows, kept = _texts_and_kept(open_table())
            blocks = chunks(text for [text] in rows)
        else:
            kept = _Kept()
            blocks = read_lm_blocks(source, folders[0].manifest.unit, encoding, layout=layout)
        blocks = terminal.started(blocks, source)
        model = probing.load(folders, runtime, form)
        _write_lines(model.score_blocks(blocks, decoding, continuous), kept, file, per_token, as_json)

    def score_pairs(folders: Sequence[ModelFolder], file: TextIO) -> None:
        if not reference:
            raise UserError(
                "A translation model scores pairs. Name the translations with --reference, or with --reference-column."
            )
        pairs: Iterator[tuple[str, str]]
        if not keep_column:
            pairs, kept = checked_pairs(source, reference, encoding, layout), _Kept()
        elif reference_column and reference == source:
            rows, kept = _texts_and_kept(open_table(), reference_column)
            pairs = ((text, translation) for text, translation in rows)
        else:
            raise UserError("--keep-column needs both sides in one table. Give --reference-column, not --reference.")
        translator = TRANSLATION.load(folders, runtime).tagged(tag)
        _write_pairs(translator.score_pairs(pairs, decoding), kept, file, as_json)

    with terminal.results(output, source, reference) as file:
        folders = open_ensemble(models, checkpoint, TRANSLATION, LANGUAGE_MODELLING)
        if family_of(folders[0].manifest) is LANGUAGE_MODELLING:
            options.refuse_unused(
                context, ("reference", "reference_column", "length_penalty", "tag"), "language models"
            )
            (score_words if per_word else score_lines)(folders, file)
        else:
            for_language_models = ("per_token", "per_word", "continuous", "story_column", *probing.FORM_OPTIONS)
            options.refuse_unused(context, for_language_models, "translation models")
            score_pairs(folders, file)
