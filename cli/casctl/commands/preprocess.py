"""casctl preprocess"""

from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cas_lstm_plugins.corpora import protocols
from cas_lstm_plugins.corpora.grammars.pcfg import GRAMMARS
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.classification.preprocess import ClassificationOptions, preprocess_classification
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.families.lm.preprocess_cfl import PAPER_LENGTHS, PAPER_TEST_LENGTHS, CFLOptions, preprocess_cfl
from cas_lstm_plugins.families.reverse_copy import ReverseCopyOptions, preprocess_reverse_copy
from cas_lstm_plugins.families.translation.preprocess import TranslationOptions, preprocess_translation
from cas_lstm_plugins.families.translation.reading import SplitFiles
from cas_lstm_plugins.text import copies
from cas_lstm_plugins.text.vocabularies.subwords import DEFAULT_SIZE
from cas_lstm_plugins.text.vocabularies.tokenizers import TOKENIZERS
from cas_lstm_plugins.text.vocabularies.units import UNITS
from casctl.commands import options
from casctl.display import terminal, usage
from casctl.display.data_summary import print_data_summary

app = typer.Typer(cls=usage.Group, no_args_is_help=True, help="Turn raw text into a data folder for training.")

_Files = tuple[Path, Path]
_Span = tuple[int, int]
_Algorithm = Annotated[str, Option(metavar="bpe|unigram", help="How SentencePiece learns.")]
_Sample = Annotated[int, Option(min=1, help="Learn subwords from this many random lines.")]
_ValidSize = Annotated[float | None, Option(help="Take this many lines, or this share, from the training text.")]
_HoldOut = Annotated[
    str, Option(metavar="|".join(copies.HOLD_OUT_METHODS), help="Take them from its end, or as a sample by --seed.")
]
_TestSize = Annotated[float | None, Option(help="The same for a test set.")]


def _two_files(parameter: typer.CallbackParam, files: _Files | None) -> _Files | None:
    if files and any(str(file).startswith("--") for file in files):
        raise UserError(
            f"--{parameter.name} takes two files, the source and the target, with one sentence a line. "
            f"For one file that holds both, use --{parameter.name}-pairs."
        )
    return files


def _sides(text: str) -> Any:
    return Option(metavar="SRC TGT", help=text, callback=_two_files)


def _pair_file(text: str) -> Any:
    return Option(metavar="FILE", help=text)


def _side_column(side: str) -> Any:
    return Option(metavar="NAME|NUMBER", help=f"The {side}'s column in a table.", show_default="by its language")


def _split_files(name: str, sides: _Files | None, pairs: Path | None) -> dict[str, SplitFiles]:
    """The split called `name`, if it was given in either form."""
    if sides and pairs:
        raise UserError(f"Give either --{name} or --{name}-pairs, not both.")
    files = sides or pairs
    return {name: files} if files else {}


def _named(entries: list[str] | None, taken: Container[str], form: str) -> dict[str, list[Path]]:
    """The files of each --split, which has the `form` NAME=FILE or NAME=SRC,TGT."""
    splits: dict[str, list[Path]] = {}
    for entry in entries or ():
        name, _, joined = entry.partition("=")
        files = joined.split(",", form.count(","))
        if not (name and all(files) and len(files) > form.count(",")):
            example = "news.de,news.en" if "," in form else "news.txt"
            raise UserError(f"--split {entry} is not of the form {form}, as in news={example}.")
        if name in splits or name in taken:
            raise UserError(f"There are two splits called '{name}'. Rename one.")
        splits[name] = [Path(file).expanduser() for file in files]
    return splits


