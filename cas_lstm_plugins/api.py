"""`preprocess` and `train`, which the commands of those names call too.

Each keyword is the command's option, with underscores. None leaves it at its default.
"""

import dataclasses
import inspect
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.families import family_of
from cas_lstm_plugins.families.classification.preprocess import ClassificationOptions, preprocess_classification
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.families.lm.preprocess_cfl import CFLOptions, preprocess_cfl
from cas_lstm_plugins.families.reverse_copy import ReverseCopyOptions, preprocess_reverse_copy
from cas_lstm_plugins.families.translation.preprocess import TranslationOptions, preprocess_translation
from cas_lstm_plugins.families.translation.reading import Corpora, Corpus
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.progress import Progress
from cas_lstm_plugins.records import as_path, checked_options
from cas_lstm_plugins.storage.manifest import CorpusStats, DataManifest, SplitStats, read_manifest
from cas_lstm_plugins.text.copies import Overlap
from cas_lstm_plugins.text.files.in_memory import PathLike, Text, labelled_file, text_file
from cas_lstm_plugins.training import launch
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.layout import Machines
from cas_lstm_plugins.training.monitoring import TrainingProgress, warn_about_best
from cas_lstm_plugins.training.plan import Plan, plan_training
from cas_lstm_plugins.training.settings import check_given_once

__all__ = ["Corpus", "Preprocessed", "Trained", "TrainingInterrupted", "preprocess", "train"]

_Options = TypeVar("_Options")
_Given = dict[str, Any]  # the keywords that are not None, and not yet used
_LEAST = {  # the lowest value of a keyword
    **dict.fromkeys(("vocab_size", "min_count", "subword_sample", "max_length", "train_size"), 1),
    **dict.fromkeys(("max_updates", "max_epochs", "global_batch", "processes"), 1),
    **dict.fromkeys(("max_ratio", "patience", "node_rank"), 0),
}
_LARGEST_SEED = 2**31


@dataclass(frozen=True, kw_only=True)
class Preprocessed:
    """A new data folder. It can be given wherever its path can."""

    path: Path
    task: str
    unit: str  # what a token is
    vocab_size: int
    splits: dict[str, SplitStats]
    overlap: dict[str, Overlap] | None  # of each evaluation split with the training text
    corpora: dict[str, list[CorpusStats]] | None  # by split, if there are several, or tags or weights
    manifest: DataManifest = field(repr=False)  # all that --json prints

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, kw_only=True)
class Trained:
    """A run, as of its last checkpoint. It can be given wherever its path can."""

    path: Path
    updates: int = 0
    epochs: float = 0
    minutes: float = 0.0
    metric: str  # that picks the best checkpoint
    best: float | None = None  # on validation
    stopped_by: str | None = None  # the limit that it has reached
    command: str = field(repr=False)  # that of fairseq-train

    def __fspath__(self) -> str:
        return str(self.path)


class TrainingInterrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved. The same call resumes it."""

    def __init__(self, run: Trained, signal: int) -> None:
        super().__init__(run, signal)
        self.run = run
        self.signal = signal

    def __str__(self) -> str:
        return f"{self.run.path} has stopped at update {self.run.updates:,}."


def _given(function: Callable[..., object], values: Mapping[str, Any]) -> _Given:
    """The options that a call gave, from the function's `locals()`."""
    names = [name for name in inspect.signature(function).parameters if name != "unknown"]
    for name in values["unknown"]:
        if name in ("tag", "weight") and function is preprocess:
            raise UserError(f"A {name} belongs to one corpus. Give it as train=Corpus(text, {name}=...).")
        raise unknown_choice("keyword", name, names)
    given = {name: values[name] for name in names if values[name] is not None and name != "progress"}
    for name, least in _LEAST.items():
        if isinstance(given.get(name), int | float) and given[name] < least:
            raise UserError(f"{name} is {given[name]}, and must be at least {least}.")
    return given


def _options(options_type: type[_Options], given: _Given, task: str) -> _Options:
    """Takes all that is left of the keywords."""
    for name in given:
        if name not in inspect.signature(options_type).parameters:
            raise UserError(f"preprocess('{task}') has no {name}. Leave it out.")
    return checked_options(options_type, given)


