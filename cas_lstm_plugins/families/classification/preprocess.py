"""Labelled text to a data folder."""

import dataclasses
import functools
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cas_lstm_plugins.corpora.downloads.record import partial_reasons
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.classification.info import TASK, ClassificationInfo, VectorCoverage
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage import data_folder, data_writing
from cas_lstm_plugins.storage.manifest import DataManifest
from cas_lstm_plugins.text import copies
from cas_lstm_plugins.text.files.reading import name_of
from cas_lstm_plugins.text.labelled import stored
from cas_lstm_plugins.text.labelled.columns import ColumnSpec
from cas_lstm_plugins.text.labelled.examples import read_labelled
from cas_lstm_plugins.text.labelled.labels import (
    Example,
    check_classes,
    label_key,
    label_numbers,
    learn_labels,
    no_labels,
    warn_of_merged,
)
from cas_lstm_plugins.text.vocabularies.subwords import SPECIALS
from cas_lstm_plugins.text.vocabularies.symbols import Symbols, cut
from cas_lstm_plugins.text.vocabularies.tokenizers import Tokenizer, choose_tokenizer
from cas_lstm_plugins.text.vocabularies.vectors import read_vectors

logger = logging.getLogger(__name__)


_VALID_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class ClassificationOptions:
    text_columns: Sequence[str] = ()
    label_column: str | None = None
    labels_as_classes: bool = False  # even if they look like scores, or like lists of labels
    binary: bool = False  # for trees
    valid_size: float | None = None  # rows to take from the training file, or below 1 a share of them
    test_size: float | None = None
    tokenizer: str | None = None  # by default one that suits the training text
    cased: bool = False
    vocab_size: int | None = None
    min_count: int = 1
    encoding: str = "utf-8"
    seed: int = 1


@dataclass
class _Split:
    source: str
    examples: list[Example]
    dropped: dict[str, Any] = dataclasses.field(default_factory=dict)

    def drop(self, reason: str, faulty: Callable[[Example], bool]) -> None:
        if lines := [example.line for example in self.examples if faulty(example)]:
            self.dropped[reason] = {"lines": len(lines), "first_lines": sorted(set(lines))[:5]}
            self.examples = [example for example in self.examples if not faulty(example)]


def _with_mismatched(files: Mapping[str, Path]) -> Mapping[str, Path]:
    """MultiNLI's test labels are hidden, so it is reported on both of its dev sets."""
    valid = files.get("valid", Path())
    if "dev_matched" in valid.name and "mismatched" not in files:
        other = valid.with_name(valid.name.replace("dev_matched", "dev_mismatched"))
        if other.is_file() and other not in files.values():
            return {**files, "mismatched": other}
    return files


def _read(files: Mapping[str, Path], options: ClassificationOptions) -> tuple[dict[str, _Split], list[str]]:
    """The splits, and the names of the training file's columns."""
    wanted = ColumnSpec(options.text_columns, options.label_column)
    splits = {}
    for split in sorted(files, key=lambda split: split != "train"):
        name = name_of(files[split])
        examples, columns, *_ = read_labelled(files[split], wanted, options.encoding, options.binary)
        if not examples:
            raise UserError(f"{name} has no examples. Check the file.")
        if not options.binary and not any(example.label for example in examples):
            raise no_labels(name, "that cell is blank in every row")
        if split == "train":
            wanted = dataclasses.replace(wanted, sides=len(examples[0].texts), usual=columns)
            if options.binary and not any(example.parts for example in examples):
                raise UserError(f"--binary is for sentiment trees, and {name} has none. Leave it out.")
        splits[split] = _Split(name, examples)
    return splits, list(wanted.usual)


