"""The JSON file that says what a folder of ours is, as a dataclass for each kind of folder."""

import dataclasses
import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import atomic_write, check_contained
from cas_lstm_plugins.records import from_json, json_text, optional, to_json
from cas_lstm_plugins.text.copies import Overlap

FILE_NAME = "manifest.json"
FORMAT_VERSION = 1
CORPUS_WEIGHTS = "train.weights"  # in a data folder that has any: a line for each corpus, with its rows and its weight

_Manifest = TypeVar("_Manifest", bound="Manifest")
_Info = TypeVar("_Info")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a run takes over from its data, and an export from its run."""

    kind: ClassVar[str]
    description: ClassVar[str]  # for messages, as is the next
    made_by: ClassVar[str]

    task: str  # the name of a family
    vocabulary: str  # its fingerprint
    unit: str = "subword"  # what a token is
    text_form: str | None = None  # how raw text is normalised before it is cut into tokens
    partial: list[str] = field(default_factory=list)  # reasons why the text is not a whole corpus
    overlap: dict[str, Overlap] | None = optional()  # of each evaluation split with the training text
    details: dict[str, Any] = field(default_factory=dict)  # the family's keys; `info` gives them a type
    folder: Any = field(default=None, compare=False)  # where it was read from, for messages; not stored

    def info(self, info_type: type[_Info]) -> _Info:
        """The keys that belong to the task, as its family's dataclass."""
        try:
            return from_json(info_type, self.details)
        except TypeError:
            raise _damaged(self.folder, type(self)) from None

    def inherited(self) -> dict[str, Any]:
        """Keywords for the manifest of a folder that is made from this one."""
        return {entry.name: getattr(self, entry.name) for entry in dataclasses.fields(Manifest)}

    def to_json(self) -> dict[str, Any]:
        contents = to_json(self)
        del contents["folder"]
        details = contents.pop("details")
        return {"format_version": FORMAT_VERSION, "kind": self.kind} | contents | details


@dataclass(frozen=True, kw_only=True)
class SplitStats:
    """What preprocessing counted in one split. `tokens`, `unknown` and `longest` have an entry for each side."""

    read: int
    kept: int
    dropped: dict[str, dict[str, Any]]  # by reason: how many "lines", and the "first_lines" of them
    tokens: list[int]
    unknown: list[int]
    longest: list[int]
    byte_pieces: int | None = optional()  # tokens, on all sides, that spell a character which has no subword
    labels: list[int] | None = optional()  # rows of each label, where rows have one
    copies: int | None = optional()  # training rows that repeat an earlier one


@dataclass(frozen=True, kw_only=True)
class CorpusStats:
    """One corpus's part of a split."""

    files: str
    tag: str | None
    weight: int
    counts: SplitStats


@dataclass(frozen=True, kw_only=True)
class DataManifest(Manifest):
    kind = "data"
    description = "a data folder"
    made_by = "casctl preprocess"

    vocab_size: int
    settings: dict[str, Any]  # the options of preprocessing
    splits: dict[str, SplitStats]
    sha256: dict[str, str]  # of each file
    corpora: dict[str, list[CorpusStats]] | None = optional()  # by split, if there are several, or tags or weights


@dataclass(frozen=True, kw_only=True)
class DataReference:
    """How other folders remember their data: where that was, and a hash of all its contents."""

    path: str  # empty in an export
    sha256: str


@dataclass(frozen=True, kw_only=True)
class ModelManifest(Manifest):
    """What runs and exports have in common."""

    arch: str
    data: DataReference


@dataclass(frozen=True, kw_only=True)
class Start:
    """One time that a run was started or resumed."""

    time: str
    updates: int
    command: str
    versions: dict[str, str]
    hardware: str = "unknown hardware"


@dataclass(frozen=True, kw_only=True)
class RunManifest(ModelManifest):
    kind = "run"
    description = "a training run"
    made_by = "casctl train"

    flags: dict[str, list[str]]  # fairseq's, for an update on one device
    text_sha256: dict[str, str] = field(default_factory=dict)  # of its copies of the evaluation text
    init_from: str | None = None
    parameters: int = 0
    starts: list[Start] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ExportManifest(ModelManifest):
    kind = "model"
    description = "an exported model"
    made_by = "casctl export"

    model: dict[str, Any]  # the model's options
    updates: list[int]  # of the checkpoints that were averaged
    exported_by: str


