"""What a training starts from, and whether that fits: a run to resume, or a model to fine-tune."""

from pathlib import Path

from cas_lstm_plugins.corpora.manifest import Manifest, read_manifest
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import is_vacant
from cas_lstm_plugins.pipeline.model_folder import ModelFolder, open_model


def existing_run(out: Path, arch: str, data: dict[str, str]) -> Manifest | None:
    """The manifest of the run in `out`, unless there is none yet. `data` is a `data_folder.reference`."""
    if is_vacant(out):
        return None
    try:
        run = read_manifest(out, "run")
    except UserError as error:
        raise UserError(f"--out must be a new folder or a run to resume. {error}") from None
    if run["arch"] != arch:
        raise UserError(f"{out} is a run of {run['arch']}. Resume it with that --arch, or choose another --out.")
    if run["data"]["sha256"] != data["sha256"]:
        raise UserError(
            f"{out} was trained on other data ({run['data']['path']}). Choose another --out; "
            "--init-from can start it from this run's weights."
        )
    return run


def open_parent(path: Path, arch: str, folder: Path, data: Manifest) -> ModelFolder:
    """The model to fine-tune on the data in `folder`."""
    parent = open_model(path)
    if parent.manifest["arch"] != arch:
        raise UserError(f"{parent.path} is a {parent.manifest['arch']}. Fine-tune it with that --arch.")
    if parent.manifest["vocabulary"] != data["vocabulary"]:
        raise UserError(
            f"{folder} has another vocabulary than {parent.path}. Preprocess it with --vocab-from {parent.path}."
        )
    if any(parent.manifest.get(key) != data.get(key) for key in ("labels", "sides")):
        raise UserError(f"{folder} has other labels or another number of texts than {parent.path}. Train afresh.")
    return parent
