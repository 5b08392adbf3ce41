"""casctl evaluate"""

import contextlib
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from cas_lstm_plugins.corpora.text import STDIN, name_of
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.decoding import Decoding
from casctl import options, terminal

_TRANSLATION_ONLY = ("reference", "output", "beam", "length_penalty", "tokenize", "lowercase", "max_length")


def _print_perplexity(name: str, figures: dict[str, Any]) -> None:
    print(
        f"{name}: {figures['sentences']:,} lines, each on its own; {figures['tokens']:,} tokens with their ends, "
        f"{figures['unknown']:,} of them unknown"
    )
    bits = f", {figures['bits_per_char']:.4f} bits" if "bits_per_char" in figures else ""
    print(f"Perplexity {figures['perplexity']:.3f} per {figures['unit']} ({figures['cross_entropy']:.4f} nats{bits})")
    if "by_length" in figures:
        difference, bound = figures["cross_entropy_difference"], figures["lower_bound"]
        print(f"Cross-entropy difference {difference:.4f} nats, above a lower bound of {bound:.4f}\n")
        rows = [
            (row["length"], row["strings"], f"{row['cross_entropy_difference']:.4f}") for row in figures["by_length"]
        ]
        terminal.print_table(["Length", "Strings", "Difference, if the bound knows the length"], rows)


def evaluate(
    context: Context,
    models: options.Models,
    split: Annotated[str | None, Option(help="A split of the model's data.", show_default="test, else valid")] = None,
    data: Annotated[Path | None, Option(help="Take the split from this data folder.")] = None,
    source: Annotated[Path | None, Option("--input", "-i", help="Text, in place of a split.")] = None,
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
    length_limit: options.LengthLimit = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Measure a model on a test set: BLEU and chrF for translation, and perplexity for a language model."""
    from cas_lstm_plugins.pipeline import evaluation
    from cas_lstm_plugins.pipeline.loading import open_ensemble

    if (source or reference) and (split or data):
        raise UserError("Give either a stored split (--split, --data) or files (--input, --reference), not both.")
    decoding = Decoding(beam, length_penalty, batch_size, max_length)
    request = evaluation.Request(split, data, source, reference, encoding, decoding, device, length_limit)
    keeping = terminal.results(output, source or STDIN, reference) if output else contextlib.nullcontext()
    with keeping as file, terminal.status("Evaluating"):
        folders = open_ensemble(models, checkpoint)
        if folders[0].manifest["task"] == "lm":
            options.refuse_unused(context, _TRANSLATION_ONLY, "language models")
            figures = evaluation.evaluate_language_model(folders, request)
        else:
            figures, hypotheses = evaluation.evaluate_translation(folders, request, tokenize, lowercase)
            if file:
                file.writelines(f"{line}\n" for line in hypotheses)
    if as_json:
        terminal.print_json(figures)
    elif "bleu" in figures:
        print(f"{figures['split'] or reference}: {figures['sentences']:,} sentences, beam {figures['beam']}")
        print(f"BLEU {figures['bleu']:.2f}  {figures['signature']}")
        print(f"chrF {figures['chrf']:.2f}  {figures['chrf_signature']}")
    else:
        _print_perplexity(figures["split"] or name_of(source or STDIN), figures)
