"""What all loaded models share: where they come from, and the one way in which they are evaluated."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from cas_lstm_plugins.errors import unknown_choice
from cas_lstm_plugins.families.base import Family, Options, Runtime, options_for
from cas_lstm_plugins.inference.evaluation import EvalOptions, Evaluation, warn_if_partial
from cas_lstm_plugins.inference.metrics import Metrics
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.progress import Progress
from cas_lstm_plugins.storage.data_folder import reference
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.copies import warn_of_overlap

_Keywords = ParamSpec("_Keywords")
_Model = TypeVar("_Model", bound="LoadedModel")
_Metrics = TypeVar("_Metrics", bound=Metrics)


def _quietly(stage: str) -> None:
    pass


@dataclass(frozen=True)
class Origin:
    """The folders of one model or of an ensemble, with their family and the way in which they are to run."""

    family: Family
    folders: Sequence[ModelFolder]
    runtime: Runtime

    def measure(self, options: EvalOptions, announce: Announce = _quietly, loaded: object = None) -> Evaluation:
        """The model is loaded once the text has been read, unless it is `loaded` already."""
        options.check(self.folders, self.runtime.precision)
        return self.family.evaluate(
            self.folders, options, lambda: loaded or self.family.load(self.folders, self.runtime), announce
        )

    def evaluate(self, options: EvalOptions, announce: Announce = _quietly, loaded: object = None) -> Metrics:
        """`measure`, with warnings about the text. Both `casctl evaluate` and a loaded model's `evaluate` are this."""
        metrics = self.measure(options, announce, loaded).metrics
        self.warn_if_seen_in_training(options)
        warn_if_partial(self.partial_text(options.data_folder))
        return metrics

    def partial_text(self, data: Path | None) -> list[str]:
        """Why the text that the model was trained on, or the data that it is evaluated on, is not a whole corpus."""
        of_data = read_manifest(data, DataManifest).partial if data else []
        return list(dict.fromkeys([*self.folders[0].manifest.partial, *of_data]))

    def warn_if_seen_in_training(self, options: EvalOptions) -> None:
        """Repeats what preprocessing found, if the text is a split of the model's own data."""
        model = self.folders[0]
        data = options.data_folder
        if options.source:
            return
        if data and reference(data, read_manifest(data, DataManifest)).sha256 != model.manifest.data.sha256:
            return
        warn_of_overlap(model.manifest.overlap, self.family.find_split(model, options.split, data).name)


class LoadedModel:
    """The base of the objects from `cas_lstm_plugins.load`.

    They can be pickled, so they keep no lambda or open file. Once loaded, they need their folders only for the text of
    a stored split. A model that was put together in memory has no `origin`, and cannot be evaluated.
    """

    def __init__(self, origin: Origin | None) -> None:
        self._origin = origin

    @property
    def origin(self) -> Origin:
        assert self._origin, "This model was not loaded from a folder."
        return self._origin

    def _evaluate(self, options: EvalOptions, metrics_type: type[_Metrics]) -> _Metrics:
        with Progress(shown=True).live("Evaluating") as announce:
            metrics = self.origin.evaluate(options, announce, loaded=self)
        assert isinstance(metrics, metrics_type)
        return metrics


def with_keywords_of(
    options_type: Callable[_Keywords, Options],
) -> Callable[[Callable[[_Model, Options], _Metrics]], Callable[Concatenate[_Model, _Keywords], _Metrics]]:
    """Lets callers give a method the fields of its options as arguments, which editors and type checkers then know."""
    signature = inspect.signature(options_type)
    positional = [name for name, own in signature.parameters.items() if own.kind != own.KEYWORD_ONLY]

    def decorate(method: Callable[[_Model, Options], _Metrics]) -> Callable[Concatenate[_Model, _Keywords], _Metrics]:
        @functools.wraps(method)
        def call(self: _Model, /, *arguments: _Keywords.args, **keywords: _Keywords.kwargs) -> _Metrics:
            given = signature.bind(*arguments, **{name: keywords.pop(name) for name in positional if name in keywords})
            if unknown := keywords.keys() - signature.parameters.keys():
                raise unknown_choice("option of evaluate", min(unknown), signature.parameters)
            values = {name: value for name, value in (given.arguments | keywords).items() if value is not None}
            return method(self, options_for(self.origin.family, values))

        own = inspect.signature(method)
        parameters = [own.parameters["self"], *signature.parameters.values()]
        vars(call)["__signature__"] = own.replace(parameters=parameters)
        return call

    return decorate
