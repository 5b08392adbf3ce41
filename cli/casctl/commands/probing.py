"""What `score`, `syntax`, `parse` and `embed` share: loading a language model, and saving its results in runs."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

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


def _form_option(name: str, help: str) -> object:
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


@dataclass(frozen=True, kw_only=True)
class Saving:
    """What --save needs to know of the command."""

    name: str  # of the result
    command: str
    checkpoint: str
    runtime: Runtime
    form: WordForm
    as_json: bool

    def open_runs(self, paths: Sequence[Path]) -> list[ModelFolder]:
        """The language models among these runs and sweeps."""
        runs = [run for path in paths for run in runs_in(path, with_trials=True)]
        return [open_ensemble([run], self.checkpoint, LANGUAGE_MODELLING)[0] for run in runs]

    def save_each(
        self,
        runs: Sequence[ModelFolder],
        measure: Callable[["LanguageModel"], Metrics],
        *,
        contents: str,
        partial: Sequence[str],
        method: Mapping[str, object] | None = None,
    ) -> None:
        """Keep each run's result, and print them all.

        Args:
            runs: The models.
            measure: Gives one model's result.
            contents: What the models are tested on, as text. A result is kept until that changes.
            partial: Why that is not a whole corpus, if it is not.
            method: The command's options that change the result, besides the text form and the precision.
        """
        form = self.form
        of_form = {"lowercase": form.lowercase, "split_punctuation": form.split_punctuation, "ptb_form": form.ptb}
        measurement = evaluations.Measurement(
            measure=lambda run: Evaluation(metrics=measure(load([run], self.runtime, form))),
            text=hashlib.sha256(contents.encode()).hexdigest(),
            method={**of_form, **(method or {}), **self.runtime.precision_key()},
            partial=list(partial),
            command=self.command,
        )
        metrics_by_run = {}
        with terminal.status("Measuring") as announce:
            for run in runs:
                announce(f"Measuring {run.path}")
                saved = evaluations.keep(run, self.name, self.checkpoint, measurement)
                metrics_by_run[str(run.path)] = saved.evaluation(LANGUAGE_MODELLING).metrics
        terminal.print_by_run(metrics_by_run, self.as_json)
