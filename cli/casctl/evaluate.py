"""casctl evaluate"""

import contextlib
import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Option

from cas_lstm_plugins.corpora.segments import read_pairs
from cas_lstm_plugins.corpora.text import STDIN
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.decoding import Decoding
from casctl import options, terminal


def evaluate(
    models: options.Models,
    split: Annotated[str | None, Option(help="A split of the model's data.", show_default="test, else valid")] = None,
    data: Annotated[Path | None, Option(help="Take the split from this data folder.")] = None,
    source: Annotated[Path | None, Option("--input", "-i", help="Source text, in place of a split.")] = None,
    reference: Annotated[Path | None, Option(help="Its reference translation.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Also keep the translations here.")] = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = Decoding.length_penalty,
    tokenize: Annotated[
        str | None, Option(help="sacreBLEU's tokeniser.", show_default="13a; zh for zh; char for ja and th")
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore case.")] = False,
    batch_size: options.BatchSize = Decoding.batch_size,
    max_length: options.MaxLength = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Translate a test set, and report sacreBLEU's BLEU and chrF with their signatures."""
    from cas_lstm_plugins.analysis.translation_metrics import TranslationMetrics
    from cas_lstm_plugins.pipeline.loading import load_translator, open_ensemble
    from cas_lstm_plugins.pipeline.splits import split_pairs

    if (source or reference) and (split or data):
        raise UserError("Give either a stored split (--split, --data) or files (--input, --reference), not both.")
    if source and not reference:
        raise UserError("BLEU needs a reference translation. Name it with --reference.")
    decoding = Decoding(beam, length_penalty, batch_size, max_length)
    pairs = list(read_pairs(source or STDIN, reference, encoding)) if reference else []
    keeping = terminal.results(output, source or STDIN, reference) if output else contextlib.nullcontext()
    with keeping as file, terminal.status("Translating"):
        folders = open_ensemble(models, checkpoint)
        if not reference:
            split, pairs = split_pairs(folders[0], split, data)
        metrics = TranslationMetrics(folders[0].manifest["languages"][1], tokenize, lowercase)
        sources, references = zip(*pairs, strict=True)
        hypotheses = load_translator(folders, device).translate(sources, **dataclasses.asdict(decoding))
        if file:
            file.writelines(f"{line}\n" for line in hypotheses)
    figures = metrics(hypotheses, references)
    if as_json:
        terminal.print_json(figures | {"split": split, "beam": decoding.beam_for(1), "length_penalty": length_penalty})
    else:
        print(f"{split or reference}: {len(pairs):,} sentences, beam {decoding.beam_for(1)}")
        print(f"BLEU {figures['bleu']:.2f}  {figures['signature']}")
        print(f"chrF {figures['chrf']:.2f}  {figures['chrf_signature']}")
