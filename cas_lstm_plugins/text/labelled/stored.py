"""The names of the files in a data folder for classification, which preprocessing writes and training reads."""

from pathlib import Path

VECTORS = "vectors.npy"
TEXT_ENDING = "jsonl"


def text_prefixes(folder: Path, split: str, sides: int) -> list[Path]:
    """For each side, the path of its `.bin` and `.idx` files less that ending."""
    return [folder / f"{split}.text{side}" for side in range(1, sides + 1)]


def labels_path(folder: Path, split: str) -> Path:
    return folder / f"{split}.labels.npy"
