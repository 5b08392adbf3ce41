"""BLEU and chrF, by sacreBLEU."""

import logging
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from cas_lstm_plugins.errors import UserError, unknown_choice

logger = logging.getLogger(__name__)

# Written without spaces, which the default tokeniser relies on.
_TOKENISER_BY_LANGUAGE = {"zh": "zh", "ja": "char", "th": "char"}


def _looks_tokenised(lines: Sequence[str]) -> bool:
    return sum(line.rstrip().endswith(" .") for line in lines) >= min(100, max(1, len(lines) / 4))


class TranslationMetrics:
    """Made before translating, so that a bad setting costs no time."""

    def __init__(self, language: str, tokenize: str | None = None, lowercase: bool = False) -> None:
        tokenize = tokenize or _TOKENISER_BY_LANGUAGE.get(language.partition("_")[0], "13a")
        if tokenize not in BLEU.TOKENIZERS:
            raise unknown_choice("sacreBLEU tokeniser", tokenize, BLEU.TOKENIZERS)
        try:
            self._bleu = BLEU(lowercase=lowercase, tokenize=tokenize, force=True)
        except (RuntimeError, ImportError) as error:
            raise UserError(f"sacreBLEU cannot use '{tokenize}': {' '.join(str(error).split())}") from None
        self._chrf = CHRF(lowercase=lowercase)

    def __call__(self, hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        if len(hypotheses) != len(references):  # sacreBLEU would score the shorter count without a word
            raise UserError(f"There are {len(hypotheses)} translations but {len(references)} references.")
        if _looks_tokenised(references) or _looks_tokenised(hypotheses):
            logger.warning("The text looks tokenised (lines end in ' .'), so this BLEU is not comparable with others.")
        bleu = self._bleu.corpus_score(hypotheses, [references])
        return {
            "bleu": bleu.score,
            "chrf": self._chrf.corpus_score(hypotheses, [references]).score,
            "signature": str(self._bleu.get_signature()),
            "chrf_signature": str(self._chrf.get_signature()),
            "length_ratio": bleu.ratio,
            "sentences": len(references),
        }
