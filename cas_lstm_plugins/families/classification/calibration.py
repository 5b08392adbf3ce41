"""Temperature scaling, which makes a classifier's probabilities say how often it is right.

A trained network is far too sure of itself. So its probabilities are softmax(logits / T), with the one number T that
gives the least log loss on validation rows. The likeliest label stays the same.
"""

import contextlib
import hashlib
import json
import logging
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.environment import cache_folder
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.classification.info import ClassificationInfo, LabelledRows, read_split
from cas_lstm_plugins.files import atomic_write
from cas_lstm_plugins.records import from_json, json_text
from cas_lstm_plugins.storage.manifest import ExportManifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.storage.splits import choose_split
from cas_lstm_plugins.text.labelled import stored

logger = logging.getLogger(__name__)

_COLDEST, _HOTTEST = 0.05, 100.0
_MOST_ROWS = 3000  # more would hardly move one number


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """An export's key in its manifest, and a run's entry in the cache."""

    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not _COLDEST <= self.temperature <= _HOTTEST:
            raise TypeError(f"{self.temperature} is no temperature")  # what `from_json` raises for a damaged record


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature with the least log loss, for logits [rows, classes] and true labels [rows].

    By the rule of succession, N rows that are all right justify a confidence of (N + 1) / (N + 2), and not of 1. The
    labels are smoothed by that much, or an easy validation set would drive the temperature to 0.
    """
    from scipy.optimize import minimize_scalar

    def log_loss(log_temperature: float) -> float:
        scaled = logits.double() / math.exp(log_temperature)
        return F.cross_entropy(scaled, labels, label_smoothing=2 / (len(labels) + 2)).item()

    best = minimize_scalar(log_loss, bounds=(math.log(_COLDEST), math.log(_HOTTEST)), method="bounded")
    return round(math.exp(best.x), 3)


def _cache_path(model: torch.nn.Module, validation: LabelledRows) -> Path:
    """Named for all that the temperature depends on, so that a run which trains on never meets a stale one."""
    digest = hashlib.sha256(json_text(validation).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.float().cpu().contiguous().numpy())
    return cache_folder() / "temperatures" / f"{digest.hexdigest()}.json"


def find_temperature(
    folder: ModelFolder, model: torch.nn.Module, logits_of: Callable[[list[Sequence[str]]], Tensor]
) -> float:
    """An export holds its temperature. A run's is fitted when its weights are first used, and then cached.

    `logits_of` gives `model`'s logits [rows, classes] for rows of raw text.
    """
    if isinstance(folder.manifest, ExportManifest):
        return folder.manifest.info(Calibration).temperature
    info = folder.manifest.info(ClassificationInfo)
    try:
        validation = read_split(choose_split(folder.vocabulary_folder, "valid", [stored.TEXT_ENDING]), info)
    except UserError:
        logger.warning(
            "The validation text in %s is missing or changed, so the probabilities are not calibrated and may be far "
            "too sure. Put its folder `text` back from the data folder.",
            folder.vocabulary_folder,
        )
        return Calibration().temperature

    cached = _cache_path(model, validation)
    with contextlib.suppress(OSError, ValueError, TypeError):
        return from_json(Calibration, json.loads(cached.read_bytes())).temperature

    count = len(validation.rows)
    chosen = random.Random(0).sample(range(count), min(count, _MOST_ROWS))
    logits = logits_of([validation.rows[n] for n in chosen])
    labels = torch.tensor([info.labels.index(validation.true_labels[n]) for n in chosen])
    calibration = Calibration(temperature=fit_temperature(logits, labels))
    with contextlib.suppress(OSError):  # with no cache, it is only fitted again
        cached.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(cached) as file:
            file.write(json_text(calibration))
    return calibration.temperature
