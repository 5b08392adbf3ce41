"""What `score`, `syntax`, `parse` and `embed` share: loading a language model, and saving its results in runs."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from cas_lstm_plugins.experiments import evaluations
from cas_lstm_plugins.families import LANGUAGE_MODELLING, Runtime
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.inference.evaluation import Evaluation
from cas_lstm_plugins.inference.metrics import Metrics
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.storage.sweep_folder import runs_in
from cas_lstm_plugins.text.vocabularies.units import WordForm
from casctl.display import terminal

if TYPE_CHECKING:
    from cas_lstm_plugins.families.lm.language_model import LanguageModel

FORM_OPTIONS = ("lowercase", "split_punctuation", "ptb_form")


def _form_option(name: str, help: str) -> Any:
    return Option(name, help=help, rich_help_panel="For a language model whose training text came in such a form")


Lowercase = Annotated[bool, _form_option("--lowercase", "Lower-case the text first.")]
SplitPunctuation = Annotated[
    bool, _form_option("--split-punctuation", "Make punctuation and endings such as n't words of their own.")
]
PTBForm = Annotated[
    bool, _form_option("--ptb-form", "Both, with N for numbers and no punctuation, as in Mikolov's Penn Treebank.")
]
Save = Annotated[
    str | None,
    Option(metavar="NAME", help="Measure each run, or a sweep's runs, on its own; keep that for compare and report."),
]


def load(folders: Sequence[ModelFolder], runtime: Runtime, form: WordForm) -> "LanguageModel":
    """A language model that first brings raw text into that form."""
    model = LANGUAGE_MODELLING.load(folders, runtime)
    return model.with_text_form(lowercase=form.lowercase, split_punctuation=form.split_punctuation, ptb=form.ptb)


def load_language_model(context: Context, folders: Sequence[ModelFolder]) -> "LanguageModel":
    given = context.params
    runtime = Runtime(given["device"], given["length_limit"], given.get("precision", "fp32"))
    form = WordForm(lowercase=given["lowercase"], split_punctuation=given["split_punctuation"], ptb=given["ptb_form"])
    return load(folders, runtime, form)


def open_runs(context: Context, paths: Sequence[Path]) -> list[ModelFolder]:
    """The language models among these runs and sweeps."""
    runs = [run for path in paths for run in runs_in(path, with_trials=True)]
    return [open_ensemble([run], context.params["checkpoint"], LANGUAGE_MODELLING)[0] for run in runs]


def save_each(
    context: Context,
    runs: Sequence[ModelFolder],
    measure: Callable[["LanguageModel"], Metrics],
    *,
    contents: str,
    partial: Sequence[str],
    method_options: Sequence[str] = (),
) -> None:
    """Keep each run's result under the name that --save gave, and print them all.

    Args:
        context: The command's.
        runs: The models.
        measure: Gives one model's result.
        contents: What the models are tested on, as text. A result is kept until that changes.
        partial: Why that is not a whole corpus, if it is not.
        method_options: The command's options that change the result, besides those of the text form.
    """
    given = context.params
    measurement = evaluations.Measurement(
        measure=lambda run: Evaluation(metrics=measure(load_language_model(context, [run]))),
        text=hashlib.sha256(contents.encode()).hexdigest(),
        method={name: given[name] for name in (*FORM_OPTIONS, *method_options)},
        partial=list(partial),
        command=context.command.name,
    )
    metrics_by_run = {}
    with terminal.status("Measuring") as announce:
        for run in runs:
            announce(f"Measuring {run.path}")
            saved = evaluations.keep(run, given["save"], given["checkpoint"], measurement)
            metrics_by_run[str(run.path)] = saved.evaluation(LANGUAGE_MODELLING).metrics
    terminal.print_by_run(metrics_by_run, given["as_json"])