def _refuse_changed(options: object, names: Sequence[str], situation: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(type(options), name):
            raise UserError(f"--{name.replace('_', '-')} is not for {situation}. Leave it out.")


def _path(given: _Given, name: str) -> Path | None:
    return as_path(given.pop(name), name) if name in given else None


def _splits(given: _Given, forms: str) -> dict[str, Any]:
    """The text of each split. `forms` says how to give some."""
    splits = {name: given.pop(name) for name in ("train", "valid", "test") if name in given}
    if "train" not in splits:
        raise UserError(f"There is no training text. Give {forms}.")
    further = given.pop("split", {})
    if not isinstance(further, Mapping):
        raise UserError("split names further evaluation text. Give a dict, as in split={'news': text}.")
    for name in splits.keys() & further.keys():
        raise UserError(f"There are two splits called '{name}'. Rename one.")
    return splits | dict(further)


def _translation(out: Path, given: _Given, announce: Announce) -> DataManifest:
    for name in ("train", "valid", "test"):
        if (pairs := given.pop(f"{name}_pairs", None)) is not None and given.setdefault(name, pairs) is not pairs:
            raise UserError(f"Give either {name} or {name}_pairs. For several corpora, give a list of Corpus objects.")
    splits = _splits(given, "--train SRC TGT, or --train-pairs FILE")
    vocab_from = _path(given, "vocab_from")
    languages = given.pop("source_lang", None), given.pop("target_lang", None)
    options = _options(TranslationOptions, given, "translation")
    if vocab_from and options.vocab_size:
        raise UserError("--vocab-from fixes the vocabulary. Leave out --vocab-size.")
    if options.protocol:
        _refuse_changed(options, ("subword_algorithm", "max_length", "max_ratio"), "a protocol, which has its own")
    return preprocess_translation(splits, out, options, languages, vocab_from, announce)


def _lm(out: Path, given: _Given, announce: Announce) -> DataManifest:
    splits = _splits(given, "--train")
    vocab_from = _path(given, "vocab_from")
    options = _options(LMOptions, given, "lm")
    if vocab_from and (options.vocab_size or options.min_count > 1):
        raise UserError("--vocab-from fixes the vocabulary. Leave out --vocab-size and --min-count.")
    files = {name: text_file(text, name) for name, text in splits.items()}
    return preprocess_lm(files, out, options, vocab_from, announce)


def _classification(out: Path, given: _Given, announce: Announce) -> DataManifest:
    splits = _splits(given, "--train")
    vectors, vocab_from = _path(given, "vectors"), _path(given, "vocab_from")
    given["text_columns"] = given.pop("text_column", ())
    options = _options(ClassificationOptions, given, "classification")
    if vocab_from:
        fixed = "a vocabulary that --vocab-from fixes"
        _refuse_changed(options, ("tokenizer", "cased", "vocab_size", "min_count"), fixed)
        if vectors:
            raise UserError(f"--vectors is not for {fixed}. Leave it out.")
    files = {name: labelled_file(text, name) for name, text in splits.items()}
    return preprocess_classification(files, out, options, vectors, vocab_from, announce)


def _cfl(out: Path, given: _Given, announce: Announce) -> DataManifest:
    grammar = _path(given, "grammar")
    if grammar is None:
        raise UserError("There is no grammar. Give a task's name or a file, as in grammar='dyck'.")
    return preprocess_cfl(str(grammar), out, _options(CFLOptions, given, "cfl"), announce)


def _reverse_copy(out: Path, given: _Given, announce: Announce) -> DataManifest:
    announce("Sampling")
    return preprocess_reverse_copy(out, _options(ReverseCopyOptions, given, "reverse-copy"))


_TASKS = {
    "translation": _translation,
    "lm": _lm,
    "classification": _classification,
    "cfl": _cfl,
    "reverse-copy": _reverse_copy,
}


def preprocess(
    task: str,
    *,
    out: PathLike,
    train: Corpora | None = None,
    valid: Corpora | None = None,
    test: Corpora | None = None,
    split: Mapping[str, Corpora] | None = None,
    valid_size: float | None = None,
    test_size: float | None = None,
    hold_out: str | None = None,
    vocab_size: int | None = None,
    vocab_from: PathLike | None = None,
    min_count: int | None = None,
    subword_algorithm: str | None = None,
    subword_sample: int | None = None,
    max_length: int | None = None,
    protocol: str | None = None,
    train_size: int | None = None,
    seed: int | None = None,
    text_column: str | int | Sequence[str | int] | None = None,
    lines: bool | None = None,
    encoding: str | None = None,
    # translation
    train_pairs: Text | None = None,
    valid_pairs: Text | None = None,
    test_pairs: Text | None = None,
    source_column: str | int | None = None,
    target_column: str | int | None = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
    max_ratio: float | None = None,
    bleu_tokenizer: str | None = None,
    sentence_ends: str | None = None,
    # lm
    unit: str | None = None,
    lowercase: bool | None = None,
    split_punctuation: bool | None = None,
    # classification
    label_column: str | int | None = None,
    labels_as_classes: bool | None = None,
    binary: bool | None = None,
    tokenizer: str | None = None,
    cased: bool | None = None,
    vectors: PathLike | None = None,
    # cfl and reverse-copy
    grammar: PathLike | None = None,
    lengths: tuple[int, int] | None = None,
    test_lengths: tuple[int, int] | None = None,
    length: int | None = None,
    progress: bool | Console = True,
    **unknown: object,
) -> Preprocessed:
    """Turn raw text into a data folder, as `casctl preprocess TASK` does. The other keywords are its options.

    Args:
        task: "translation", "lm", "classification", "cfl" or "reverse-copy".
        out: The new folder. It appears whole or not at all.
        train: A path, or the text itself. For "lm" that is lines. For "translation" it is `(sources, targets)`, a list
            of pairs, or a list of `Corpus` objects. For "classification" it is `(texts, labels)` or a list of
            `(text, label)`. Each also takes a data frame or a data set, whose columns are chosen as a file's are.
        valid: Likewise.
        test: Likewise.
        split: Further evaluation text, by name.
        grammar: For "cfl", a task's name or a grammar file.
        progress: Whether to show each stage in a terminal or a notebook, or the rich console to show it on.

    Raises:
        UserError: For bad text or options, and for a keyword that is misspelt or belongs to another task.

    Example:
        >>> cas_lstm_plugins.preprocess("lm", train=lines, valid_size=100, out="data").splits["valid"].kept
        100
    """
    given = _given(preprocess, locals())
    del given["task"], given["out"]
    make = _TASKS.get(str(task).replace("_", "-"))
    if make is None:
        raise unknown_choice("task", f"{task!s:.40}", _TASKS)
    path = as_path(out, "out")
    with Progress(progress).live("Starting") as announce:
        manifest = make(path, given, announce)
    family_of(manifest).warn_of_unknown_text(manifest)
    shown = (entry.name for entry in dataclasses.fields(Preprocessed) if entry.name not in ("path", "manifest"))
    return Preprocessed(path=path, manifest=manifest, **{name: getattr(manifest, name) for name in shown})


def _config(given: _Given) -> TrainConfig:
    words = given.pop("fairseq_flags", ())
    if isinstance(words, Mapping):
        raise UserError("fairseq_flags are words, as on a command line. Give ['--lr', '0.001'] or '--lr 0.001'.")
    given["fairseq_flags"] = shlex.split(words) if isinstance(words, str) else list(map(str, words))
    where = {entry.name: given.pop(entry.name) for entry in dataclasses.fields(Machines) if entry.name in given}
    config = checked_options(TrainConfig, given | {"machines": checked_options(Machines, where)})
    if not 0 <= (config.seed or 0) <= _LARGEST_SEED:
        raise UserError(f"seed is {config.seed}, and must be from 0 to {_LARGEST_SEED}.")
    check_given_once(config)
    return config


def _trained(plan: Plan, outcome: launch.Outcome | None) -> Trained:
    run = Trained(path=plan.config.out, metric=plan.args.best_checkpoint_metric, command=plan.command)
    if outcome is None or (saved := outcome.saved) is None:
        return run
    return dataclasses.replace(
        run,
        updates=saved.updates,
        epochs=saved.epochs,
        minutes=saved.minutes,
        best=saved.best,
        stopped_by=outcome.limit,
    )


def train(
    data: PathLike,
    *,
    arch: str,
    out: PathLike,
    fairseq_flags: str | Sequence[str | float] = (),
    seed: int | None = None,
    max_updates: int | None = None,
    max_epochs: int | None = None,
    max_minutes: float | None = None,
    patience: int | None = None,
    select_by: str | None = None,
    init_from: PathLike | None = None,
    global_batch: int | None = None,
    precision: str | None = None,
    processes: int | None = None,
    nnodes: int | None = None,
    node_rank: int | None = None,
    rdzv_endpoint: str | None = None,
    rdzv_id: str | None = None,
    dry_run: bool = False,
    progress: bool | Console = True,
    **unknown: object,
) -> Trained:
    """Train a model or resume a run, as `casctl train` does. The other keywords are its options.

    The training runs in a process of its own, so it holds no memory in yours afterwards.

    Args:
        data: A folder from `preprocess`.
        arch: An architecture from `casctl archs`.
        out: The run's folder. An existing run is resumed.
        fairseq_flags: What follows `--` in the command, as words or as one string.
        dry_run: Only check the options. The result has the `command` that would run.
        progress: Whether to show the progress and each validation, or the rich console to show them on.

    Raises:
        UserError: For bad options, a misspelt keyword, or a training that fails.
        KeyboardInterrupt: After an interrupt, once the run has saved.

    Example:
        >>> run = cas_lstm_plugins.train("data", arch="mogrifier_lm_small", out="run", max_minutes=5)
        >>> model = cas_lstm_plugins.load(run)
    """
    given = _given(train, locals())
    given.pop("dry_run", None)
    config = _config(given)
    display = Progress(progress)
    with display.live("Checking"):
        plan = plan_training(config)
    family_of(plan.manifest).warn_of_unknown_text(read_manifest(config.data, DataManifest))
    if dry_run:
        return _trained(plan, None)
    with display.live("Starting fairseq") as show:
        outcome = launch.train(plan, TrainingProgress(plan, display, show).on_event)
    if outcome.trained and outcome.saved:
        warn_about_best(plan)
    if not outcome.trained:
        display.note(f"Nothing to do: the run has reached {outcome.limit}. Change that to train further.")
    elif outcome.signal:
        display.note("Interrupted. Run the same command to resume.")
        raise TrainingInterrupted(_trained(plan, outcome), outcome.signal)
    elif outcome.limit:
        display.note(f"Stopped by {outcome.limit}.")
    return _trained(plan, outcome)
