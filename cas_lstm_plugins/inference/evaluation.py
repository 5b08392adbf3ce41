"""The options of an evaluation that every task has, and what comes of one."""

import contextlib
import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TextIO

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import atomic_write
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.inference.metrics import Metrics
from cas_lstm_plugins.records import as_path
from cas_lstm_plugins.storage.data_folder import is_part_of_a_folder
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.in_memory import PathLike, Text, text_file
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.files.segments import TextLayout

logger = logging.getLogger(__name__)

# Metadata of an option's field. One that has neither is part of the key of a saved result.
OWN_TEXT = {"in_key": False, "own_text": True}  # it describes the caller's text, and is refused with a stored split
NOT_IN_KEY = {"in_key": False}  # it changes no figure, or it chooses the split, whose text is in the key

Names = str | int | Sequence[str | int]  # of columns, say: one, or several


def listed(names: Names | None) -> list[str]:
    """The values of an option that may be repeated."""
    return [
        str(name)
        for name in ([names] if isinstance(names, str) or not isinstance(names, Iterable) else names)
        if name is not None
    ]


@dataclass(frozen=True, eq=False)
class EvalOptions:
    """The options of `casctl evaluate`, under the same names. Each family adds its own in a subclass."""

    input: Text | None = field(default=None, metadata=OWN_TEXT)  # a path, lines or a table, in place of a split
    _: KW_ONLY
    split: str | None = field(default=None, metadata=NOT_IN_KEY)  # by default "test", or "valid" if there is none
    data: PathLike | None = field(default=None, metadata=NOT_IN_KEY)  # the data folder to take the split from
    text_column: Names | None = field(default=None, metadata=OWN_TEXT)
    lines: bool = field(default=False, metadata=OWN_TEXT)  # take every line as text, even in what looks like a table
    encoding: str = field(default="utf-8", metadata=NOT_IN_KEY)
    batch_size: int = field(default=Decoding.batch_size, metadata=NOT_IN_KEY)

    def __post_init__(self) -> None:
        Decoding(batch_size=self.batch_size)
        if self.input is None:
            for option in self.given():
                if option.metadata.get("own_text"):
                    raise UserError(
                        f"{flag_name(option.name)} is not for a stored split. Add --input, or leave it out."
                    )
        elif self.split or (self.data and not self.is_tuned):
            raise UserError("Give either a stored split (--split, --data) or your own text (--input), not both.")

    def given(self) -> Iterator["dataclasses.Field[object]"]:
        """The options that differ from their defaults."""
        for option in dataclasses.fields(self):
            value = getattr(self, option.name)
            if value is not None and (option.default is None or value != option.default):
                yield option

    def key(self) -> dict[str, object]:
        """All that can change the result on a stored split, as JSON values."""
        options = dataclasses.fields(self)
        return {option.name: getattr(self, option.name) for option in options if option.metadata.get("in_key", True)}

    def check(self, folders: Sequence[ModelFolder], precision: str) -> None:
        """Raise `UserError` for options that these models of the family cannot take."""

    @property
    def is_tuned(self) -> bool:
        """Whether settings are tuned on the text of `data`, so that `input` can go with that."""
        return False

    @functools.cached_property
    def source(self) -> Path | None:
        """`input`, as the readers of files take it."""
        return None if self.input is None else text_file(self.input, "input")

    @property
    def data_folder(self) -> Path | None:
        return None if self.data is None else as_path(self.data, "data")

    def text_layout(self) -> TextLayout:
        """Where `source` has its running text."""
        columns = listed(self.text_column)
        if len(columns) > 1:
            raise UserError("This model takes one --text-column. A translator's references are --reference-column.")
        return TextLayout(columns[0] if columns else None, plain=self.lines)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    metrics: Metrics
    outputs: list[str] = field(default_factory=list)  # what the model wrote, if its task is to write
    references: list[str] = field(default_factory=list)


def warn_if_partial(reasons: Sequence[str]) -> None:
    """`reasons` say why the text is not a whole corpus."""
    if reasons:
        logger.warning("partial data (%s). Do not compare with published figures.", "; ".join(reasons))


def _is_read_from(path: Path, source: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()) if source == STDIN else source.stat())
    except OSError:
        return False


@contextlib.contextmanager
def results_file(path: Path | None, *inputs: Path | None) -> Iterator[TextIO]:
    """Standard output, or a file that appears when it is complete."""
    if path is None or str(path) == "-":
        yield sys.stdout
        sys.stdout.flush()
        return
    if path.is_file() and any(source and _is_read_from(path, source) for source in inputs):
        raise UserError(f"{path} is both an input and the output. Choose another --output.")
    if path.is_file() and is_part_of_a_folder(path):
        raise UserError(f"{path} belongs to a data folder or a model. Choose another --output.")
    with atomic_write(path) as file:
        yield file
