"""casctl translate"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import TRANSLATION, Runtime
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.families.translation.info import TranslationInfo, choose_tag
from cas_lstm_plugins.inference.decoding import Decoding, search_options
from cas_lstm_plugins.records import json_text
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.files.segments import TextLayout, checked_pairs, read_segment_blocks
from casctl.commands import options
from casctl.display import terminal

if TYPE_CHECKING:
    from cas_lstm_plugins.families.translation.alignment import Alignment
    from cas_lstm_plugins.families.translation.translator import Translation, Translator

_SAMPLING = "Sampling"
_ALIGNMENTS = "Word alignments"
_ONLY_FOR_ALIGNING = ("reference", "reference_column", "align_characters")
_ONLY_FOR_TRANSLATING = ("beam", "length_penalty", "nbest", "sample")


def _alignment_keys(alignment: "Alignment | None") -> dict[str, Any]:
    if alignment is None:
        return {}
    return {"alignment": str(alignment), "source_words": alignment.source_words, "target_words": alignment.target_words}


def _rows(number: int, found: Sequence["Translation"], with_scores: bool, as_json: bool) -> Iterator[str]:
    if as_json:
        hypotheses = [dataclasses.asdict(each.scored) | _alignment_keys(each.alignment) for each in found]
        yield json_text({"line": number, "hypotheses": hypotheses})
        return
    for each in found:
        columns = [str(number), f"{each.scored.score:.6f}"] if with_scores else []
        columns += [each.scored.text] if each.alignment is None else [each.scored.text, str(each.alignment)]
        yield "\t".join(column.replace("\t", " ") for column in columns) if len(columns) > 1 else each.scored.text


def _shape(source: Path, markdown: bool, is_segments: bool) -> str:
    if markdown and is_segments:
        raise UserError("--markdown reads a whole document. Leave out either that, or --lines and --text-column.")
    if is_segments:
        return "lines"
    return "markdown" if markdown or {".md", ".markdown"} & set(map(str.lower, source.suffixes[-2:])) else "text"


def _reference_rows(alignments: Iterable["Alignment"], as_json: bool) -> Iterator[str]:
    for number, alignment in enumerate(alignments, 1):
        keys = {"line": number, **_alignment_keys(alignment)}
        yield json_text(keys) if as_json else str(alignment)


def _load(models: Sequence[Path], checkpoint: str, runtime: Runtime, tag: str | None) -> "Translator":
    folders = open_ensemble(models, checkpoint, TRANSLATION)
    choose_tag(folders[0].manifest.info(TranslationInfo).tags, tag)  # to refuse it before any weights are read
    return TRANSLATION.load(folders, runtime).tagged(tag)


def translate(
    context: Context,
    models: options.Models,
    source: Annotated[
        Path, Option("--input", "-i", help="Plain text, Markdown, SRT or WebVTT.", show_default="standard input")
    ] = STDIN,
    output: options.Output = None,
    tag: options.Tag = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = Decoding.length_penalty,
    nbest: Annotated[
        int | None, Option(min=1, help="Print this many translations of each line: line number, score, text.")
    ] = None,
    sample: Annotated[
        bool,
        Option("--sample", help="Draw translations at random, as for back-translation.", rich_help_panel=_SAMPLING),
    ] = False,
    top_k: Annotated[
        int | None, Option(min=1, help="Draw from only this many of the likeliest subwords.", rich_help_panel=_SAMPLING)
    ] = None,
    top_p: Annotated[
        float | None,
        Option(help="Draw from the fewest subwords that hold this probability.", rich_help_panel=_SAMPLING),
    ] = None,
    temperature: Annotated[
        float | None, Option(help="Lower is safer; 0 takes the likeliest.", show_default="1", rich_help_panel=_SAMPLING)
    ] = None,
    seed: Annotated[
        int | None,
        Option(help="The same seed gives the same lines.", show_default="a fresh one", rich_help_panel=_SAMPLING),
    ] = None,
    alignments: Annotated[
        bool,
        Option(
            "--alignments",
            help="Add a tab and source-target pairs of words, as in 0-0 1-2.",
            rich_help_panel=_ALIGNMENTS,
        ),
    ] = False,
    align_characters: Annotated[
        bool,
        Option(
            "--align-characters",
            help="Count each character as a word in scripts with no spaces.",
            rich_help_panel=_ALIGNMENTS,
        ),
    ] = False,
    reference: Annotated[
        Path | None, Option(help="Align these translations, and print only the pairs.", rich_help_panel=_ALIGNMENTS)
    ] = None,
    batch_size: options.BatchSize = Decoding.batch_size,
    max_length: options.MaxLength = None,
    sentence_ends: Annotated[
        str | None,
        Option(metavar="CHARS", help="What ends a sentence; '' for nothing.", show_default="the model's"),
    ] = None,
    length_limit: options.LengthLimit = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.ModelPrecision = "fp32",
    text_column: options.TextColumn = None,
    reference_column: options.ReferenceColumn = None,
    lines: options.Lines = False,
    markdown: Annotated[
        bool, Option("--markdown", help="Read Markdown's wrapped paragraphs and indented code, as for a .md file.")
    ] = False,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Translate raw text, line for line, as it arrives."""
    decoding, sampling = search_options(
        beam=beam,
        length_penalty=length_penalty,
        batch_size=batch_size,
        max_length=max_length,
        sentence_ends=sentence_ends,
        shape=_shape(source, markdown, is_segments=lines or text_column is not None),
        sample=sample,
        top_k=top_k,
        top_p=top_p,
        temperature=temperature,
        seed=seed,
    )
    runtime = Runtime(device, length_limit, precision)
    layout = TextLayout(text_column, lines or markdown, reference_column)
    reference = options.reference_file(reference, reference_column, source)
    if not alignments:
        options.refuse_unused(context, _ONLY_FOR_ALIGNING, "translating without --alignments")
    if reference:
        options.refuse_unused(context, _ONLY_FOR_TRANSLATING, "aligning given translations")
        with terminal.results(output, source, reference) as file:
            pairs = checked_pairs(source, reference, encoding, layout)
            translator = _load(models, checkpoint, runtime, tag)
            rows = _reference_rows(translator.align_pairs(pairs, decoding, align_characters), as_json)
            file.writelines(f"{row}\n" for row in rows)
        return

    n = nbest or 1
    if sampling:
        sampling = dataclasses.replace(sampling, samples=n)
    else:
        decoding.beam_for(n)
    blocks = terminal.started(read_segment_blocks(source, encoding, layout=layout, compose=False), source)
    with (
        terminal.results(output, source) as file,
        terminal.status("Loading", show=output is not None and source != STDIN) as announce,
    ):
        translator = _load(models, checkpoint, runtime, tag)
        translated = translator.translate_blocks(
            blocks, n, decoding, sampling, aligned=alignments, characters=align_characters
        )
        done = 0
        for block in translated:
            for number, found in enumerate(block, done + 1):
                file.writelines(f"{row}\n" for row in _rows(number, found, nbest is not None, as_json))
            file.flush()
            done += len(block)
            announce(f"{done:,} lines translated")
