"""The lines that a model of single lines is evaluated on."""

from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.base import Family
from cas_lstm_plugins.inference.evaluation import EvalInput
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.reading import name_of
from cas_lstm_plugins.text.vocabularies.units import read_lm_lines


@dataclass(frozen=True, kw_only=True)
class EvalText:
    lines: list[str]
    name: str  # what messages call it
    split: str | None = None  # these two are None for the user's own file
    folder: Path | None = None


def read_eval_text(family: Family, model: ModelFolder, wanted: EvalInput) -> EvalText:
    if wanted.source:
        lines = list(read_lm_lines(wanted.source, model.manifest.unit, wanted.encoding, layout=wanted.text_layout()))
        text = EvalText(lines=lines, name=name_of(wanted.source))
    else:
        split = family.find_split(model, wanted)
        text = EvalText(lines=split.lines(), name=f"The '{split.name}' split", split=split.name, folder=split.folder)
    if not text.lines:
        raise UserError(f"{text.name} is empty. Give one sentence on each line.")
    return text
