"""Which columns of a table hold the text and the label."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.labelled.labels import label_key
from cas_lstm_plugins.text.tables.names import ID_NAMES, LABEL_NAMES, TEXT_NAMES, TEXT_PAIR_NAMES, name_key
from cas_lstm_plugins.text.tables.table import Table

logger = logging.getLogger(__name__)

_NUMBERING = ("", "no", "row", "unnamed0", "indexlevel0", *ID_NAMES)


@dataclass(frozen=True)
class ColumnSpec:
    """What is known of a table beforehand. A column is given by its name, or by its number from 1.

    Attributes:
        texts: The text columns that the user named.
        label: The label column that the user named.
        needs_label: False for text to classify.
        sides: The number of texts in a row, if a model or another split fixes it.
        usual: The training file's text columns and then its label column, which are taken if this table has them.
        kept: Columns to pass through as they are.
    """

    texts: Sequence[str] = ()
    label: str | None = None
    needs_label: bool = True
    sides: int | None = None
    usual: Sequence[str] = ()
    kept: Sequence[str] = ()

    @property
    def names(self) -> list[str | None]:
        """Every column that is mentioned."""
        return [*self.texts, self.label, *self.usual, *self.kept]


def _named(table: Table, names: Sequence[str], among: Iterable[int]) -> list[int]:
    """Those of `among` that have one of `names`. If the first of the names is there, the others do not count."""
    keys = {column: name_key(table.header[column]) for column in among if table.header and names}
    first = [column for column, key in keys.items() if key == name_key(names[0])]
    return first or [column for column, key in keys.items() if key in names]


def _texts_by_name(table: Table, spec: ColumnSpec, among: Sequence[int]) -> list[int]:
    """The first of the training file's names, a usual pair of names and a usual name that finds a column for each."""
    choices = [[_named(table, [name], among) for name in spec.usual[:-1]]]
    choices += [[_named(table, [name], among) for name in pair] for pair in TEXT_PAIR_NAMES if spec.sides != 1]
    choices += [[_named(table, TEXT_NAMES, among)]]
    clear = (found for found in choices if found and all(len(columns) == 1 for columns in found))
    return [column for [column] in next(clear, [])]


def _check_choice(table: Table, spec: ColumnSpec, texts: Sequence[int], labels: Sequence[int]) -> None:
    if not texts or (spec.needs_label and len(labels) != 1):
        options = ["--text-column (twice for pairs)"] * (not texts)
        options += ["--label-column"] * (spec.needs_label and len(labels) != 1)
        unlabelled = " If the file has no labels, it cannot be a split: give it to `casctl classify`."
        raise UserError(
            f"{table.name}: it is not clear which columns to read. Give {' and '.join(options)}, by name or number: "
            f"{table.list_columns()}.{unlabelled if spec.needs_label and not labels else ''}"
        )
    if len(texts) > 2 or len(texts) != (spec.sides or len(texts)):
        needed = {1: "one text", 2: "two texts", None: "one or two texts"}[spec.sides]
        raise UserError(f"{table.name}: each row must give {needed}, not {len(texts)}. Choose with --text-column.")
    if set(labels) & set(texts):
        raise UserError(f"{table.name}: column {labels[0] + 1} cannot be both text and label. Change --label-column.")


def choose_columns(
    table: Table, spec: ColumnSpec, rows: Sequence[Sequence[str]]
) -> tuple[list[int], list[int], list[int]]:
    """The columns of the texts, of the label if it is needed, and to keep. The choice is logged.

    They are chosen by option, then by name, and last as the only ones that are left. A table with no header gives its
    `rows`: of two columns, the one whose values repeat is then the label.
    """
    texts = [table.find_column(column) for column in spec.texts]
    kept = [table.find_column(column) for column in spec.kept]
    counts = [Counter(label_key(cell.strip()) for cell in column) for column in zip(*rows, strict=True)]
    repeating = [column for column, count in enumerate(counts) if len(count) <= len(rows) / 2]
    others = [column for column in range(table.width) if column not in texts]
    labels = _named(table, spec.usual[-1:], others) or _named(table, LABEL_NAMES, others)
    if spec.label:
        labels = [table.find_column(spec.label)]
    elif table.width == 2 and len(repeating) == 1 and not texts and spec.sides != 2:
        labels = repeating

    numbering = [column for column, name in enumerate(table.header) if name_key(name) in _NUMBERING]
    free = [column for column in others if column not in (*labels, *numbering)]
    worded = [column for column in free if table.has_words(column)] or free  # numbers are never preferred to words
    empty = [column for column in free if not table.values(column)]
    texts = texts or _texts_by_name(table, spec, sorted({*worded, *empty}))
    left = [column for column in worded if column not in kept]
    if not texts and (len(labels) == 1 or not spec.needs_label) and len(left) == (spec.sides or 1):
        texts = left
    if texts and not labels and len(left := [column for column in free if column not in (*texts, *kept)]) == 1:
        labels = left

    labels = labels if spec.needs_label else []
    _check_choice(table, spec, texts, labels)
    top = table.sample[0].line if rows else None
    if any(column in repeating and counts[column][label_key(rows[0][column].strip())] == 1 for column in labels):
        raise UserError(
            f"{table.name}, line {top}: may be a header or an example. If it is a header, give the names in it as "
            "--text-column and --label-column; if not, add the header text,label in the columns' order."
        )
    if rows and not labels:
        logger.warning("%s has no known header, so line %d is a text. If not, use --text-column.", table.name, top)
    label = "".join(f" and the label is column {table.column_title(column)}" for column in labels)
    logger.info("%s: the text is column %s%s.", table.name, " with ".join(map(table.column_title, texts)), label)
    return texts, labels, kept
