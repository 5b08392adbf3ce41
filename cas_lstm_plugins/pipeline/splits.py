"""Finding the evaluation text that goes with a model."""

from pathlib import Path

from cas_lstm_plugins.corpora.manifest import FILE_NAME, read_manifest
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.pipeline import data_folder
from cas_lstm_plugins.pipeline.model_folder import ModelFolder


def _text_folder(model: ModelFolder, data: Path | None) -> Path:
    if data is not None:
        theirs, ours = read_manifest(data, "data")["languages"], model.manifest["languages"]
        if sorted(theirs) != sorted(ours):
            raise UserError(f"{data} is {'-'.join(theirs)} but the model is {'-'.join(ours)}. Give matching data.")
        return data
    if (model.path / data_folder.TEXT).is_dir():
        return model.path
    remembered = model.manifest["data"]
    data = Path(remembered["path"])
    if (data / FILE_NAME).is_file() and data_folder.reference(data, read_manifest(data, "data")) == remembered:
        return data
    raise UserError(
        f"{model.path} holds no test text, and its data is no longer at {data}. "
        "Name a data folder with --data, or files with --input and --reference."
    )


def split_pairs(model: ModelFolder, split: str | None, data: Path | None) -> tuple[str, list[tuple[str, str]]]:
    """The name and the (source, reference) pairs of a split; by default "test", or "valid" if there is none."""
    folder, languages = _text_folder(model, data), model.manifest["languages"]
    names = sorted(path.stem for path in (folder / data_folder.TEXT).glob(f"*.{languages[0]}"))
    split = split or ("test" if "test" in names else "valid")
    if split not in names:
        raise unknown_choice("evaluation split", split, names)
    return split, list(data_folder.stored_pairs(folder, split, languages))
