"""What a classifier's folder holds besides the common parts: its keys of the manifest, and its labelled rows."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

from cas_lstm_plugins.storage.splits import StoredSplit
from cas_lstm_plugins.text.labelled.columns import ColumnSpec
from cas_lstm_plugins.text.labelled.labels import Example, label_numbers
from cas_lstm_plugins.text.vocabularies.tokenizers import Tokenizer

TASK = "classification"


@dataclass(frozen=True, kw_only=True)
class VectorCoverage:
    """How much of the text has pretrained vectors."""

    width: int
    words: int  # that have one
    of_words: int
    percent_of_tokens: dict[str, float]  # by split


@dataclass(frozen=True, kw_only=True)
class ClassificationInfo:
    labels: list[str]
    sides: int  # texts in a row: 1, or 2 for pairs
    columns: list[str]  # of the training table: the texts', then the label's
    tokenizer: str
    cased: bool
    tokenizer_rules: int = 1  # see `Tokenizer.rules`
    vectors: VectorCoverage | None = None

    def make_tokenizer(self) -> Tokenizer:
        return Tokenizer(self.tokenizer, self.cased, self.tokenizer_rules)

    def with_known_columns(self, wanted: ColumnSpec) -> ColumnSpec:
        """The columns that the user asked for, with what the model knows of its training table."""
        return dataclasses.replace(wanted, sides=self.sides, usual=self.columns)


@dataclass(frozen=True, kw_only=True)
class LabelledRows:
    split: str | None
    rows: list[Sequence[str]]
    true_labels: list[str]  # spelt as the model spells them


def labelled_rows(examples: list[Example], labels: list[str], split: str | None, name: str) -> LabelledRows:
    numbers = label_numbers(examples, labels, name)
    rows: list[Sequence[str]] = [example.texts for example in examples]
    return LabelledRows(split=split, rows=rows, true_labels=[labels[number] for number in numbers])


def read_split(split: StoredSplit, info: ClassificationInfo) -> LabelledRows:
    records = map(json.loads, split.lines())
    examples = [Example(n, tuple(record["texts"]), record["label"]) for n, record in enumerate(records, 1)]
    return labelled_rows(examples, info.labels, split.name, f"The '{split.name}' split")
