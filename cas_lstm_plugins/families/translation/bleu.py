"""BLEU and chrF, by sacreBLEU."""

import logging
import unicodedata
from collections.abc import Sequence
from typing import TypedDict

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest as SacreBLEUTest

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.inference.metrics import PairedTest
from cas_lstm_plugins.text.bleu_tokenizers import DEFAULT_TOKENIZER, choose_bleu_tokenizer, make_bleu

logger = logging.getLogger(__name__)


def _looks_tokenised(lines: Sequence[str]) -> bool:
    return sum(line.rstrip().endswith(" .") for line in lines) >= min(100, max(1, len(lines) / 4))


def tokenized_bleu(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The BLEU of older papers, on text as it was cut for the model and with no smoothing."""
    return BLEU(tokenize="none", smooth_method="none", force=True).corpus_score(hypotheses, references).score


def _settings(signature: str) -> tuple[str, bool]:
    """The tokeniser that a signature of BLEU names, and whether case is ignored."""
    fields = dict(field.split(":", 1) for field in signature.split("|"))
    tokenizer = max((name for name in BLEU.TOKENIZERS if fields["tok"].startswith(name)), key=len)
    return tokenizer, fields["case"] == "lc"


def paired_bootstrap(
    ours: Sequence[str], theirs: Sequence[str], references: Sequence[str], signature: str
) -> PairedTest:
    """sacreBLEU's test of whether two systems' difference in BLEU would hold on other such sentences."""
    tokenizer, lowercase = _settings(signature)
    bleu = BLEU(lowercase=lowercase, tokenize=tokenizer, force=True, references=[references])
    _, scores = SacreBLEUTest([("theirs", theirs), ("ours", ours)], {"BLEU": bleu}, None, "bs")()
    before, after = scores["BLEU"]
    # It counts the resamples that differ by more than the whole does, and so finds equal systems different.
    return PairedTest(after.score - before.score, p=after.p_value if after.score != before.score else 1.0)


def tokenizer_for(stored: str | None, references: Sequence[str]) -> str:
    """The tokeniser that a model has `stored`, or else one that suits the references. Warns if the first cannot."""
    suitable = choose_bleu_tokenizer(references)
    if stored == DEFAULT_TOKENIZER and suitable != DEFAULT_TOKENIZER:
        logger.warning(
            "The model's BLEU tokeniser, %s, cuts at spaces, which these references lack. Give --tokenize %s.",
            stored,
            suitable,
        )
    return stored or suitable


class Scores(TypedDict):
    """The fields of `TranslationMetrics` that come from sacreBLEU."""

    bleu: float
    chrf: float
    signature: str
    chrf_signature: str
    length_ratio: float
    sentences: int


class Scorer:
    """Gives BLEU and chrF. It is made before translating, so that a bad setting costs no time.

    Args:
        tokenizer: The name of sacreBLEU's tokeniser.
        lowercase: Whether case is ignored.
    """

    def __init__(self, tokenizer: str, lowercase: bool = False) -> None:
        self._bleu = make_bleu(tokenizer, lowercase)
        self._chrf = CHRF(lowercase=lowercase)

    @classmethod
    def from_signature(cls, signature: str) -> "Scorer":
        return cls(*_settings(signature))

    def _warn_if_not_composed(
        self, hypotheses: Sequence[str], references: Sequence[Sequence[str]], score: float
    ) -> None:
        """Translations are in NFC, and sacreBLEU compares code points."""
        composed = [[unicodedata.normalize("NFC", line) for line in lines] for lines in references]
        if composed == list(map(list, references)):
            return
        composed_score = self._bleu.corpus_score(hypotheses, composed).score
        if composed_score != score:
            logger.warning(
                "The references are not in Unicode's form NFC, as translations are, so some equal letters do not "
                "match. If you convert them, BLEU is %.2f.",
                composed_score,
            )

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
        if len(hypotheses) != len(references[0]):  # sacreBLEU would score the shorter count without a word
            raise UserError(f"There are {len(hypotheses)} translations but {len(references[0])} references.")
        if _looks_tokenised(references[0]) or _looks_tokenised(hypotheses):
            logger.warning("The text looks tokenised (lines end in ' .'), so this BLEU is not comparable with others.")
        bleu = self._bleu.corpus_score(hypotheses, references)
        if bleu.totals[-1] == 0 < bleu.sys_len:
            logger.warning("No translation has four tokens, so BLEU is 0. Read chrF, or give --tokenize char.")
        self._warn_if_not_composed(hypotheses, references, bleu.score)
        return {
            "bleu": bleu.score,
            "chrf": self._chrf.corpus_score(hypotheses, references).score,
            "signature": str(self._bleu.get_signature()),
            "chrf_signature": str(self._chrf.get_signature()),
            "length_ratio": bleu.ratio,
            "sentences": len(hypotheses),
        }
