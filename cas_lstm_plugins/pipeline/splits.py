"""Finding the evaluation text that goes with a model."""

from pathlib import Path
from typing import Any

from cas_lstm_plugins.corpora.manifest import FILE_NAME, TASK_NAMES, read_manifest
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.pipeline import data_folder
from cas_lstm_plugins.pipeline.model_folder import ModelFolder


def _text_folder(model: ModelFolder, data: Path | None) -> Path:
    if data is not None:
        theirs = read_manifest(data, "data")
        if sorted(theirs.get("languages", [])) != sorted(model.manifest.get("languages", [])):
            kinds = ["-".join(side.get("languages", [TASK_NAMES["lm"]])) for side in (theirs, model.manifest)]
            raise UserError(f"{data} is {kinds[0]} but the model is {kinds[1]}. Give matching data.")
        return data
    if (model.path / data_folder.TEXT).is_dir():
        return model.path
    remembered = model.manifest["data"]
    data = Path(remembered["path"])
    if (data / FILE_NAME).is_file() and data_folder.reference(data, read_manifest(data, "data")) == remembered:
        return data
    raise UserError(
        f"{model.path} holds no test text, and its data is no longer at {data}. "
        "Name a data folder with --data, or text with --input."
    )


def _find(model: ModelFolder, split: str | None, data: Path | None) -> tuple[Path, str]:
    """The folder and the name of a split; by default "test", or "valid" if there is none."""
    folder = _text_folder(model, data)
    ending = data_folder.text_paths(folder, "any", model.manifest.get("languages"))[0].suffix
    names = sorted(path.stem for path in (folder / data_folder.TEXT).glob(f"*{ending}"))
    split = split or ("test" if "test" in names else "valid")
    if split not in names:
        raise unknown_choice("evaluation split", split, names)
    return folder, split


def split_pairs(model: ModelFolder, split: str | None, data: Path | None) -> tuple[str, list[tuple[str, str]]]:
    """A translation split's name and its (source, reference) pairs."""
    folder, split = _find(model, split, data)
    return split, list(data_folder.stored_pairs(folder, split, model.manifest["languages"]))


def split_lines(model: ModelFolder, split: str | None, data: Path | None) -> tuple[str, list[str], Any]:
    """A language-modelling split's name, its lines, and its manifest's record of a context-free task."""
    folder, split = _find(model, split, data)
    lines = list(data_folder.stored_lines(data_folder.text_paths(folder, split, None)[0]))
    return split, lines, read_manifest(folder, "data", "run")["cfl"]
