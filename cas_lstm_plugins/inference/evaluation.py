"""What to evaluate a model on, how, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.decoding import Decoding
from cas_lstm_plugins.inference.metrics import Metrics
from cas_lstm_plugins.inference.stream_options import StreamOptions
from cas_lstm_plugins.text.files.segments import TextLayout
from cas_lstm_plugins.text.labelled.columns import ColumnSpec


@dataclass(frozen=True, kw_only=True)
class EvalInput:
    """The text: a stored split, or the user's files in its place."""

    split: str | None = None  # by default "test", or "valid" if there is none
    data: Path | None = None  # the data folder to take it from; by default the model's
    source: Path | None = None
    references: Sequence[Path] = ()
    encoding: str = "utf-8"
    columns: ColumnSpec = field(default_factory=ColumnSpec)
    reference_columns: Sequence[str] = ()
    lines: bool = False  # whether every line is text, even in what looks like a table

    def text_layout(self) -> TextLayout:
        """Where the files have their running text."""
        if len(self.columns.texts) > 1:
            raise UserError("This model takes one --text-column. A translator's references are --reference-column.")
        column = self.columns.texts[0] if self.columns.texts else None
        return TextLayout(column, plain=self.lines)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """The options of `casctl evaluate`. A family reads those that `Family.eval_options` names, and the general ones."""

    text: EvalInput = field(default_factory=EvalInput)
    device: str = "auto"
    length_limit: int | None = None
    decoding: Decoding = field(default_factory=Decoding)
    streaming: StreamOptions = field(default_factory=StreamOptions)
    tokenize: str | None = None  # sacreBLEU's tokeniser
    lowercase: bool = False
    markers: Sequence[str] = ()  # words after which the rest of a line is measured


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    metrics: Metrics
    outputs: list[str] = field(default_factory=list)  # what the model wrote, if its task is to write
    references: list[str] = field(default_factory=list)
