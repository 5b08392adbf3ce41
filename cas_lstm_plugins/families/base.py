"""What a task must provide, so that shared code can train, load, evaluate and inspect its models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from cas_lstm_plugins.architectures import Architecture, Settings, find_architecture
from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.building import build_models
from cas_lstm_plugins.inference.evaluation import EvalOptions, Evaluation
from cas_lstm_plugins.inference.metrics import METRICS, Metrics
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.records import checked_options
from cas_lstm_plugins.storage import splits
from cas_lstm_plugins.storage.manifest import DataManifest, Manifest, read_manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.reading import name_of
from cas_lstm_plugins.text.vocabularies import units
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_if_many_unknown

Options = TypeVar("Options", bound=EvalOptions)
Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class Runtime:
    """Where and how models run."""

    device: str = "auto"
    length_limit: int | None = None  # of a stack model, in place of the one that it was trained with
    precision: str = "fp32"

    def build(self, folders: Sequence[ModelFolder]) -> list[Any]:
        """The folders' torch models, whose type follows the task."""
        return build_models(folders, self.device, self.length_limit, self.precision)

    def key(self) -> dict[str, object]:
        """What can change a saved result."""
        return {"length_limit": self.length_limit} | self.precision_key()

    def precision_key(self) -> dict[str, object]:
        return {} if self.precision == Runtime.precision else {"precision": self.precision}


@dataclass(frozen=True, kw_only=True)
class EvalText:
    """The lines that a model of single lines is evaluated on."""

    lines: list[str]
    name: str  # what messages call it
    split: str | None = None  # these two are None for the caller's own text
    folder: Path | None = None


