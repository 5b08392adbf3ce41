"""The fairseq task `cas_translation`: translating, with BLEU at each validation."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

import numpy as np
from fairseq.data import LanguagePairDataset
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from numpy.typing import NDArray
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.tasks.training import TrainingConfig, TrainingTask
from cas_lstm_plugins.storage.manifest import CORPUS_WEIGHTS
from cas_lstm_plugins.text.bleu_tokenizers import choose_bleu_tokenizer, make_bleu
from cas_lstm_plugins.text.vocabularies import subwords

logger = logging.getLogger(__name__)

# As in fairseq: each is one token to sacreBLEU, and they do not match each other.
_UNKNOWN_IN_HYPOTHESIS = "UNKNOWNTOKENINHYP"
_UNKNOWN_IN_REFERENCE = "UNKNOWNTOKENINREF"


@dataclass
class CASTranslationConfig(TrainingConfig, TranslationConfig):
    eval_bleu_tokenizer: Optional[str] = field(  # noqa: UP045 (fairseq cannot read `str | None`)
        default=None,
        metadata={"help": "sacreBLEU's tokeniser; by default the data folder's, or one that suits the references"},
    )


class WeightedPairs(LanguagePairDataset):
    """Pairs of which an epoch takes each as many times as its weight. Only their numbers are repeated."""

    def __init__(self, pairs: LanguagePairDataset, weights: NDArray[np.int64]) -> None:
        self.__dict__.update(vars(pairs))
        self.weights = weights

    def ordered_indices(self) -> NDArray[np.int64]:
        """Shuffled and then sorted by length, as fairseq does. So a pair's copies fall among all of that length."""
        indices = np.random.permutation(np.repeat(np.arange(len(self)), self.weights))
        return indices[np.lexsort((self.tgt_sizes[indices], self.src_sizes[indices]))]


def _pair_weights(path: Path, pairs: int) -> NDArray[np.int64]:
    rows, weights = np.loadtxt(path, np.int64, ndmin=2, unpack=True)
    if rows.sum() != pairs:
        raise UserError(f"{path} is for {rows.sum():,} pairs, and there are {pairs:,}. Preprocess the text again.")
    return np.repeat(weights, rows)


@register_task("cas_translation", dataclass=CASTranslationConfig)
class CASTranslationTask(TrainingTask, TranslationTask):
    """fairseq's `translation`, with the same data and flags, and `TrainingTask`'s additions.

    Its validation BLEU has the tokeniser that `casctl evaluate` uses, where fairseq's always has `13a`. It trains
    on each corpus of a data folder by its weight.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._data_folder = Path(self.cfg.data)
        self._bleu: Any = None  # made when the first validation split is loaded
        self._joins_subwords = self.cfg.eval_bleu_remove_bpe == "sentencepiece" or (
            self.cfg.eval_bleu_remove_bpe is None and (self._data_folder / subwords.FILE_NAME).is_file()
        )

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        super().load_dataset(split, *args, **kwargs)
        weights = self._data_folder / CORPUS_WEIGHTS
        if split == "train" == self.cfg.train_subset and weights.is_file():
            self.datasets[split] = WeightedPairs(
                self.datasets[split], _pair_weights(weights, len(self.datasets[split]))
            )
        if self.cfg.eval_bleu and self._bleu is None and split != self.cfg.train_subset:
            tokenizer = self._bleu_tokenizer(self.datasets[split].tgt or ())
            logger.info("BLEU tokeniser: %s", tokenizer)
            self._bleu = make_bleu(tokenizer)

    def _bleu_tokenizer(self, targets: Any) -> str:
        """The one that a flag names, else the one that preprocessing stored, else one that suits the `targets`."""
        if self.cfg.eval_tokenized_bleu:
            return "none"
        if self.cfg.eval_bleu_tokenizer:
            return self.cfg.eval_bleu_tokenizer
        manifest_path = self._data_folder / "manifest.json"
        manifest = json.loads(manifest_path.read_bytes()) if manifest_path.is_file() else {}
        if manifest.get("bleu_tokenizer") and manifest["languages"][1] == self.cfg.target_lang:
            return manifest["bleu_tokenizer"]
        return choose_bleu_tokenizer([self._text(targets[index], "") for index in range(len(targets))])

    def _text(self, tokens: Tensor, unknown: str) -> str:
        """Token numbers [length], which may be padded, as the text that BLEU is counted on."""
        tokens = tokens[tokens != self.tgt_dict.pad()].int().cpu()
        if self._joins_subwords:  # fairseq would leave byte pieces as they are
            pieces = self.tgt_dict.string(tokens, unk_string=unknown).split(" ")
            return subwords.tidy(subwords.join_pieces(pieces))
        return self.tgt_dict.string(tokens, self.cfg.eval_bleu_remove_bpe, unk_string=unknown)

    def _inference_with_bleu(self, generator: Any, sample: Any, model: Any) -> Any:
        """sacreBLEU's counts for one batch, which fairseq sums."""
        found = self.inference_step(generator, [model], sample)
        hypotheses = [self._text(ranked[0]["tokens"], _UNKNOWN_IN_HYPOTHESIS) for ranked in found]
        references = [self._text(target, _UNKNOWN_IN_REFERENCE) for target in sample["target"]]
        if self.tokenizer:  # --eval-bleu-detok
            hypotheses = [self.tokenizer.decode(line) for line in hypotheses]
            references = [self.tokenizer.decode(line) for line in references]
        if self.cfg.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", hypotheses[0])
            logger.info("example reference: %s", references[0])
        return self._bleu.corpus_score(hypotheses, [references])
