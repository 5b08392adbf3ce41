"""From model folders to a translator, on one device or several."""

import dataclasses

from cas_lstm_plugins import devices
from cas_lstm_plugins.families.loaded import Origin
from cas_lstm_plugins.families.translation.ensemble import Ensemble
from cas_lstm_plugins.families.translation.habits import guess_habits
from cas_lstm_plugins.families.translation.info import (
    TranslationInfo,
    habits_of,
    text_form_of,
)
from cas_lstm_plugins.families.translation.multi_device import MultiDeviceEnsemble
from cas_lstm_plugins.families.translation.sentences import (
    SentenceFinder,
)
from cas_lstm_plugins.families.translation.translator import Translator
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.reading import read_lines
from cas_lstm_plugins.text.vocabularies.subwords import Subwords


def _device_names(device: str) -> list[str]:
    if device == "all":
        return [f"cuda:{index}" for index in devices.usable_gpus().usable] or ["cpu"]
    return [name.strip() for name in device.split(",")]


def _subword_counts(folder: ModelFolder, language: str) -> dict[str, int]:
    """How often each subword occurred in training, as fairseq's dictionary has it."""
    entries = (line.rpartition(" ") for line in read_lines(folder.vocabulary_folder / f"dict.{language}.txt"))
    return {piece: int(count) for piece, _, count in entries if count.isdecimal()}


def _sentence_finder(folder: ModelFolder) -> SentenceFinder | None:
    """None for a model that must read its lines as they are."""
    if folder.manifest.text_form:
        return None
    info = folder.manifest.info(TranslationInfo)
    counts = _subword_counts(folder, info.languages[0])
    habits = habits_of(folder) or guess_habits(counts)
    return SentenceFinder(habits, counts, info.languages) if habits.is_prose else None


def load_translator(origin: Origin) -> Translator:
    folders, runtime = origin.folders, origin.runtime
    names = _device_names(runtime.device)
    ensemble: Ensemble | MultiDeviceEnsemble
    if len(names) > 1:
        ensemble = MultiDeviceEnsemble(folders, names, runtime.length_limit, runtime.precision)
    else:
        ensemble = Ensemble(dataclasses.replace(runtime, device=names[0]).build(folders))
    subwords = folders[0].vocabulary
    assert isinstance(subwords, Subwords)
    infos = [folder.manifest.info(TranslationInfo) for folder in folders]
    return Translator(
        ensemble,
        subwords,
        text_form_of(folders[0].manifest),
        _sentence_finder(folders[0]),
        max_length=min(info.max_length for info in infos),
        longest_source=min(info.longest_source for info in infos),
        sentence_ends=infos[0].sentence_ends,
        tags=infos[0].tags,
        origin=origin,
    )
