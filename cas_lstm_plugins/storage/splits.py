"""Finding the text that goes with a model: in its own folder, or in the data folder that it remembers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.storage.manifest import FILE_NAME, DataManifest, ModelManifest, RunManifest, read_manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder


@dataclass(frozen=True, kw_only=True)
class StoredSplit:
    """An evaluation split, as the user wrote it."""

    folder: Path
    name: str
    endings: Sequence[str]  # of its files, one for each side

    @property
    def paths(self) -> list[Path]:
        return data_folder.text_paths(self.folder, self.name, self.endings)

    def lines(self, side: int = 0) -> list[str]:
        return list(data_folder.stored_lines(self.paths[side]))


def remembered_manifest(model: ModelManifest) -> DataManifest | None:
    """Of the data that the model was trained on, if that is still where it was."""
    folder = Path(model.data.path)
    if not model.data.path or not (folder / FILE_NAME).is_file():
        return None
    data = read_manifest(folder, DataManifest)
    return data if data_folder.reference(folder, data) == model.data else None


def _remembered_data(model: ModelFolder, wanted: str, remedy: str) -> Path:
    if not model.manifest.data.path:
        raise UserError(f"{model.path} is an export, which holds no {wanted}. {remedy}")
    folder = Path(model.manifest.data.path)
    if remembered_manifest(model.manifest) is None:
        raise UserError(f"{model.path} holds no {wanted}, and its data is no longer at {folder}. {remedy}")
    return folder


def _text_hashes(folder: Path) -> dict[str, str]:
    manifest = read_manifest(folder, DataManifest, RunManifest)
    if isinstance(manifest, DataManifest):
        return manifest.sha256
    assert isinstance(manifest, RunManifest)
    if manifest.text_sha256:
        return manifest.text_sha256
    data = remembered_manifest(manifest)  # runs of release 0.1.0 keep no hashes of their own
    return data.sha256 if data else {}


def _verify(split: StoredSplit) -> None:
    hashes = _text_hashes(split.folder)
    for path in split.paths:
        expected = hashes.get(path.relative_to(split.folder).as_posix())
        if expected and not data_folder.is_intact(path, expected):
            raise UserError(
                f"{path} is missing or has been changed since preprocessing. Put the original back, or name an "
                "intact data folder with --data."
            )


def text_folder(model: ModelFolder) -> Path:
    """The folder that holds the model's validation and test text."""
    if (model.path / data_folder.TEXT).is_dir():
        return model.path
    return _remembered_data(model, "validation or test text", "Name a data folder with --data.")


def training_folder(model: ModelFolder, data: Path | None) -> Path:
    """A data folder whose training split is in the model's vocabulary: `data`, or else the one it was trained on."""
    if data is not None and read_manifest(data, DataManifest).vocabulary == model.manifest.vocabulary:
        return data
    return _remembered_data(model, "training text", "Name a data folder that has the model's vocabulary with --data.")


def split_names(folder: Path, endings: Sequence[str]) -> list[str]:
    """The evaluation splits whose text a folder holds."""
    return sorted(path.stem for path in (folder / data_folder.TEXT).glob(f"*.{endings[0]}"))


def choose_split(folder: Path, name: str | None, endings: Sequence[str]) -> StoredSplit:
    """The split of that name; by default "test", or "valid" if there is none."""
    names = split_names(folder, endings)
    name = name or ("test" if "test" in names else "valid")
    if name not in names:
        raise unknown_choice("evaluation split", name, names)
    split = StoredSplit(folder=folder, name=name, endings=endings)
    _verify(split)
    return split
