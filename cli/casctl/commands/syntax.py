"""casctl syntax"""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cas_lstm_plugins.analysis.suites.pairs import PairColumns
from cas_lstm_plugins.analysis.suites.reading import all_items, read_suites
from cas_lstm_plugins.corpora.downloads.record import partial_reasons
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import LANGUAGE_MODELLING, Runtime
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.storage.manifest import FILE_NAME
from cas_lstm_plugins.text.vocabularies.units import WordForm
from casctl.commands import options, probing
from casctl.display import terminal


def _column(kind: str) -> object:
    return Option(metavar="NAME|NUMBER", help=f"A table's column of {kind} sentences.", show_default=f"'{kind}'")


def syntax(
    model: Annotated[Path, Argument(metavar="MODEL", help="A language model; with --save, a run or a sweep.")],
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Suites, or folders of them. Further models make an ensemble.")
    ],
    good_column: Annotated[str | None, _column("good")] = None,
    bad_column: Annotated[str | None, _column("bad")] = None,
    save: probing.Save = None,
    lowercase: probing.Lowercase = False,
    split_punctuation: probing.SplitPunctuation = False,
    ptb_form: probing.PTBForm = False,
    batch_size: options.BatchSize = Decoding.batch_size,
    length_limit: options.LengthLimit = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.ModelPrecision = "fp32",
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Test a language model on BLiMP, SyntaxGym, Marvin and Linzen, Zorro, or a table of good and bad sentences."""
    models = [model, *(path for path in paths if (path / FILE_NAME).is_file())]
    suites = [path for path in paths if path not in models[1:]]
    if not suites:
        raise UserError(f"{paths[-1]} is a folder of casctl's, not a suite. Name the suites after the model.")
    runtime = Runtime(device, length_limit, precision)
    form = WordForm(lowercase=lowercase, split_punctuation=split_punctuation, ptb=ptb_form)
    saving = probing.Saving(
        name=save or "", command="syntax", checkpoint=checkpoint, runtime=runtime, form=form, as_json=as_json
    )
    folders = saving.open_runs(models) if save else open_ensemble(models, checkpoint, LANGUAGE_MODELLING)
    by_file = read_suites(suites, encoding, PairColumns(good=good_column, bad=bad_column))
    items = all_items(by_file)
    partial = partial_reasons(by_file)
    if save:
        contents = "\n".join(sorted(repr(dataclasses.replace(item, place="")) for item in items))
        saving.save_each(
            folders, lambda model: model.score_suites(items, batch_size), contents=contents, partial=partial
        )
        return
    with terminal.status("Loading") as announce:
        metrics = probing.load(folders, runtime, form).score_suites(items, batch_size, announce)
    terminal.print_metrics(metrics, "", partial, as_json)