def _split_off(splits: dict[str, _Split], options: ClassificationOptions) -> None:
    """Draw the splits that have no file from the labelled training rows."""
    train = splits["train"]
    takes_default = options.valid_size is None and "valid" not in splits
    if not (takes_default or options.valid_size is not None or options.test_size is not None):
        return
    rows = {name: split.examples for name, split in splits.items()}
    rows["train"] = [example for example in train.examples if example.label]
    drawn = copies.hold_out(
        rows,
        texts=lambda example: example.texts,
        valid_size=_VALID_SHARE if takes_default else options.valid_size,
        test_size=options.test_size,
        method="random",
        seed=options.seed,
        label=lambda example: label_key(example.label),
    )
    splits |= {name: _Split(train.source, list(examples)) for name, examples in drawn.items() if name not in splits}
    train.examples = [*drawn["train"], *(example for example in train.examples if not example.label)]


def _filter(splits: dict[str, _Split], binary: bool) -> None:
    """Training takes every phrase of a tree, and no blank text. Other splits lose only what has no label."""
    train = splits["train"]
    train.examples += [Example(tree.line, (text,), label) for tree in train.examples for text, label in tree.parts]
    for split in splits.values():
        split.drop("neutral" if binary else "no_label", lambda example: not example.label)
    train.drop("no_text", lambda example: not all(map(str.strip, example.texts)))
    for name, split in splits.items():
        if not split.examples:
            raise UserError(
                f"{split.source} leaves no row with text and a label for '{name}'. Check the file and sizes."
            )


def _reused_vocabulary(source: Path) -> tuple[ClassificationInfo, Symbols]:
    manifest, vocabulary = data_folder.reused_vocabulary(source)
    if manifest.task != TASK or not isinstance(vocabulary, Symbols):
        raise UserError(f"{source} is not for classification. Give --vocab-from a classifier or its data.")
    return manifest.info(ClassificationInfo), vocabulary


def _write_split(
    writer: data_writing.DataWriter,
    name: str,
    split: _Split,
    prepared: Iterable[Sequence[str]],
    numbers: Sequence[int],
    label_count: int,
) -> None:
    """Write its prepared texts and its labels' `numbers`, and for an evaluation split the rows as they were."""
    folder = writer.folder
    stats = writer.write_split(name, prepared, stored.text_prefixes(folder, name, len(split.examples[0].texts)))
    np.save(stored.labels_path(folder, name), np.array(numbers, np.int32))
    if name != "train":
        records = (json.dumps({"texts": row.texts, "label": row.label}, ensure_ascii=False) for row in split.examples)
        data_writing.keep_lines(records, data_folder.text_path(folder, name, stored.TEXT_ENDING))
    writer.splits[name] = dataclasses.replace(
        stats,
        read=stats.kept + data_writing.count_dropped(split.dropped),
        dropped=split.dropped,
        labels=np.bincount(numbers, minlength=label_count).tolist(),
    )


