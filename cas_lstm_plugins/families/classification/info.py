"""What a classifier's folder holds besides the common parts."""

import dataclasses
from dataclasses import dataclass

from cas_lstm_plugins.corpora.labelled.columns import ColumnSpec
from cas_lstm_plugins.corpora.words import Tokenizer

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
