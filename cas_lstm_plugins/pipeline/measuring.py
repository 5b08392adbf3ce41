"""Evaluating any model, in the way that suits its task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cas_lstm_plugins.corpora.labelled.columns import Wanted
from cas_lstm_plugins.pipeline import evaluation
from cas_lstm_plugins.pipeline.classifier_evaluation import evaluate_classifier
from cas_lstm_plugins.pipeline.model_folder import ModelFolder
from cas_lstm_plugins.pipeline.stream_options import StreamOptions


@dataclass(frozen=True)
class Method:
    request: evaluation.Request = field(default_factory=evaluation.Request)
    streaming: StreamOptions = field(default_factory=StreamOptions)
    tokenize: str | None = None
    lowercase: bool = False
    columns: Wanted = field(default_factory=Wanted)

    def streams(self, folders: Sequence[ModelFolder]) -> bool:
        return evaluation.reads_streams(folders) and not self.streaming.each_line


def measure(
    folders: Sequence[ModelFolder], method: Method, announce: Callable[[str], None]
) -> tuple[evaluation.Figures, list[str]]:
    """The figures of a model or an ensemble, and its translations if it makes any."""
    task, request = folders[0].manifest["task"], method.request
    if task == "translation":
        return evaluation.evaluate_translation(folders, request, method.tokenize, method.lowercase)
    if task == "classification":
        return evaluate_classifier(folders, request, method.columns), []
    if task == "reverse-copy":
        return evaluation.evaluate_reverse_copy(folders, request), []
    if method.streams(folders):
        return evaluation.evaluate_stream(folders, request, method.streaming, announce), []
    return evaluation.evaluate_lines(folders, request), []
