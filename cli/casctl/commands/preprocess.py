"""casctl preprocess"""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from cas_lstm_plugins.api import Corpus, preprocess
from cas_lstm_plugins.corpora import protocols
from cas_lstm_plugins.corpora.grammars.pcfg import GRAMMARS
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.classification.preprocess import ClassificationOptions
from cas_lstm_plugins.families.lm.preprocess import LMOptions
from cas_lstm_plugins.families.lm.preprocess_cfl import PAPER_LENGTHS, PAPER_TEST_LENGTHS, CFLOptions
from cas_lstm_plugins.families.reverse_copy import ReverseCopyOptions
from cas_lstm_plugins.families.translation.preprocess import TranslationOptions
from cas_lstm_plugins.text import copies
from cas_lstm_plugins.text.vocabularies.subwords import DEFAULT_SIZE
from cas_lstm_plugins.text.vocabularies.tokenizers import TOKENIZERS
from cas_lstm_plugins.text.vocabularies.units import UNITS
from casctl.commands import options
from casctl.display import terminal, usage
from casctl.display.data_summary import print_data_summary

app = typer.Typer(cls=usage.Group, no_args_is_help=True, help="Turn raw text into a data folder for training.")

_SPLITS = ("train", "valid", "test")
_FOR_CORPORA = (*_SPLITS, *(f"{split}_pairs" for split in _SPLITS), "split", "tag", "weight")
_TYPED = "casctl.corpora"  # a key of the context's `meta`
_Text = TypeVar("_Text")
_Files = tuple[Path, Path]
_Span = tuple[int, int]
_Algorithm = Annotated[str, Option(metavar="bpe|unigram", help="How SentencePiece learns.")]
_Sample = Annotated[int, Option(min=1, help="Learn subwords from this many random lines.")]
_ValidSize = Annotated[float | None, Option(help="Take this many lines, or this share, from the training text.")]
_HoldOut = Annotated[
    str, Option(metavar="|".join(copies.HOLD_OUT_METHODS), help="Take them from its end, or as a sample by --seed.")
]
_TestSize = Annotated[float | None, Option(help="The same for a test set.")]


def _sides(text: str) -> Any:
    return Option(metavar="SRC TGT", help=text)


def _pair_file(text: str) -> Any:
    return Option(metavar="FILE", help=text)


def _side_column(side: str) -> Any:
    return Option(metavar="NAME|NUMBER", help=f"The {side}'s column in a table.", show_default="by its language")


def _named(entry: str, form: str) -> tuple[str, list[str]]:
    """The name and the files of a --split, which has the `form` NAME=FILE or NAME=SRC,TGT."""
    name, _, joined = entry.partition("=")
    files = joined.split(",", form.count(","))
    if not (name and all(files) and len(files) > form.count(",")):
        example = "news.de,news.en" if "," in form else "news.txt"
        raise UserError(f"--split {entry} is not of the form {form}, as in news={example}.")
    return name, files


def _further_splits(entries: Iterable[tuple[str, _Text]]) -> dict[str, _Text]:
    splits: dict[str, _Text] = {}
    for name, text in entries:
        if name in splits:
            raise UserError(f"There are two splits called '{name}'. Rename one.")
        splits[name] = text
    return splits


class _CorporaCommand(usage.Command):
    """A --tag or a --weight belongs to the files before it, so this keeps the options in the order of typing."""

    repeatable = _SPLITS

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        as_lists = copy.copy(self)  # typer has no annotation for a list of pairs, and itself keeps only the last
        as_lists.params = list(map(copy.copy, self.params))
        for parameter in as_lists.params:
            parameter.multiple = parameter.name in _FOR_CORPORA
        values, _, order = as_lists.make_parser(ctx).parse_args(list(args))
        for name in _SPLITS:
            if any(file.startswith("--") for files in values.get(name, ()) for file in files):
                raise UserError(
                    f"--{name} takes two files, the source and the target, with one sentence a line. "
                    f"For one file that holds both, use --{name}-pairs."
                )
        names = [parameter.name for parameter in order if parameter.name in _FOR_CORPORA]
        ctx.meta[_TYPED] = [(name, values[name].pop(0)) for name in names]
        return super().parse_args(ctx, args)


def _corpora(context: typer.Context) -> dict[str, Any]:
    """The keywords that give `preprocess` its parallel text."""
    typed: list[tuple[str, dict[str, Any]]] = []  # the option, and the fields of its `Corpus`
    for option, value in context.meta[_TYPED]:
        if option not in ("tag", "weight"):
            typed.append((option.removesuffix("_pairs"), {"text": value}))
        elif not typed:
            raise UserError(f"--{option} follows no files. Put it after its own, as in --train A B --{option} {value}.")
        elif option in typed[-1][1]:
            raise UserError(f"--{option} is given twice for one corpus. Put each just after its own files.")
        else:
            typed[-1][1][option] = int(value) if option == "weight" else value
    further = []
    for fields in (fields for option, fields in typed if option == "split"):
        name, files = _named(fields["text"], "NAME=SRC,TGT")
        fields["text"] = tuple(files)
        further.append((name, Corpus(**fields)))
    usual = {name: [Corpus(**fields) for option, fields in typed if option == name] for name in _SPLITS}
    return dict.fromkeys(_FOR_CORPORA) | usual | {"split": _further_splits(further)}


def _preprocess(name: str, context: typer.Context, /, **changes: Any) -> None:
    """Every option is the keyword of the same name."""
    keywords = context.params | changes
    as_json = keywords.pop("as_json")
    if "split" not in changes and keywords.get("split"):
        entries = (_named(entry, "NAME=FILE") for entry in keywords["split"])
        keywords["split"] = _further_splits((split, file) for split, [file] in entries)
    given: dict[str, Any] = {key: value for key, value in keywords.items() if value not in (None, (), [])}
    data = preprocess(name, **given, progress=terminal.err)
    print_data_summary(data.manifest, data.path, as_json)


@app.command(cls=_CorporaCommand)
def translation(
    context: typer.Context,
    out: Annotated[Path, Option(help="The new data folder.")],
    train: Annotated[_Files | None, _sides("Training text, one sentence a line. May be repeated.")] = None,
    valid: Annotated[_Files | None, _sides("Validation text, likewise; needed unless some is split off.")] = None,
    test: Annotated[_Files | None, _sides("Test text, likewise.")] = None,
    train_pairs: Annotated[list[Path] | None, _pair_file("Like --train, from TSV, CSV, JSON lines or TMX.")] = None,
    valid_pairs: Annotated[list[Path] | None, _pair_file("The same for --valid.")] = None,
    test_pairs: Annotated[list[Path] | None, _pair_file("The same for --test.")] = None,
    tag: Annotated[
        list[str] | None, Option(metavar="NAME", help="A token for each source of the files just before this.")
    ] = None,
    weight: Annotated[
        list[int] | None,
        Option(metavar="N", help="An epoch takes the files just before this N times.", show_default="1"),
    ] = None,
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
    _preprocess("translation", context, **_corpora(context))


@app.command(cls=usage.Command)
def lm(
    context: typer.Context,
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
    _preprocess("lm", context)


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
    _preprocess("classification", context)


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
    unsaid = [name for name in ("lengths", "test_lengths") if not options.was_given(context, name)]
    _preprocess("cfl", context, task=None, grammar=task, **dict.fromkeys(unsaid))


@app.command(cls=usage.Command)
def reverse_copy(
    context: typer.Context,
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
    _preprocess("reverse-copy", context)
