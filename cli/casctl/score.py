"""casctl score"""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from typer import Option

from cas_lstm_plugins.corpora.segments import read_pairs
from cas_lstm_plugins.corpora.text import STDIN
from cas_lstm_plugins.pipeline.decoding import Decoding
from casctl import options, terminal


def score(
    models: options.Models,
    reference: Annotated[Path, Option(help="The translations to score, one a line.")],
    source: Annotated[Path, Option("--input", "-i", help="Their sources.", show_default="standard input")] = STDIN,
    output: options.Output = None,
    length_penalty: options.LengthPenalty = Decoding.length_penalty,
    batch_size: options.BatchSize = Decoding.batch_size,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Score given pairs. Each output line has the score, the log-probability (nats) and the number of tokens."""
    from cas_lstm_plugins import load

    decoding = Decoding(length_penalty=length_penalty, batch_size=batch_size)
    if source.is_file() and reference.is_file():  # files that do not pair up are refused before any output
        for _ in read_pairs(source, reference, encoding, allow_empty=True):
            pass
    with terminal.results(output, source, reference) as file:
        translator = load(*models, checkpoint=checkpoint, device=device)
        for pair in translator._score_pairs(read_pairs(source, reference, encoding, allow_empty=True), decoding):
            plain = f"{pair.score:.6f}\t{pair.log_prob:.6f}\t{pair.tokens}"
            print(json.dumps(dataclasses.asdict(pair), ensure_ascii=False) if as_json else plain, file=file)
