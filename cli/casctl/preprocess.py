"""casctl preprocess"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline import preprocess
from cas_lstm_plugins.pipeline.preprocess import Options
from casctl import options, terminal

app = typer.Typer(no_args_is_help=True, help="Turn raw text into a data folder for training.")

_REASONS = {"empty": "blank on a side", "too_long": "over --max-length", "ratio": "over --max-ratio"}
_Files = tuple[Path, Path]


def _add_named(splits: dict[str, _Files], entry: str) -> None:
    name, _, files = entry.partition("=")
    source, _, target = files.partition(",")
    if not (name and source and target):
        raise UserError(f"--split {entry} is not of the form NAME=SRC,TGT, as in news=news.de,news.en.")
    if name in splits:
        raise UserError(f"There are two splits called '{name}'. Rename one.")
    splits[name] = (Path(source).expanduser(), Path(target).expanduser())


def _report(manifest: dict[str, Any], out: Path) -> None:
    splits = manifest["splits"]
    both = ("subwords", "longest", "unknown")
    terminal.print_table(
        ["Split", "Pairs read", "Kept", *(title.title() for title in both)],
        [
            [name, f"{split['read']:,}", f"{split['kept']:,}", *("{:,} / {:,}".format(*split[key]) for key in both)]
            for name, split in splits.items()
        ],
    )
    for reason, dropped in splits["train"]["dropped"].items():
        lines = ", ".join(map(str, dropped["first_lines"])) + (
            ", ..." * (dropped["pairs"] > len(dropped["first_lines"]))
        )
        print(f"Dropped from train, {_REASONS[reason]}: {dropped['pairs']:,} (line {lines})")
    print(f"Wrote {out}: {' to '.join(manifest['languages'])}, a vocabulary of {manifest['vocab_size']:,}.")


@app.command()
def translation(
    train: Annotated[_Files, Option(metavar="SRC TGT", help="Training text, one sentence a line.")],
    valid: Annotated[_Files, Option(metavar="SRC TGT", help="Validation text.")],
    out: Annotated[Path, Option(help="The new data folder.")],
    test: Annotated[_Files | None, Option(metavar="SRC TGT", help="Test text.")] = None,
    split: Annotated[
        list[str] | None, Option(metavar="NAME=SRC,TGT", help="A further evaluation split. May be repeated.")
    ] = None,
    source_lang: Annotated[str | None, Option(help="Language code.", show_default="the file's ending, or src")] = None,
    target_lang: Annotated[str | None, Option(help="Language code.", show_default="the file's ending, or tgt")] = None,
    vocab_size: Annotated[
        int | None, Option(min=1, help="Subwords, for both languages together.", show_default=str(Options.vocab_size))
    ] = None,
    vocab_from: Annotated[Path | None, Option(help="Reuse this model's or data folder's subwords.")] = None,
    subword_algorithm: Annotated[
        str, Option(metavar="bpe|unigram", help="How SentencePiece learns.")
    ] = Options.subword_algorithm,
    subword_sample: Annotated[
        int, Option(min=1, help="Learn subwords from this many random lines.")
    ] = Options.subword_sample,
    max_length: Annotated[int, Option(min=1, help="Drop training pairs with more subwords.")] = Options.max_length,
    max_ratio: Annotated[
        float, Option(min=0, help="Drop training pairs whose lengths differ by more; 0 keeps all.")
    ] = Options.max_ratio,
    seed: Annotated[int, Option(help="For the sample of lines.")] = Options.seed,
    encoding: options.Encoding = Options.encoding,
    as_json: options.Json = False,
) -> None:
    """Parallel text: learn subwords, filter the training pairs, and write what fairseq reads."""
    if vocab_from and vocab_size:
        raise UserError("--vocab-from fixes the vocabulary. Leave out --vocab-size.")
    splits = {"train": train, "valid": valid} | ({"test": test} if test else {})
    for entry in split or ():
        _add_named(splits, entry)
    settings = Options(
        vocab_size or Options.vocab_size, subword_algorithm, subword_sample, max_length, max_ratio, encoding, seed
    )
    with terminal.status("Starting") as announce:
        manifest = preprocess.preprocess_translation(
            splits, out, settings, (source_lang, target_lang), vocab_from, announce
        )
    if as_json:
        terminal.print_json(manifest)
    else:
        _report(manifest, out)
