"""The tasks. This is the only module that knows which exist; other code asks for the family of a folder."""

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.base import Family, Runtime
from cas_lstm_plugins.families.classification import CLASSIFICATION
from cas_lstm_plugins.families.lm import LANGUAGE_MODELLING
from cas_lstm_plugins.families.reverse_copy import REVERSE_COPY
from cas_lstm_plugins.families.translation import TRANSLATION
from cas_lstm_plugins.storage.manifest import Manifest

__all__ = [
    "CLASSIFICATION",
    "FAMILIES",
    "LANGUAGE_MODELLING",
    "REVERSE_COPY",
    "TRANSLATION",
    "Family",
    "Runtime",
    "family_of",
]

FAMILIES: dict[str, Family] = {
    family.name: family for family in (TRANSLATION, LANGUAGE_MODELLING, CLASSIFICATION, REVERSE_COPY)
}


def family_of(manifest: Manifest) -> Family:
    """The family of a data folder, a run or an export. Refuses a manifest that lacks the family's keys."""
    if manifest.task not in FAMILIES:
        raise UserError(f"{manifest.folder} is for the task '{manifest.task}', which this release lacks. Upgrade it.")
    family = FAMILIES[manifest.task]
    if family.info_type:
        manifest.info(family.info_type)
    return family
