"""What a task must provide, so that shared code can train, load, evaluate and inspect its models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from cas_lstm_plugins.architectures import Architecture, Settings, find_architecture
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.building import build_models
from cas_lstm_plugins.inference.evaluation import EvalConfig, EvalInput, Evaluation
from cas_lstm_plugins.inference.metrics import Metrics
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import splits
from cas_lstm_plugins.storage.manifest import DataManifest, Manifest, read_manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.segments import TextLayout, read_segments
from cas_lstm_plugins.text.vocabularies import units
from cas_lstm_plugins.text.vocabularies.subwords import EOS
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_if_many_unknown

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Runtime:
    """Where and how models run."""

    device: str = "auto"
    length_limit: int | None = None  # of a stack model, in place of the one that it was trained with
    precision: str = "fp32"

    def build(self, folders: Sequence[ModelFolder]) -> list[Any]:
        """The folders' torch models, whose type follows the task."""
        return build_models(folders, self.device, self.length_limit, self.precision)


class Family(ABC):
    """One task. A subclass sets the first four attributes and writes `evaluate`; the rest have defaults.

    The defaults suit a task whose examples are single lines of text. Each family also has a function that makes its
    data folder, which its `casctl preprocess` command calls. docs/internals/adding-a-task.md has an example.
    """

    name: ClassVar[str]  # as manifests and architectures give it
    title: ClassVar[str]  # as in "a model for language modelling"
    main_command: ClassVar[str]  # what to suggest to someone who gave its model to another command
    metrics_type: ClassVar[type[Metrics]]
    other_metrics: ClassVar[Mapping[str, type[Metrics]]] = {}  # what commands besides `evaluate` save, by command

    @property
    def models_title(self) -> str:
        return f"{self.title} models"

    # The manifest and the data folder.

    info_type: ClassVar[type | None] = None  # the dataclass of its keys in a manifest
    row_name: ClassVar[str] = "line"  # what one example is called

    def text_endings(self, manifest: Manifest) -> Sequence[str]:
        """The endings of the files that keep an evaluation split's text."""
        return ["txt"]

    def data_title(self, manifest: Manifest) -> str:
        """What a message calls text of this kind."""
        return self.title

    def reads(self, model: Manifest, data: DataManifest) -> bool:
        """Whether a model of this family can be evaluated on the text of that data folder."""
        return data.task == self.name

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

    selection_metrics: ClassVar[Mapping[str, Settings]] = {}  # what --select-by takes besides "loss", with its flags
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

    def check_training(self, args: Namespace, data: DataManifest) -> None:  # noqa: B027 (optional)
        """Raise `UserError` for settings that this task cannot train with."""

    def check_fine_tuning(self, parent: ModelFolder, data: DataManifest) -> None:  # noqa: B027 (optional)
        """Raise `UserError` if `parent`, which has the data's vocabulary, cannot go on to train on it."""

    def run_details(self, data: DataManifest, earlier: Sequence[Manifest], args: Namespace) -> dict[str, Any]:
        """The family's keys for a run's manifest. `earlier` are those of the run so far and of its parent."""
        return data.details

    def stock_run_details(self, manifest: Manifest, task_options: Mapping[str, Any]) -> dict[str, Any]:
        """The family's keys for a run that fairseq-train made alone, from its data's manifest and its task."""
        return manifest.details

    def training_notes(self, run: Manifest, args: Namespace) -> list[str]:
        """Sentences to print when training starts."""
        return []

    def training_warnings(self, data: DataManifest, split: str, selected_by: str, best: Mapping[str, Any]) -> list[str]:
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

    def export_details(self, folder: ModelFolder) -> dict[str, Any]:
        """The family's keys for an export's manifest. `folder` is the run, with the weights that are exported."""
        return folder.manifest.details

    def ensemble_key(self, manifest: Manifest) -> object:
        """What models must share, besides their vocabulary, to work together."""
        return None

    def load(self, folders: Sequence[ModelFolder], runtime: Runtime) -> Any:
        """The object that does the task; by default a list of the torch models."""
        return runtime.build(folders)

    def eval_options(self, folders: Sequence[ModelFolder], config: EvalConfig) -> set[str]:
        """The options of `casctl evaluate`, beyond the general ones, that mean something to these models."""
        return set()

    @abstractmethod
    def evaluate(self, folders: Sequence[ModelFolder], config: EvalConfig, announce: Announce) -> Evaluation:
        """Measure the models on `config.text`."""

    def is_outdated(self, manifest: Manifest, evaluation: Evaluation, method: Mapping[str, Any]) -> bool:
        """Whether an evaluation that an earlier release saved, with the options in `method`, must be made again."""
        return False

    def paired_test(self, metric: str, ours: Evaluation, theirs: Evaluation) -> dict[str, float] | None:
        """The "difference" of two systems and its "p" over the test examples, if the metric has such a test."""
        return None

    def find_split(self, folder: ModelFolder, text: EvalInput) -> splits.StoredSplit:
        """The stored split that `text` names."""
        if text.data is not None:
            data = read_manifest(text.data, DataManifest)
            if not self.reads(folder.manifest, data):
                theirs = self.data_title(data) if data.task == self.name else f"for the task '{data.task}'"
                raise UserError(
                    f"{text.data} is {theirs} but the model is {self.data_title(folder.manifest)}. Give matching data."
                )
        source = text.data or splits.text_folder(folder)
        return splits.choose_split(source, text.split, self.text_endings(folder.manifest))

    # Inspecting. Tokens here have no end-of-sentence.

    takes_targets: ClassVar[bool] = False  # whether the user may say what the decoder should write

    def read_lines(self, manifest: Manifest, path: Path, encoding: str, layout: TextLayout) -> Iterable[str]:
        """The raw lines of a user's file."""
        return read_segments(path, encoding, layout=layout)

    def line_preparer(self, manifest: Manifest) -> Callable[[str, int], str]:
        """A function from a raw line and its side, 0 for the source, to the text that the vocabulary encodes."""
        return lambda line, side: units.prepare(line, manifest.unit)

    def output_for(self, model: Any, source: list[int]) -> list[int] | None:
        """What an encoder-decoder model writes for `source`; None if the model has only one side."""
        return None

    def run_line(self, model: Any, source: list[int], target: list[int] | None) -> Tensor | None:
        """Run the model once, so that its layers can be recorded. Returns its attention [target, source], if any."""
        import torch

        if target is None:
            model(torch.tensor([[EOS, *source]]))
            return None
        encoded = model.encoder(torch.tensor([[*source, EOS]]))
        _, attention = model.decoder.attend(torch.tensor([[EOS, *target]]), encoded)
        return None if attention is None else attention[0]

    def line_views(self, folder: ModelFolder, model: Any, line: str) -> list[dict[str, Any]]:
        """Views of a whole line, which `casctl inspect` puts before those of the layers."""
        return []


def require_preset(args: Namespace, component: str) -> str:
    """The architecture's "task" or "criterion", where casctl works with no other."""
    expected = find_architecture(args.arch).preset[component]
    given = getattr(args, component)
    if given != expected:
        raise UserError(f"casctl trains {args.arch} with the {component} {expected}. Leave out --{component} {given}.")
    return given
