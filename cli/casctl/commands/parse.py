"""casctl parse"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Context, Option

from cas_lstm_plugins.corpora.downloads.record import partial_reasons
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import LANGUAGE_MODELLING
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.records import json_text
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.reading import STDIN, name_of
from cas_lstm_plugins.text.files.segments import TextLayout
from cas_lstm_plugins.text.trees import ParseTree, read_trees
from cas_lstm_plugins.text.vocabularies.units import read_lm_blocks
from casctl.commands import options, probing
from casctl.display import terminal

if TYPE_CHECKING:
    from cas_lstm_plugins.analysis.parsing import Parser
    from cas_lstm_plugins.families.lm.language_model import LanguageModel


def _with_stacks(folders: Sequence[ModelFolder]) -> list[ModelFolder]:
    """A sweep usually has a baseline too."""
    kept = [folder for folder in folders if folder.config.get("stack", "none") != "none"]
    if not kept:
        raise UserError(f"{folders[0].path} has no stack. Train a stack_transformer_lm or a stack_rnn_lm with one.")
    if len(kept) < len(folders):
        terminal.note(f"{len(folders) - len(kept)} of the {len(folders)} runs have no stack, and are left out.")
    return kept


def _parser(context: Context, model: "LanguageModel") -> "Parser":
    given = context.params
    return model.parser(layer=given["layer"], head=given["head"], batch_size=given["batch_size"])


def _open(context: Context, path: Path) -> list[ModelFolder]:
    return _with_stacks(open_ensemble([path], context.params["checkpoint"], LANGUAGE_MODELLING))


def _write_trees(context: Context, path: Path, source: Path, file: TextIO) -> None:
    given = context.params
    folders = _open(context, path)
    layout = TextLayout(given["text_column"], given["lines"])
    blocks = read_lm_blocks(source, folders[0].manifest.unit, given["encoding"], layout=layout, compose=False)
    blocks = terminal.started(blocks, source)
    for block in _parser(context, probing.load_language_model(context, folders)).parse_blocks(blocks):
        for tree in map(terminal.as_text, block):
            print(json_text({"tree": tree}) if given["as_json"] else tree, file=file)
        file.flush()


def _print_f1(context: Context, path: Path, trees: Sequence[ParseTree], gold: Path, output: Path | None) -> None:
    with terminal.results(output, gold) if output else contextlib.nullcontext() as file, terminal.status("Parsing"):
        model = probing.load_language_model(context, _open(context, path))
        metrics, predicted = _parser(context, model).against_gold(trees, name_of(gold))
        if file:
            file.writelines(f"{tree}\n" for tree in predicted)
    terminal.print_metrics(metrics, name_of(gold), partial_reasons([gold]), context.params["as_json"])


def _save_f1(context: Context, path: Path, trees: Sequence[ParseTree], gold: Path) -> None:
    probing.save_each(
        context,
        _with_stacks(probing.open_runs(context, [path])),
        lambda model: _parser(context, model).against_gold(trees, name_of(gold))[0],
        contents=repr([(tree.words, tree.punctuation(), sorted(tree.spans)) for tree in trees]),
        partial=partial_reasons([gold]),
        method_options=("layer", "head"),
    )


def parse(
    context: Context,
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A language model with a stack; with --save, a run or a sweep.")
    ],
    source: Annotated[
        Path, Option("--input", "-i", help="Sentences, one a line.", show_default="standard input")
    ] = STDIN,
    gold: Annotated[
        Path | None, Option(help="Parse the sentences of these Penn Treebank trees, and print the F1 against them.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the trees here; with --gold too.")] = None,
    layer: Annotated[int | None, Option(help="Read this layer's stack.", show_default="the first that has one")] = None,
    head: Annotated[int, Option(min=1, help="Which of that layer's stacks.")] = 1,
    save: probing.Save = None,
    lowercase: probing.Lowercase = False,
    split_punctuation: probing.SplitPunctuation = False,
    ptb_form: probing.PTBForm = False,
    batch_size: options.BatchSize = Decoding.batch_size,
    length_limit: options.LengthLimit = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.ModelPrecision = "fp32",
    text_column: options.TextColumn = None,
    lines: options.Lines = False,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Write a bracketed tree for each line, from what the model's stack does. With --gold, measure such trees."""
    if gold is None:
        options.refuse_unused(context, {"save"}, "anything but --gold")
        with terminal.results(output, source) as file:
            _write_trees(context, model, source, file)
        return
    options.refuse_unused(context, ("source", "text_column", "lines"), "--gold, whose trees have the sentences")
    trees = list(read_trees(gold, encoding))
    if save:
        options.refuse_unused(context, {"output"}, "--save")
        _save_f1(context, model, trees, gold)
    else:
        _print_f1(context, model, trees, gold, output)
