"""casctl parse"""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Context, Option

from cas_lstm_plugins.corpora.downloads.record import partial_reasons
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import LANGUAGE_MODELLING, Runtime
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.records import json_text
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.reading import STDIN, name_of
from cas_lstm_plugins.text.files.segments import TextLayout
from cas_lstm_plugins.text.trees import read_trees
from cas_lstm_plugins.text.vocabularies.units import WordForm, read_lm_blocks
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


def _write_trees(blocks: Iterable[list[str]], file: TextIO, as_json: bool) -> None:
    for block in blocks:
        for tree in map(terminal.as_text, block):
            print(json_text({"tree": tree}) if as_json else tree, file=file)
        file.flush()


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
    runtime = Runtime(device, length_limit, precision)
    form = WordForm(lowercase=lowercase, split_punctuation=split_punctuation, ptb=ptb_form)

    def open_model() -> list[ModelFolder]:
        return _with_stacks(open_ensemble([model], checkpoint, LANGUAGE_MODELLING))

    def parser_of(loaded: "LanguageModel") -> "Parser":
        return loaded.parser(layer=layer, head=head, batch_size=batch_size)

    if gold is None:
        options.refuse_unused(context, {"save"}, "anything but --gold")
        with terminal.results(output, source) as file:
            folders = open_model()
            layout = TextLayout(text_column, lines)
            blocks = read_lm_blocks(source, folders[0].manifest.unit, encoding, layout=layout, compose=False)
            blocks = terminal.started(blocks, source)
            _write_trees(parser_of(probing.load(folders, runtime, form)).parse_blocks(blocks), file, as_json)
        return

    options.refuse_unused(context, ("source", "text_column", "lines"), "--gold, whose trees have the sentences")
    trees = list(read_trees(gold, encoding))
    if save:
        options.refuse_unused(context, {"output"}, "--save")
        saving = probing.Saving(
            name=save, command="parse", checkpoint=checkpoint, runtime=runtime, form=form, as_json=as_json
        )
        saving.save_each(
            _with_stacks(saving.open_runs([model])),
            lambda loaded: parser_of(loaded).against_gold(trees, name_of(gold))[0],
            contents=repr([(tree.words, tree.punctuation(), sorted(tree.spans)) for tree in trees]),
            partial=partial_reasons([gold]),
            method={"layer": layer, "head": head},
        )
        return
    with terminal.results(output, gold) if output else contextlib.nullcontext() as kept, terminal.status("Parsing"):
        metrics, predicted = parser_of(probing.load(open_model(), runtime, form)).against_gold(trees, name_of(gold))
        if kept:
            kept.writelines(f"{tree}\n" for tree in predicted)
    terminal.print_metrics(metrics, name_of(gold), partial_reasons([gold]), as_json)