@app.command(cls=usage.Command)
def translation(
    context: typer.Context,
    out: Annotated[Path, Option(help="The new data folder.")],
    train: Annotated[_Files | None, _sides("Training text, one sentence a line.")] = None,
    valid: Annotated[_Files | None, _sides("Validation text; needed unless some is split off.")] = None,
    test: Annotated[_Files | None, _sides("Test text.")] = None,
    train_pairs: Annotated[Path | None, _pair_file("In place of --train: TSV, CSV, JSON lines or TMX.")] = None,
    valid_pairs: Annotated[Path | None, _pair_file("The same in place of --valid.")] = None,
    test_pairs: Annotated[Path | None, _pair_file("The same in place of --test.")] = None,
    source_column: Annotated[str | None, _side_column("source")] = None,
    target_column: Annotated[str | None, _side_column("target")] = None,
    valid_size: _ValidSize = None,
    test_size: _TestSize = None,
    hold_out: _HoldOut = "end",
    split: Annotated[
        list[str] | None, Option(metavar="NAME=SRC,TGT", help="A further evaluation split. May be repeated.")
    ] = None,
    source_lang: Annotated[str | None, Option(help="Language code.", show_default="from the files, or src")] = None,
    target_lang: Annotated[str | None, Option(help="Language code.", show_default="from the files, or tgt")] = None,
    vocab_size: Annotated[
        int | None,
        Option(min=1, help="Subwords, for both languages together.", show_default=str(DEFAULT_SIZE)),
    ] = None,
    vocab_from: Annotated[Path | None, Option(help="Reuse this model's or data folder's subwords.")] = None,
    subword_algorithm: _Algorithm = TranslationOptions.subword_algorithm,
    subword_sample: _Sample = TranslationOptions.subword_sample,
    max_length: Annotated[
        int, Option(min=1, help="Drop training pairs with more subwords.")
    ] = TranslationOptions.max_length,
    max_ratio: Annotated[
        float, Option(min=0, help="Drop training pairs whose lengths differ by more; 0 keeps all.")
    ] = TranslationOptions.max_ratio,
    protocol: Annotated[
        str | None, Option(metavar="|".join(protocols.TRANSLATION), help="Tokenise and filter as that paper did.")
    ] = None,
    train_size: Annotated[
        int | None, Option(min=1, help="The pairs that --protocol europarl samples.", show_default="100000")
    ] = None,
    bleu_tokenizer: Annotated[
        str | None, Option(help="sacreBLEU's, for validation and evaluation.", show_default="by the references' script")
    ] = None,
    sentence_ends: Annotated[
        str | None, Option(metavar="CHARS", help="Split long lines after these.", show_default="every script's")
    ] = None,
    seed: Annotated[int, Option(help="For the samples of lines.")] = TranslationOptions.seed,
    lines: options.Lines = False,
    encoding: options.Encoding = TranslationOptions.encoding,
    as_json: options.Json = False,
) -> None:
    """Parallel text: learn subwords, filter the training pairs, and write what fairseq reads."""
    if vocab_from and vocab_size:
        raise UserError("--vocab-from fixes the vocabulary. Leave out --vocab-size.")
    if protocol:
        options.refuse_unused(
            context, ("max_length", "max_ratio", "subword_algorithm"), "a protocol, which has its own"
        )
    if not (train or train_pairs):
        raise UserError("There is no training text. Give --train SRC TGT, or --train-pairs FILE.")
    splits = _split_files("train", train, train_pairs)
    splits |= _split_files("valid", valid, valid_pairs)
    splits |= _split_files("test", test, test_pairs)
    splits |= {name: (source, target) for name, (source, target) in _named(split, splits, "NAME=SRC,TGT").items()}
    settings = TranslationOptions(
        vocab_size=vocab_size,
        subword_algorithm=subword_algorithm,
        subword_sample=subword_sample,
        max_length=max_length,
        max_ratio=max_ratio,
        encoding=encoding,
        seed=seed,
        protocol=protocol,
        train_size=train_size,
        valid_size=valid_size,
        test_size=test_size,
        hold_out=hold_out,
        source_column=source_column,
        target_column=target_column,
        bleu_tokenizer=bleu_tokenizer,
        sentence_ends=sentence_ends,
        lines=lines,
    )
    with terminal.status("Starting") as announce:
        manifest = preprocess_translation(splits, out, settings, (source_lang, target_lang), vocab_from, announce)
    print_data_summary(manifest, out, as_json)


