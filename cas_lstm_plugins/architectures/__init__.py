"""The named architectures and their training presets, as plain data that needs neither torch nor fairseq."""

from collections.abc import Mapping

from cas_lstm_plugins.architectures import cas_lstm, classifiers, mogrifier, stacks
from cas_lstm_plugins.architectures.base import Architecture, Settings
from cas_lstm_plugins.errors import unknown_choice

__all__ = ["ARCHITECTURES", "Architecture", "Settings", "find_architecture", "model_name"]

ARCHITECTURES: Mapping[str, Architecture] = {
    **cas_lstm.ARCHITECTURES,
    **stacks.ARCHITECTURES,
    **mogrifier.ARCHITECTURES,
    **classifiers.ARCHITECTURES,
}


def find_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise unknown_choice("architecture", name, ARCHITECTURES)
    return ARCHITECTURES[name]


def model_name(arch: str) -> str:
    """The model that an architecture configures. fairseq also takes a model's own name as an architecture."""
    return ARCHITECTURES[arch].model if arch in ARCHITECTURES else arch
