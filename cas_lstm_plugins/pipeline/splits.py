"""Finding the text that goes with a model."""

from pathlib import Path
from typing import Any

from cas_lstm_plugins.corpora.labelled import stored
from cas_lstm_plugins.corpora.manifest import FILE_NAME, TASK_NAMES, read_manifest
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.pipeline import data_folder
from cas_lstm_plugins.pipeline.model_folder import ModelFolder


def _remembered(model: ModelFolder, wanted: str, remedy: str) -> Path:
    remembered = model.manifest["data"]
    data = Path(remembered["path"])
    if (data / FILE_NAME).is_file() and data_folder.reference(data, read_manifest(data, "data")) == remembered:
        return data
    raise UserError(f"{model.path} holds no {wanted}, and its data is no longer at {data}. {remedy}")


def _text_folder(model: ModelFolder, data: Path | None) -> Path:
    if data is not None:
        theirs = read_manifest(data, "data")
        sides = [side.get("languages", [TASK_NAMES[side["task"]]]) for side in (theirs, model.manifest)]
        if sorted(sides[0]) != sorted(sides[1]):
            kinds = ["-".join(side) for side in sides]
            raise UserError(f"{data} is {kinds[0]} but the model is {kinds[1]}. Give matching data.")
        return data
    if (model.path / data_folder.TEXT).is_dir():
        return model.path
    return _remembered(model, "validation or test text", "Name a data folder with --data.")


def training_folder(model: ModelFolder, data: Path | None) -> Path:
    """A data folder whose training split is in the model's vocabulary: `data`, or else the one it was trained on."""
    if data is not None and read_manifest(data, "data")["vocabulary"] == model.manifest["vocabulary"]:
        return data
    return _remembered(model, "training text", "Name a data folder that has the model's vocabulary with --data.")


def names_in(folder: Path, model: ModelFolder) -> list[str]:
    """The evaluation splits whose text a folder holds."""
    sides = [stored.TEXT_ENDING] if "labels" in model.manifest else model.manifest.get("languages")
    ending = data_folder.text_paths(folder, "any", sides)[0].suffix
    return sorted(path.stem for path in (folder / data_folder.TEXT).glob(f"*{ending}"))


def find(model: ModelFolder, split: str | None, data: Path | None) -> tuple[Path, str]:
    """The folder and the name of a split; by default "test", or "valid" if there is none."""
    folder = _text_folder(model, data)
    names = names_in(folder, model)
    split = split or ("test" if "test" in names else "valid")
    if split not in names:
        raise unknown_choice("evaluation split", split, names)
    return folder, split


def split_pairs(model: ModelFolder, split: str | None, data: Path | None) -> tuple[str, list[tuple[str, str]]]:
    """A translation split's name and its (source, reference) pairs."""
    folder, split = find(model, split, data)
    return split, list(data_folder.stored_pairs(folder, split, model.manifest["languages"]))


def split_lines(model: ModelFolder, split: str | None, data: Path | None) -> tuple[str, list[str], Any]:
    """A language-modelling split's name, its lines, and its manifest's record of a context-free task."""
    folder, split = find(model, split, data)
    lines = list(data_folder.stored_lines(data_folder.text_paths(folder, split, None)[0]))
    return split, lines, read_manifest(folder, "data", "run").get("cfl")