@app.command(cls=usage.Command)
def lm(
    train: Annotated[Path, Option(help="Training text.")],
    out: Annotated[Path, Option(help="The new data folder.")],
    valid: Annotated[Path | None, Option(help="Validation text; needed unless some is split off.")] = None,
    test: Annotated[Path | None, Option(help="Test text.")] = None,
    valid_size: _ValidSize = None,
    test_size: _TestSize = None,
    hold_out: _HoldOut = "end",
    split: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="A further evaluation split. May be repeated.")
    ] = None,
    unit: Annotated[
        str | None,
        Option(
            metavar="|".join(UNITS),
            help="What a token is. Words end at spaces.",
            show_default="subword for raw prose, word for tokenised text, char if it lacks spaces",
        ),
    ] = None,
    lowercase: Annotated[
        bool, Option("--lowercase", help="Lower-case this text, and all that the model reads later.")
    ] = False,
    split_punctuation: Annotated[
        bool,
        Option("--split-punctuation", help="Make punctuation and endings such as n't words of their own, likewise."),
    ] = False,
    vocab_size: Annotated[
        int | None, Option(min=1, help="The most symbols to keep.", show_default="all; 8000 subwords")
    ] = None,
    min_count: Annotated[int, Option(min=1, help="Rarer words or characters become unknown.")] = LMOptions.min_count,
    vocab_from: Annotated[Path | None, Option(help="Reuse this model's or data folder's vocabulary.")] = None,
    subword_algorithm: _Algorithm = LMOptions.subword_algorithm,
    subword_sample: _Sample = LMOptions.subword_sample,
    max_length: Annotated[
        int | None, Option(min=1, help="Drop training lines with more tokens.", show_default="keep all")
    ] = None,
    protocol: Annotated[
        str | None, Option(metavar=protocols.DYER, help="Read parse trees, and class rare words by their spelling.")
    ] = None,
    seed: Annotated[int, Option(help="For the samples of lines.")] = LMOptions.seed,
    text_column: options.TextColumn = None,
    lines: options.Lines = False,
    encoding: options.Encoding = LMOptions.encoding,
    as_json: options.Json = False,
) -> None:
    """Text for a language model: build a vocabulary, and write what fairseq reads."""
    if vocab_from and (vocab_size or min_count > 1):
        raise UserError("--vocab-from fixes the vocabulary. Leave out --vocab-size and --min-count.")
    splits = {name: file for name, file in (("train", train), ("valid", valid), ("test", test)) if file}
    splits |= {name: file for name, (file,) in _named(split, splits, "NAME=FILE").items()}
    settings = LMOptions(
        unit=unit,
        vocab_size=vocab_size,
        min_count=min_count,
        subword_algorithm=subword_algorithm,
        subword_sample=subword_sample,
        max_length=max_length,
        encoding=encoding,
        seed=seed,
        protocol=protocol,
        valid_size=valid_size,
        test_size=test_size,
        hold_out=hold_out,
        text_column=text_column,
        lines=lines,
        lowercase=lowercase,
        split_punctuation=split_punctuation,
    )
    with terminal.status("Starting") as announce:
        manifest = preprocess_lm(splits, out, settings, vocab_from, announce)
    print_data_summary(manifest, out, as_json)


@app.command(cls=usage.Command)
def classification(
    context: typer.Context,
    train: Annotated[Path, Option(help="CSV, TSV, JSON lines, fastText lines, SST's trees, or a folder of classes.")],
    out: Annotated[Path, Option(help="The new data folder.")],
    valid: Annotated[Path | None, Option(help="Validation rows.", show_default="a tenth of --train")] = None,
    test: Annotated[Path | None, Option(help="Test rows.")] = None,
    split: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="A further evaluation split. May be repeated.")
    ] = None,
    valid_size: Annotated[float | None, Option(help="Take this many rows, or this share, from --train.")] = None,
    test_size: _TestSize = None,
    text_column: options.TextColumns = None,
    label_column: options.LabelColumn = None,
    labels_as_classes: Annotated[
        bool, Option("--labels-as-classes", help="Make a class of each score, or of each combination of labels.")
    ] = False,
    binary: Annotated[
        bool, Option("--binary", help="For trees: SST-2, negative or positive, with no neutral.")
    ] = False,
    tokenizer: Annotated[
        str | None, Option(metavar="|".join(TOKENIZERS), help="How text is cut.", show_default="by the text's script")
    ] = None,
    cased: Annotated[bool, Option("--cased", help="Keep upper case.")] = False,
    vocab_size: Annotated[int | None, Option(min=1, help="The most symbols to keep.", show_default="all")] = None,
    min_count: Annotated[
        int, Option(min=1, help="Rarer words with no vector become unknown.")
    ] = ClassificationOptions.min_count,
    vectors: Annotated[Path | None, Option(help="Pretrained word vectors, as GloVe or word2vec text.")] = None,
    vocab_from: Annotated[Path | None, Option(help="Reuse this classifier's vocabulary and labels.")] = None,
    seed: Annotated[int, Option(help="For the rows that are split off.")] = ClassificationOptions.seed,
    encoding: options.Encoding = ClassificationOptions.encoding,
    as_json: options.Json = False,
) -> None:
    """Labelled sentences or pairs: find the columns, build a vocabulary, and write what fairseq reads."""
    if vocab_from:
        fixed = ("tokenizer", "cased", "vocab_size", "min_count", "vectors")
        options.refuse_unused(context, fixed, "a vocabulary that --vocab-from fixes")
    files = {name: file for name, file in (("train", train), ("valid", valid), ("test", test)) if file}
    files |= {name: file for name, (file,) in _named(split, files, "NAME=FILE").items()}
    settings = ClassificationOptions(
        text_columns=text_column or (),
        label_column=label_column,
        labels_as_classes=labels_as_classes,
        binary=binary,
        valid_size=valid_size,
        test_size=test_size,
        tokenizer=tokenizer,
        cased=cased,
        vocab_size=vocab_size,
        min_count=min_count,
        encoding=encoding,
        seed=seed,
    )
    with terminal.status("Starting") as announce:
        manifest = preprocess_classification(files, out, settings, vectors, vocab_from, announce)
    print_data_summary(manifest, out, as_json)


