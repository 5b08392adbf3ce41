"""Choosing the tokeniser that sacreBLEU counts n-grams with. Validation, evaluation and comparison all ask here."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.text.scripts import ScriptCounts

if TYPE_CHECKING:
    from sacrebleu.metrics import BLEU

DEFAULT_TOKENIZER = "13a"
_CHINESE_SHARE = 0.95  # of the unspaced words; `zh` does not cut kana or Thai


def choose_bleu_tokenizer(references: Sequence[str]) -> str:
    """The name of the tokeniser that suits these references. None of the choices needs an extra install.

    It is `zh` for Chinese, `char` for the other scripts that have no spaces and for lists of single words, `intl`
    where punctuation stands in for spaces, and otherwise sacreBLEU's default, `13a`.

    Example:
        >>> choose_bleu_tokenizer(["猫が好きです。"])
        'char'
    """
    counts = ScriptCounts.of(references)
    if counts.has_unspaced_script:
        return "zh" if counts.chinese_words >= _CHINESE_SHARE * counts.unspaced_words else "char"
    if counts.parts_words_by_punctuation:
        return "intl"
    if counts.other_words and not any(" " in line.strip() for line in references):
        return "char"  # single words have no 4-grams, so even a perfect translation would score 0
    return DEFAULT_TOKENIZER


def make_bleu(tokenizer: str, lowercase: bool = False) -> "BLEU":
    """sacreBLEU's scorer. Raises `UserError` if it has no such tokeniser, or lacks a package for it."""
    from sacrebleu.metrics import BLEU  # late: it is slow to import

    if tokenizer not in BLEU.TOKENIZERS:
        raise unknown_choice("sacreBLEU tokeniser", tokenizer, BLEU.TOKENIZERS)
    try:
        return BLEU(lowercase=lowercase, tokenize=tokenizer, force=True)
    except (RuntimeError, ImportError, OSError) as error:
        raise UserError(f"sacreBLEU cannot use '{tokenizer}': {' '.join(str(error).split())}") from None