@dataclass(frozen=True, kw_only=True)
class FinishedRun:
    """How one run of a sweep ended."""

    best: float | None  # on validation; None if the run diverged
    maximize: bool
    metric: str | None = optional()
    updates: int | None = optional()
    minutes: float | None = optional()


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What every model of a sweep gets alike, and a resumed sweep must keep."""

    arch: str
    max_updates: int | None
    max_epochs: int | None
    max_minutes: float | None
    patience: int | None
    select_by: str | None
    global_batch: int | None
    precision: str | None
    flags: list[str]
    search: list[str]
    trials: int
    search_seed: int
    trial_updates: int | None = optional()  # where trials end, if sooner than the seeds


@dataclass(frozen=True, kw_only=True)
class SweepManifest(Manifest):
    kind = "sweep"
    description = "a sweep"
    made_by = "casctl sweep"

    data: DataReference
    budget: Budget
    models: dict[str, list[str]]  # each one's flags
    seeds: int
    finished: dict[str, FinishedRun]
    command: str | None = optional()
    chosen: dict[str, list[str]] = field(default_factory=dict)  # the flags of each model's best trial
    preset_revision: int = 1


_TYPES = {kind.kind: kind for kind in (DataManifest, RunManifest, ExportManifest, SweepManifest)}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with atomic_write(folder / FILE_NAME) as file:
        file.write(json_text(manifest.to_json(), indent=2) + "\n")


def _choices(expected: type[Manifest] | tuple[type[Manifest], ...]) -> str:
    kinds = [kind for kind in _TYPES.values() if issubclass(kind, expected)]
    return " or ".join(f"{kind.description} from `{kind.made_by}`" for kind in kinds)


def _damaged(folder: Path, *expected: type[Manifest]) -> UserError:
    return UserError(f"{folder / FILE_NAME} is damaged or was written by another program. Give {_choices(expected)}.")


def _parse(contents: dict[str, Any], folder: Path) -> Manifest:
    if contents["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {contents['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade cas-lstm-plugins."
        )
    manifest_type = _TYPES[contents["kind"]]
    known = {"format_version", "kind", *(entry.name for entry in dataclasses.fields(manifest_type))}
    details = {key: value for key, value in contents.items() if key not in known}
    return from_json(manifest_type, contents | {"details": details, "folder": folder})


def _refuse_fairseq_data(folder: Path) -> None:
    """fairseq-preprocess keeps no subword model and no raw text, and our commands need both."""
    if not (any(folder.glob("dict*.txt")) and any(folder.glob("*.idx"))):
        return
    stock_task = "--task language_modeling" if (folder / "dict.txt").is_file() else "--task translation"
    raise UserError(
        f"{folder} has no {FILE_NAME}, and looks like fairseq's own binary data, from fairseq-preprocess. Train on it "
        f'with `fairseq-train {shlex.quote(str(folder))} --user-dir "$(casctl user-dir)" {stock_task} --arch ARCH` '
        "and your usual flags, or make a data folder from the raw text with `casctl preprocess`."
    )


def _check_contained(manifest: Manifest, folder: Path) -> None:
    """A folder may come from anyone, so nothing in it may name or link to a file elsewhere."""
    languages = manifest.details.get("languages", [])
    names = list(languages) if isinstance(languages, list) else [languages]
    subfolders = ["text", "evaluations", "tensorboard"]
    if isinstance(manifest, DataManifest):
        names += [*manifest.splits, *manifest.sha256]
    elif isinstance(manifest, RunManifest):
        names += manifest.text_sha256
    elif isinstance(manifest, SweepManifest):
        names += [*manifest.models, *manifest.finished]
        subfolders = list(manifest.models)
    check_contained(folder, names, subfolders)


def read_manifest(folder: Path, *expected: type[_Manifest]) -> _Manifest:
    """The manifest of a folder, which must be of one of the `expected` kinds."""
    path = folder / FILE_NAME
    if not folder.exists():
        raise UserError(f"{folder} does not exist. Give {_choices(expected)}.")
    if not path.is_file():
        _refuse_fairseq_data(folder)
        fault = f"has no {FILE_NAME}" if folder.is_dir() else "is a file, not a folder"
        raise UserError(f"{folder} {fault}. Give {_choices(expected)}.")
    try:
        manifest = _parse(json.loads(path.read_bytes()), folder)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, RecursionError):
        raise _damaged(folder, *expected) from None
    if not isinstance(manifest, expected):
        raise UserError(f"{folder} is {manifest.description}. Give {_choices(expected)}.")
    _check_contained(manifest, folder)
    return manifest