@app.command(cls=usage.Command)
def cfl(
    context: typer.Context,
    task: Annotated[
        str,
        Argument(metavar="TASK|GRAMMAR_FILE", help=f"One of {', '.join(GRAMMARS)}, or a PCFG in NLTK's notation."),
    ],
    out: Annotated[Path, Option(help="The new data folder.")],
    train_size: Annotated[int, Option(min=1, help="Training strings.")] = CFLOptions.train_size,
    valid_size: Annotated[int, Option(min=1, help="Validation strings.")] = CFLOptions.valid_size,
    test_size: Annotated[int, Option(min=1, help="Test strings of each length.")] = CFLOptions.test_size,
    lengths: Annotated[
        _Span, Option(metavar="MIN MAX", help="In training and validation.", show_default="40 80, or to suit a file")
    ] = PAPER_LENGTHS,
    test_lengths: Annotated[
        _Span, Option(metavar="MIN MAX", help="In the test set.", show_default="40 100, or to suit a file")
    ] = PAPER_TEST_LENGTHS,
    seed: Annotated[int, Option(help="For training and validation; the test set is fixed.")] = CFLOptions.seed,
    encoding: options.Encoding = CFLOptions.encoding,
    as_json: options.Json = False,
) -> None:
    """A context-free task of the stack attention paper, or your own grammar: sample strings for a language model."""
    settings = CFLOptions(
        train_size=train_size,
        valid_size=valid_size,
        test_size=test_size,
        lengths=lengths if options.was_given(context, "lengths") else None,
        test_lengths=test_lengths if options.was_given(context, "test_lengths") else None,
        seed=seed,
        encoding=encoding,
    )
    with terminal.status("Starting") as announce:
        manifest = preprocess_cfl(task, out, settings, announce)
    print_data_summary(manifest, out, as_json)


@app.command(cls=usage.Command)
def reverse_copy(
    out: Annotated[Path, Option(help="The new data folder.")],
    length: Annotated[
        int, Option(min=1, help="Tokens in a line; the paper has 50 to 200.")
    ] = ReverseCopyOptions.length,
    vocab_size: Annotated[
        int, Option(min=1, help="Different tokens; the paper has 1000 or 10000.")
    ] = ReverseCopyOptions.vocab_size,
    train_size: Annotated[int, Option(min=1, help="Training lines.")] = ReverseCopyOptions.train_size,
    valid_size: Annotated[int, Option(min=1, help="Validation lines.")] = ReverseCopyOptions.valid_size,
    test_size: Annotated[int, Option(min=1, help="Test lines.")] = ReverseCopyOptions.test_size,
    seed: Annotated[int, Option(help="For training and validation; the test set is fixed.")] = ReverseCopyOptions.seed,
    as_json: options.Json = False,
) -> None:
    """The Mogrifier paper's memory test: random tokens, to be given back in reverse."""
    settings = ReverseCopyOptions(
        length=length,
        vocab_size=vocab_size,
        train_size=train_size,
        valid_size=valid_size,
        test_size=test_size,
        seed=seed,
    )
    with terminal.status("Sampling"):
        manifest = preprocess_reverse_copy(out, settings)
    print_data_summary(manifest, out, as_json)