def preprocess_classification(
    files: Mapping[str, Path],
    out: Path,
    options: ClassificationOptions = ClassificationOptions(),
    vectors: Path | None = None,
    vocab_from: Path | None = None,
    announce: Announce = lambda stage: None,
) -> DataManifest:
    """Make the data folder `out` from a file for each split. Held-out rows may come from the training file."""
    data_writing.check_splits(
        {name: [path] for name, path in files.items()} | {"vectors": [vectors] if vectors else []}
    )
    parent, vocabulary = _reused_vocabulary(vocab_from) if vocab_from else (None, None)
    tokenizer = None
    if parent:
        tokenizer = parent.make_tokenizer()
    elif options.tokenizer:
        tokenizer = Tokenizer(options.tokenizer, options.cased)
    with atomic_dir(out) as folder:
        announce("Reading")
        splits, columns = _read(_with_mismatched(files), options)
        train = splits["train"]
        if not (parent or options.labels_as_classes):
            check_classes(train.examples, train.source)
        _split_off(splits, options)
        _filter(splits, options.binary)
        labels = parent.labels if parent else learn_labels((row.label for row in train.examples), train.source)
        numbers = {name: label_numbers(split.examples, labels, split.source) for name, split in splits.items()}
        warn_of_merged(row.label for split in splits.values() for row in split.examples)

        announce("Cutting into words")
        if tokenizer is None:
            training_texts = (text for row in train.examples for text in row.texts)
            tokenizer = Tokenizer(choose_tokenizer(training_texts), options.cased)
        cut = functools.cache(tokenizer)  # premises, questions and phrases come again and again
        texts = {name: [tuple(map(cut, row.texts)) for row in split.examples] for name, split in splits.items()}
        lines = {name: [line for row in rows for line in row] for name, rows in texts.items()}
        vocabulary = vocabulary or Symbols.learn(lines["train"], tokenizer.unit, options.vocab_size, options.min_count)
        if len(vocabulary.pieces) == SPECIALS:
            raise UserError(f"No word of the training text occurs {options.min_count} times. Lower --min-count.")
        coverage = None
        if vectors:
            announce("Reading the vectors")
            vocabulary, coverage = add_vectors(
                vectors, folder, vocabulary, lines, tokenizer.cased, options.seed, options.encoding
            )
        elif vocab_from and (vocab_from / stored.VECTORS).exists():
            logger.warning(
                "The vectors of %s are not copied, but --init-from keeps those in its weights. To train afresh with "
                "vectors, give --vectors in place of --vocab-from.",
                vocab_from,
            )

        announce("Encoding")
        writer = data_writing.DataWriter(folder, vocabulary, running_text=False)
        for name, split in splits.items():
            _write_split(writer, name, split, texts[name], numbers[name], len(labels))
        info = ClassificationInfo(
            labels=labels,
            sides=len(train.examples[0].texts),
            columns=columns,
            tokenizer=tokenizer.name,
            cased=tokenizer.cased,
            tokenizer_rules=tokenizer.rules,
            vectors=coverage,
        )
        return writer.finish(
            task=TASK,
            unit=tokenizer.unit,
            info=info,
            partial=partial_reasons([*files.values(), vectors] if vectors else files.values()),
            settings=asdict(options) | {"tokenizer": tokenizer.name, "vocab_from": vocab_from and str(vocab_from)},
        )


def add_vectors(
    path: Path,
    folder: Path,
    vocabulary: Symbols,
    lines: Mapping[str, Sequence[str]],
    cased: bool,
    seed: int,
    encoding: str,
) -> tuple[Symbols, VectorCoverage]:
    """Write the embeddings to start from. Returns the vocabulary with every word of any split that has a vector added,
    and the coverage. A word with no vector gets a random one of the same scale.
    """
    counts = {
        split: Counter(word for line in split_lines for word in cut(line, vocabulary.unit))
        for split, split_lines in lines.items()
    }
    wanted = set().union(*counts.values()) - set(vocabulary.pieces[:SPECIALS])
    try:  # published vectors are in UTF-8, whatever the user's own files are in
        found = read_vectors(path, wanted, cased)
    except UserError:
        if encoding == "utf-8":
            raise
        found = read_vectors(path, wanted, cased, encoding)
    words = [*vocabulary.pieces[SPECIALS:], *sorted(found.keys() - set(vocabulary.pieces))]
    known = np.stack(list(found.values()))
    table = np.random.default_rng(abs(seed)).standard_normal((SPECIALS + len(words), known.shape[1]), np.float32)
    table *= known.std()
    table[:SPECIALS] = 0
    for number, word in enumerate(words, SPECIALS):
        if word in found:
            table[number] = found[word]
    np.save(folder / stored.VECTORS, table)
    percentages = {
        split: 100 * sum(word_counts[word] for word in found) / max(word_counts.total(), 1)
        for split, word_counts in counts.items()
    }
    coverage = VectorCoverage(
        width=known.shape[1], words=len(found), of_words=len(words), percent_of_tokens=percentages
    )
    return Symbols(vocabulary.unit, words), coverage
