"""casctl generate"""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import LANGUAGE_MODELLING, Runtime
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.inference.decoding import Sampling
from cas_lstm_plugins.text.files.lines import checked_lines
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.files.segments import TextLayout
from cas_lstm_plugins.text.vocabularies.units import read_lm_blocks
from casctl.commands import options
from casctl.display import terminal


def _prompts(
    given: list[str] | None, source: Path | None, unit: str, encoding: str, layout: TextLayout
) -> Iterable[Iterable[str]]:
    if given:
        return [checked_lines(given, unit == "byte")]
    if source:
        return terminal.started(read_lm_blocks(source, unit, encoding, layout=layout), source)
    is_piped = sys.__stdin__ is not None and not sys.stdin.isatty()  # None if it was closed at the start
    piped = read_lm_blocks(STDIN, unit, encoding, layout=layout) if is_piped else iter(())
    return itertools.chain([next(piped, [""])], piped)


def generate(
    models: options.Models,
    prompt: Annotated[list[str] | None, Option(help="The start of a line. May be repeated.")] = None,
    source: Annotated[
        Path | None, Option("--input", "-i", help="Prompts, one a line.", show_default="what is piped in, else none")
    ] = None,
    output: options.Output = None,
    samples: Annotated[int, Option("--samples", "-n", min=1, help="Lines for each prompt.")] = Sampling.samples,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most new tokens in a line.", show_default="the length limit, or 1000")
    ] = None,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest token.")] = Sampling.temperature,
    top_k: Annotated[int | None, Option(min=1, help="Draw from only this many of the likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Draw from the fewest tokens that hold this probability.")] = Sampling.top_p,
    seed: Annotated[int | None, Option(help="The same seed gives the same lines.", show_default="a fresh one")] = None,
    batch_size: options.BatchSize = Sampling.batch_size,
    length_limit: options.LengthLimit = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.ModelPrecision = "fp32",
    text_column: options.TextColumn = None,
    lines: options.Lines = False,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Sample lines from a language model. Each is printed with its prompt."""
    if prompt and (source or text_column):
        raise UserError("Give either --prompt or --input, not both.")
    sampling = Sampling(
        samples=samples,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        batch_size=batch_size,
    )
    with terminal.results(output, None if prompt else source or STDIN) as file:
        folders = open_ensemble(models, checkpoint, LANGUAGE_MODELLING)
        prompts = _prompts(prompt, source, folders[0].manifest.unit, encoding, TextLayout(text_column, lines))
        model = LANGUAGE_MODELLING.load(folders, Runtime(device, length_limit, precision))
        for block in model.generate_blocks(prompts, sampling):
            file.writelines(f"{line}\n" for line in block)
            file.flush()