class Family(ABC, Generic[Options, Loaded]):
    """One task. A subclass sets the first five attributes and writes `load` and `evaluate`; the rest have defaults.

    The defaults suit a task whose examples are single lines of text. Each family also has a function that makes its
    data folder, which its `casctl preprocess` command calls. docs/internals/adding-a-task.md has an example.
    """

    name: ClassVar[str]  # as manifests and architectures give it
    title: ClassVar[str]  # as in "a model for language modelling"
    main_command: ClassVar[str]  # what to suggest to someone who gave its model to another command
    metrics_type: ClassVar[type[Metrics]]
    options_type: type[Options]  # its fields are the options that `evaluate` takes

    @property
    def models_title(self) -> str:
        return f"{self.title} models"

    # The manifest and the data folder.

    info_type: ClassVar[type | None] = None  # the dataclass of its keys in a manifest
    row_name: ClassVar[str] = "line"  # what one example is called

    def text_endings(self, manifest: Manifest) -> Sequence[str]:
        """The endings of the files that keep an evaluation split's text."""
        return ["txt"]

    def drop_reasons(self, data: DataManifest) -> Mapping[str, str]:
        """Words for each reason for which preprocessing leaves an example out."""
        return {"too_long": "over --max-length"}

    def data_notes(self, data: DataManifest) -> list[str]:
        """Sentences to print under the counts of a new data folder."""
        return []

    def data_contents(self, data: DataManifest) -> str:
        """What a new data folder holds, in a few words."""
        return f"a vocabulary of {data.vocab_size:,}"

    def unknown_text_remedy(self, manifest: Manifest) -> str:
        """What to do when much of a text is unknown to the vocabulary, as a sentence."""
        return "Check that it is in the language of the text that the vocabulary was learnt from, or learn a new one."

    def warn_of_unknown_text(self, data: DataManifest) -> None:
        """Warn of each split that the data folder's vocabulary covers badly."""
        for name, split in data.splits.items():
            unknown = sum(split.unknown) + (split.byte_pieces or 0)
            warn_if_many_unknown(f"the '{name}' split", unknown, sum(split.tokens), self.unknown_text_remedy(data))

    # Training. `args` are fairseq-train's parsed arguments.

    selection_metrics: ClassVar[Mapping[str, Settings]] = {}  # what --select-by takes besides "loss"; see `selecting`
    length_options: ClassVar[Sequence[str]] = ()  # for each side, an option that limits its length

    def trains(self, architecture: Architecture) -> bool:
        return architecture.task == self.name

    def data_flags(self, data: DataManifest) -> Settings:
        """Flags that fairseq needs to find its way in the data folder. They are not stored with the run."""
        return {}

    def model_defaults(self, data: DataManifest, architecture: Architecture) -> Settings:
        """Model options of a new run that follow from its data."""
        return {}

    def validation_metrics(self, args: Namespace) -> list[str]:
        """What validation reports, and so what can pick the best checkpoint."""
        has_nll = args.sentence_avg or hasattr(args, "label_smoothing")
        return ["loss", "ppl", "nll_loss"] if has_nll else ["loss", "ppl"]

    def check_training(self, args: Namespace, data: DataManifest) -> None:
        """Raise `UserError` for settings that this task cannot train with."""

    def check_fine_tuning(self, parent: ModelFolder, data: DataManifest) -> None:
        """Raise `UserError` if `parent`, which has the data's vocabulary, cannot go on to train on it."""

    def run_details(self, data: DataManifest, earlier: Sequence[Manifest], args: Namespace) -> dict[str, object]:
        """The family's keys for a run's manifest. `earlier` are those of the run so far and of its parent."""
        return data.details

    def stock_run_details(self, manifest: Manifest, task_options: Mapping[str, Any]) -> dict[str, object]:
        """The family's keys for a run that fairseq-train made alone, from its data's manifest and its task."""
        return manifest.details

    def training_notes(self, run: Manifest, args: Namespace) -> list[str]:
        """Sentences to print when training starts."""
        return []

    def training_warnings(
        self, data: DataManifest, split: str, selected_by: str, best: Mapping[str, float]
    ) -> list[str]:
        """What to tell the user when training ends. `best` has the best checkpoint's metrics on that split."""
        return []

    def loss_unit(self, manifest: Manifest, args: Namespace) -> str:
        """What the training loss is a mean over."""
        return "sentence" if args.sentence_avg else manifest.unit

    # Loading and evaluating. `folders` are one model, or an ensemble.

    has_python_api: ClassVar[bool] = False  # whether `cas_lstm_plugins.load` hands out the result of `load`

    def card_facts(self, manifest: Manifest) -> Mapping[str, str]:
        """What an export's model card says of the data, besides its sizes: a text for each heading, with no path."""
        return {}

    def export_details(self, folder: ModelFolder) -> dict[str, object]:
        """The family's keys for an export's manifest. `folder` is the run, with the weights that are exported."""
        return folder.manifest.details

    def ensemble_key(self, manifest: Manifest) -> object:
        """What models must share, besides their vocabulary, to work together."""
        return None

    @abstractmethod
    def load(self, folders: Sequence[ModelFolder], runtime: Runtime) -> Loaded:
        """The object that does the task."""

    @abstractmethod
    def evaluate(
        self, folders: Sequence[ModelFolder], options: Options, load: Callable[[], Loaded], announce: Announce
    ) -> Evaluation:
        """Measure the models. Call `load` once the text has been read, so that bad text is refused at once."""

    def is_outdated(self, manifest: Manifest, evaluation: Evaluation, method: Mapping[str, object]) -> bool:
        """Whether an evaluation that an earlier release saved, with the options in `method`, must be made again."""
        return False

    def find_split(self, folder: ModelFolder, name: str | None, data: Path | None) -> splits.StoredSplit:
        """A stored split, of the model's own text or of a data folder that has such text."""
        endings = self.text_endings(folder.manifest)
        if data is not None:
            manifest = read_manifest(data, DataManifest)
            if manifest.task != self.name:
                raise UserError(
                    f"{data} is for the task '{manifest.task}' but the model is for {self.title}. Give matching data."
                )
            theirs = self.text_endings(manifest)
            if sorted(theirs) != sorted(endings):
                raise UserError(
                    f"{data} is {'-'.join(theirs)} but the model is {'-'.join(endings)}. Give matching data."
                )
        return splits.choose_split(data or splits.text_folder(folder), name, endings)

    # Inspecting. Tokens here have no end-of-sentence.

    def line_preparer(self, manifest: Manifest) -> Callable[[str, int], str]:
        """A function from a raw line and its side, 0 for the source, to the text that the vocabulary encodes."""
        return lambda line, side: units.prepare(line, manifest.unit)

    def output_for(self, model: Any, source: list[int]) -> list[int] | None:
        """What an encoder-decoder model writes for `source`; None if the model has only one side."""
        return None


def require_preset(args: Namespace, component: str) -> str:
    """The architecture's "task" or "criterion", where casctl works with no other."""
    expected = find_architecture(args.arch).preset[component]
    given = getattr(args, component)
    if given != expected:
        raise UserError(f"casctl trains {args.arch} with the {component} {expected}. Leave out --{component} {given}.")
    return given


def selecting(metric: str) -> Settings:
    """The flags with which a metric picks the best checkpoint."""
    return {"best_checkpoint_metric": metric, "maximize_best_checkpoint_metric": METRICS[metric].higher_is_better}


def options_for(family: Family[Options, Loaded], given: Mapping[str, object]) -> Options:
    """A family's options of evaluation, from keywords. Those of another family are refused."""
    accepted = {option.name for option in fields(family.options_type)}
    for name in given:
        if name not in accepted:
            raise UserError(f"{flag_name(name)} is not for {family.models_title}. Leave it out.")
    return checked_options(family.options_type, given)


def read_eval_text(family: Family[Options, Loaded], model: ModelFolder, options: Options) -> EvalText:
    if options.source:
        lines = units.read_lm_lines(options.source, model.manifest.unit, options.encoding, layout=options.text_layout())
        text = EvalText(lines=list(lines), name=name_of(options.source))
    else:
        split = family.find_split(model, options.split, options.data_folder)
        text = EvalText(lines=split.lines(), name=f"The '{split.name}' split", split=split.name, folder=split.folder)
    if not text.lines:
        raise UserError(f"{text.name} is empty. Give one sentence on each line.")
    return text
