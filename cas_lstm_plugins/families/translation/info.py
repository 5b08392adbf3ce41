"""What a translation folder holds besides the common parts: its languages, its lengths, and its files' names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.corpora.protocols import Pair
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.translation.habits import Habits, learn_habits
from cas_lstm_plugins.records import optional
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.storage.manifest import Manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.reading import read_lines
from cas_lstm_plugins.text.vocabularies.subwords import tidy
from cas_lstm_plugins.text.vocabularies.text_forms import TextForm, text_form

TASK = "translation"


@dataclass(frozen=True, kw_only=True)
class TranslationInfo:
    languages: list[str]  # the source, then the target
    max_length: int  # subwords, above which a training pair was dropped
    longest_source: int  # subwords, in training
    bleu_tokenizer: str | None = None  # sacreBLEU's; older folders have none
    sentence_ends: str | None = None  # the characters that end a sentence; by default every script's
    habits: Habits | None = optional()  # of the source text; older folders have none, and nor do a protocol's


def text_form_of(manifest: Manifest) -> TextForm:
    return text_form(manifest.text_form, manifest.info(TranslationInfo).languages)


def binary_prefixes(folder: Path, split: str, languages: Sequence[str]) -> list[Path]:
    """For each side, the path of its `.bin` and `.idx` files less that ending."""
    return [folder / f"{split}.{'-'.join(languages)}.{language}" for language in languages]


def stored_pairs(folder: Path, split: str, languages: Sequence[str]) -> list[Pair]:
    """The untouched text of an evaluation split."""
    sources, targets = (
        list(read_lines(path, compose=False)) for path in data_folder.text_paths(folder, split, languages)
    )
    if len(sources) != len(targets):
        raise UserError(
            f"The two sides of '{split}' in {folder / data_folder.TEXT} have been changed. Preprocess the text again."
        )
    return list(zip(sources, targets, strict=True))


def habits_of(model: ModelFolder) -> Habits | None:
    """Those that the model has stored. Failing that, its validation text is the best sample of its training text."""
    info = model.manifest.info(TranslationInfo)
    paths = data_folder.text_paths(model.vocabulary_folder, "valid", info.languages)
    if info.habits or model.manifest.text_form or not all(map(Path.is_file, paths)):
        return info.habits
    pairs = [(tidy(source), tidy(target)) for source, target in zip(*map(read_lines, paths), strict=False)]
    return learn_habits(pairs, len(pairs), info.languages[0], info.sentence_ends)
