"""A run or an exported model, seen alike."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cas_lstm_plugins.corpora import manifest as manifests
from cas_lstm_plugins.corpora import text_forms
from cas_lstm_plugins.corpora.units import Vocabulary
from cas_lstm_plugins.corpora.words import Tokenizer
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.pipeline import data_folder, run_folder

WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    manifest: manifests.Manifest
    vocabulary_folder: Path
    vocabulary: Vocabulary
    weights: Path
    config: dict[str, Any]  # the model's options; `_name` is its architecture

    @property
    def text_form(self) -> text_forms.TextForm:
        """Of a translator."""
        return text_forms.text_form(self.manifest.get("text_form"), self.manifest["languages"])

    @property
    def tokenizer(self) -> Tokenizer:
        """Of a classifier."""
        return Tokenizer(self.manifest["tokenizer"], self.manifest["cased"])


def _model_config(saved: run_folder.Saved) -> dict[str, Any]:
    if not isinstance(saved.config["model"], dict):
        raise UserError(f"{saved.path} holds one of fairseq's own models. Use it with fairseq-generate.")
    return saved.config["model"]


def _open_stock_run(path: Path, checkpoint: str) -> ModelFolder:
    """fairseq-train copies no vocabulary into its folder, so that must still be with the data."""
    saved = run_folder.describe(run_folder.checkpoint_path(path, checkpoint))
    config = _model_config(saved)
    if "vocabulary" not in saved.task_state:
        raise UserError(f"{path} was trained without one of our `cas_` tasks. Use it with fairseq's commands.")
    task = saved.config["task"]
    data = Path(task["data"]).absolute()
    made = manifests.read_manifest(data, "data") if (data / manifests.FILE_NAME).exists() else {}
    if made.get("vocabulary") != saved.task_state["vocabulary"]:
        raise UserError(
            f"{path} was made by fairseq-train and needs the data folder from `casctl preprocess` that it was trained "
            f"on. Put that back at {data}."
        )
    manifest = manifests.common_part(made) | {"kind": "run", "arch": config["_name"]}
    manifest["data"] = data_folder.reference(data, made)
    if "languages" in manifest:
        manifest["languages"] = [task["source_lang"], task["target_lang"]]
    return ModelFolder(path, manifest, data, data_folder.load_vocabulary(data, manifest), saved.path, config)


def open_model(path: Path, checkpoint: str = "best") -> ModelFolder:
    if checkpoint not in run_folder.CHECKPOINTS:
        raise unknown_choice("checkpoint", checkpoint, run_folder.CHECKPOINTS)
    if not (path / manifests.FILE_NAME).exists() and any(path.glob("checkpoint*.pt")):
        return _open_stock_run(path, checkpoint)
    manifest = manifests.read_manifest(path, "run", "model")
    vocabulary = data_folder.load_vocabulary(path, manifest)
    if manifest["kind"] == "model":
        return ModelFolder(path, manifest, path, vocabulary, path / WEIGHTS, manifest["model"])
    saved = run_folder.describe(run_folder.checkpoint_path(path, checkpoint))
    if saved.task_state.get("vocabulary", vocabulary.fingerprint) != vocabulary.fingerprint:
        raise UserError(f"{saved.path} was trained with another vocabulary than {path}'s. Put it back in its own run.")
    return ModelFolder(path, manifest, path, vocabulary, saved.path, _model_config(saved))
